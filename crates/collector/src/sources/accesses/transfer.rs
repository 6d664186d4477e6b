//! The bytes that a copy or a memset reads and writes.

use super::call::Words;

/// How a call's arguments are laid out. A memset has the size of its elements.
#[derive(Clone, Copy)]
pub enum Shape {
    Linear,
    Peer,
    ToArray,
    FromArray,
    Plane,
    Volume,
    Batch,
    Unknown,
    Set(u64),
    SetPlane(u64),
}

impl Shape {
    pub fn is_set(self) -> bool {
        matches!(self, Shape::Set(_) | Shape::SetPlane(_))
    }
}

/// From the first byte of one side to its last. With a pitch, that is more than is moved.
#[derive(Clone, Copy)]
pub struct Extent {
    pub start: u64,
    pub bytes: u64,
}

/// A side is `None` in a CUDA array, which has no address.
pub struct Transfer {
    pub source: Option<Extent>,
    pub target: Option<Extent>,
    pub bytes: u64,
}

const HOST: u32 = 1;
const ARRAY: u32 = 3;

/// One side of a copy of `size`, from the fields of `CUDA_MEMCPY2D` or `CUDA_MEMCPY3D`.
/// `kind` is the place of its memory type, which the host's and the device's address follow.
fn pitched(
    fields: Words,
    kind: usize,
    corner: [u64; 3],
    [pitch, rows]: [u64; 2],
    size: [u64; 3],
) -> Option<Extent> {
    let base = match fields.half(kind * 2) {
        ARRAY => return None,
        HOST => fields.get(kind + 1),
        _ => fields.get(kind + 2),
    };
    let offset = |[x, y, z]: [u64; 3]| {
        z.wrapping_mul(rows).wrapping_add(y).wrapping_mul(pitch).wrapping_add(x)
    };
    let bytes = offset([size[0], size[1].saturating_sub(1), size[2].saturating_sub(1)]);
    Some(Extent { start: base.wrapping_add(offset(corner)), bytes })
}

/// `None` if what it touches is not known.
pub fn read(shape: Shape, words: Words) -> Option<Vec<Transfer>> {
    let linear = |target: Option<u64>, source: Option<u64>, bytes| {
        let extent = |start| Extent { start, bytes };
        Transfer { source: source.map(extent), target: target.map(extent), bytes }
    };
    let word = |place| words.get(place);
    let fields = words.follow(0);
    let field = |place| fields.get(place);
    let volume = |size: [u64; 3]| size.into_iter().fold(1, u64::saturating_mul);
    Some(vec![match shape {
        Shape::Linear => linear(Some(word(0)), Some(word(1)), word(2)),
        Shape::Peer => linear(Some(word(0)), Some(word(2)), word(4)),
        Shape::ToArray => linear(None, Some(word(2)), word(3)),
        Shape::FromArray => linear(Some(word(0)), None, word(3)),
        Shape::Set(element) => linear(Some(word(0)), None, word(2).saturating_mul(element)),
        Shape::SetPlane(element) => {
            let (width, height) = (word(3).saturating_mul(element), word(4));
            let bytes = word(1).saturating_mul(height.saturating_sub(1)).saturating_add(width);
            Transfer { bytes: width.saturating_mul(height), ..linear(Some(word(0)), None, bytes) }
        }
        Shape::Plane => {
            let size = [field(14), field(15), 1];
            let side = |at: usize| {
                pitched(fields, at + 2, [field(at), field(at + 1), 0], [field(at + 6), 0], size)
            };
            Transfer { source: side(0), target: side(7), bytes: volume(size) }
        }
        Shape::Volume => {
            let size = [22, 23, 24].map(field);
            let side = |at: usize| {
                let corner = [at, at + 1, at + 2].map(field);
                pitched(fields, at + 4, corner, [at + 9, at + 10].map(field), size)
            };
            Transfer { source: side(0), target: side(11), bytes: volume(size) }
        }
        Shape::Batch => {
            let [targets, sources, sizes] = [0, 1, 2].map(|place| words.follow(place));
            let copy = |at| linear(Some(targets.get(at)), Some(sources.get(at)), sizes.get(at));
            return Some((0..word(3) as usize).map(copy).collect());
        }
        Shape::Unknown => return None,
    }])
}
