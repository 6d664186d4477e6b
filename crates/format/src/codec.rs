//! Turns a run of integers into bytes, and back.

use std::cell::RefCell;

use pco::{ChunkConfig, DeltaSpec};

use crate::chunk::Fields;
use crate::error::Corrupt;

/// How hard a writer tries. A reader does not need to know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    /// For scratch storage.
    Fast,
    /// For files that are kept.
    Small,
}

/// Offsets from the least value, a byte plane at a time, under zstd. It finds a loop's repeats.
const PLANES: u8 = 0;
/// The pco codec. It comes close to the entropy of noisy numbers such as durations.
const PCO: u8 = 1;

/// Below this, pco's own header outweighs what it saves.
const PCO_MIN_VALUES: usize = 64;

thread_local! {
    // A context costs more to make than a small column costs to decode.
    static DECOMPRESSOR: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
}

/// Appends the encoding of `values` to `out`, and returns the codec's id.
pub(crate) fn encode(values: &[i64], compression: Compression, out: &mut Vec<u8>) -> u8 {
    let planes = encode_planes(values, compression);
    // At under two bits a value the column repeats, which pco cannot better.
    let noisy = values.len() >= PCO_MIN_VALUES && planes.len() * 4 > values.len();
    if compression == Compression::Small && noisy {
        let config = ChunkConfig::default().with_delta_spec(DeltaSpec::NoOp);
        if let Ok(bytes) = pco::standalone::simple_compress(values, &config)
            && bytes.len() < planes.len()
        {
            out.extend(bytes);
            return PCO;
        }
    }
    out.extend(planes);
    PLANES
}

pub(crate) fn decode(codec: u8, bytes: &[u8], count: usize) -> Result<Vec<i64>, Corrupt> {
    match codec {
        PLANES => decode_planes(bytes, count),
        PCO => {
            let mut values = vec![0; count];
            let progress = pco::standalone::simple_decompress_into(bytes, &mut values)
                .map_err(|error| Corrupt::Codec(error.to_string()))?;
            let whole = progress.finished && progress.n_processed == count;
            whole.then_some(values).ok_or(Corrupt::Layout("a column has the wrong length"))
        }
        _ => Err(Corrupt::Layout("a column uses a codec that this gpuscope lacks")),
    }
}

fn encode_planes(values: &[i64], compression: Compression) -> Vec<u8> {
    let least = values.iter().copied().min().unwrap_or(0);
    let offset = |value: i64| value.wrapping_sub(least) as u64;
    let bits = values.iter().fold(0, |bits, &value| bits | offset(value));
    let width = (u64::BITS - bits.leading_zeros()).div_ceil(8);
    let mut out = least.to_le_bytes().to_vec();
    out.push(width as u8);
    if width > 0 {
        let mut planes = Vec::with_capacity(values.len() * width as usize);
        for plane in 0..width {
            planes.extend(values.iter().map(|&value| (offset(value) >> (8 * plane)) as u8));
        }
        out.extend(compress(&planes, compression));
    }
    out
}

fn decode_planes(bytes: &[u8], count: usize) -> Result<Vec<i64>, Corrupt> {
    let mut fields = Fields(bytes);
    let least = fields.i64()?;
    let width = usize::from(fields.u8()?);
    if width > 8 {
        return Err(Corrupt::Layout("a column is wider than eight bytes"));
    }
    if width == 0 || count == 0 {
        return Ok(vec![least; count]);
    }
    let planes = decompress(fields.0, count * width)?;
    let (low, high) = planes.split_at(count);
    let mut values: Vec<i64> = low.iter().map(|&byte| least.wrapping_add(byte.into())).collect();
    for (plane, shift) in high.chunks_exact(count).zip((8..).step_by(8)) {
        for (value, &byte) in values.iter_mut().zip(plane) {
            *value = value.wrapping_add(i64::from(byte) << shift);
        }
    }
    Ok(values)
}

pub(crate) fn compress(bytes: &[u8], compression: Compression) -> Vec<u8> {
    let level = match compression {
        Compression::Fast => 1,
        Compression::Small => 3,
    };
    zstd::bulk::compress(bytes, level).expect("zstd fails only when memory runs out")
}

/// Decompresses exactly `size` bytes, which the caller has checked against a limit.
pub(crate) fn decompress(bytes: &[u8], size: usize) -> Result<Vec<u8>, Corrupt> {
    let mut out = Vec::with_capacity(size);
    DECOMPRESSOR
        .with_borrow_mut(|context| context.decompress_to_buffer(bytes, &mut out))
        .map_err(|error| Corrupt::Codec(error.to_string()))?;
    (out.len() == size).then_some(out).ok_or(Corrupt::Layout("a column has the wrong length"))
}
