//! Reads the driver calls that touch memory, or that order the work which does.
//!
//! CUPTI and the Sanitizer API number the calls alike, and pass the arguments as a struct in
//! which, launches apart, each has a word of its own.

use std::slice;

use super::transfer::{self, Shape, Transfer};

/// The stream that a null handle means in a call with `_ptsz` or `_ptds` in its name.
pub const PER_THREAD_STREAM: usize = 2;

#[derive(Clone, Copy)]
pub enum Kind {
    Launch,
    CooperativeLaunch,
    ExtendedLaunch,
    Graph,
    Transfer(Shape),
    Record,
    Wait,
    EventSync,
    StreamSync,
    DeviceSync,
    Alloc,
    HostAlloc,
    PitchedAlloc,
    Map,
    Free,
    Unmap,
    BindTexture,
    UnbindTexture,
    UnloadCode,
    EndContext,
}

pub struct CallSpec {
    /// Without its version.
    pub name: &'static str,
    pub kind: Kind,
    /// The place of the stream among the arguments.
    stream: Option<usize>,
    /// The call's id, and then that of its twin for the per-thread default stream.
    ids: &'static [u32],
}

macro_rules! known {
    ($($name:ident $ids:tt $(stream $stream:literal)? => $kind:expr,)*) => {
        &[$(CallSpec {
            name: stringify!($name),
            kind: $kind,
            stream: [$(Some($stream),)? None][0],
            ids: &$ids,
        }),*]
    };
}

const KNOWN: &[CallSpec] = {
    use Kind::{Transfer as Moves, *};
    use Shape::*;
    known! {
        cuLaunchKernel [307, 442] stream 5 => Launch,
        cuLaunchCooperativeKernel [477, 478] stream 5 => CooperativeLaunch,
        cuLaunchKernelEx [652, 653] => ExtendedLaunch,
        cuGraphLaunch [514, 515] stream 1 => Graph,
        cuMemcpy [305, 408] => Moves(Linear),
        cuMemcpyHtoD [276, 397] => Moves(Linear),
        cuMemcpyDtoH [278, 398] => Moves(Linear),
        cuMemcpyDtoD [280, 399] => Moves(Linear),
        cuMemcpyAsync [306, 418] stream 3 => Moves(Linear),
        cuMemcpyHtoDAsync [277, 421] stream 3 => Moves(Linear),
        cuMemcpyDtoHAsync [279, 422] stream 3 => Moves(Linear),
        cuMemcpyDtoDAsync [281, 423] stream 3 => Moves(Linear),
        cuMemcpyPeer [318, 409] => Moves(Peer),
        cuMemcpyPeerAsync [319, 426] stream 5 => Moves(Peer),
        cuMemcpyDtoA [285, 400] => Moves(ToArray),
        cuMemcpyAtoD [284, 401] => Moves(FromArray),
        cuMemcpy2D [287, 405] => Moves(Plane),
        cuMemcpy2DUnaligned [288, 406] => Moves(Plane),
        cuMemcpy2DAsync [289, 424] stream 1 => Moves(Plane),
        cuMemcpy3D [290, 407] => Moves(Volume),
        cuMemcpy3DPeer [320, 410] => Moves(Volume),
        cuMemcpy3DAsync [291, 425] stream 1 => Moves(Volume),
        cuMemcpy3DPeerAsync [321, 427] stream 1 => Moves(Volume),
        cuMemcpyBatchAsync [776, 777] stream 8 => Moves(Batch),
        cuMemcpyBatchAsync [796, 797] stream 7 => Moves(Batch),
        cuMemcpy3DBatchAsync [778, 779] stream 4 => Moves(Unknown),
        cuMemcpy3DBatchAsync [798, 799] stream 3 => Moves(Unknown),
        cuMemsetD8 [249, 411] => Moves(Set(1)),
        cuMemsetD16 [250, 412] => Moves(Set(2)),
        cuMemsetD32 [251, 413] => Moves(Set(4)),
        cuMemsetD8Async [216, 428] stream 3 => Moves(Set(1)),
        cuMemsetD16Async [218, 429] stream 3 => Moves(Set(2)),
        cuMemsetD32Async [220, 430] stream 3 => Moves(Set(4)),
        cuMemsetD2D8 [252, 414] => Moves(SetPlane(1)),
        cuMemsetD2D16 [253, 415] => Moves(SetPlane(2)),
        cuMemsetD2D32 [254, 416] => Moves(SetPlane(4)),
        cuMemsetD2D8Async [222, 431] stream 5 => Moves(SetPlane(1)),
        cuMemsetD2D16Async [224, 432] stream 5 => Moves(SetPlane(2)),
        cuMemsetD2D32Async [226, 433] stream 5 => Moves(SetPlane(4)),
        cuEventRecord [119, 441] stream 1 => Record,
        cuEventRecordWithFlags [587, 588] stream 1 => Record,
        cuStreamWaitEvent [295, 436] stream 0 => Wait,
        cuEventQuery [120] => EventSync,
        cuEventSynchronize [121] => EventSync,
        cuStreamQuery [125, 439] stream 0 => StreamSync,
        cuStreamSynchronize [126, 440] stream 0 => StreamSync,
        cuCtxSynchronize [17] => DeviceSync,
        cuCtxSynchronize [800] => DeviceSync,
        cuMemAlloc [243] => Alloc,
        cuMemAllocManaged [371] => Alloc,
        cuMemAllocAsync [598, 599] stream 2 => Alloc,
        cuMemAllocFromPoolAsync [611, 612] stream 3 => Alloc,
        cuMemAllocPitch [244] => PitchedAlloc,
        cuMemAllocHost [294] => HostAlloc,
        cuMemHostAlloc [39] => HostAlloc,
        cuMemMap [551] => Map,
        cuMemFree [245] => Free,
        cuMemFreeHost [38] => Free,
        cuMemFreeAsync [600, 601] stream 1 => Free,
        cuMemUnmap [552] => Unmap,
        cuTexObjectCreate [339] => BindTexture,
        cuTexObjectDestroy [340] => UnbindTexture,
        cuModuleUnload [22] => UnloadCode,
        cuLibraryUnload [680] => UnloadCode,
        cuCtxDestroy [322] => EndContext,
        cuDevicePrimaryCtxRelease [387] => EndContext,
        cuDevicePrimaryCtxRelease [544] => EndContext,
        cuDevicePrimaryCtxReset [389] => EndContext,
        cuDevicePrimaryCtxReset [545] => EndContext,
    }
};

pub fn ids() -> impl Iterator<Item = u32> {
    KNOWN.iter().flat_map(|known| known.ids).copied()
}

/// Words of memory that the job passed to the driver.
#[derive(Clone, Copy)]
pub struct Words(*const u64);

impl Words {
    /// # Safety
    /// `address` is null, or has as many words as will be read.
    pub unsafe fn at(address: u64) -> Words {
        Words(address as *const u64)
    }

    /// Zero behind a null pointer, which the driver is about to refuse.
    pub fn get(self, place: usize) -> u64 {
        // SAFETY: the promise of `at`.
        if self.0.is_null() { 0 } else { unsafe { self.0.add(place).read_unaligned() } }
    }

    /// A 32-bit field, counted in such fields.
    pub fn half(self, place: usize) -> u32 {
        (self.get(place / 2) >> (place % 2 * 32)) as u32
    }

    /// What the pointer at `place` points to.
    pub fn follow(self, place: usize) -> Words {
        Words(self.get(place) as *const u64)
    }

    /// Empty behind a null pointer.
    pub fn bytes<'a>(self, count: usize) -> &'a [u8] {
        // SAFETY: the promise of `at`.
        if self.0.is_null() { &[] } else { unsafe { slice::from_raw_parts(self.0.cast(), count) } }
    }
}

pub struct Launch {
    pub function: usize,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// A pointer to each argument.
    pub arguments: Words,
    /// Or else all of them in one buffer.
    pub packed: Option<&'static [u8]>,
}

/// A call in progress. Its pointers are good until its callback returns.
#[derive(Clone, Copy)]
pub struct Call {
    pub known: &'static CallSpec,
    pub words: Words,
    per_thread: bool,
}

impl Call {
    pub fn new(id: u32, words: Words) -> Option<Call> {
        let known = KNOWN.iter().find(|known| known.ids.contains(&id))?;
        Some(Call { known, words, per_thread: known.ids[0] != id })
    }

    pub fn names_stream(&self) -> bool {
        self.known.stream.is_some()
    }

    pub fn stream(&self) -> usize {
        let given = match self.known.kind {
            Kind::ExtendedLaunch => self.words.follow(0).get(4),
            _ => self.known.stream.map_or(0, |place| self.words.get(place)),
        };
        if given == 0 && self.per_thread { PER_THREAD_STREAM } else { given as usize }
    }

    pub fn transfers(&self, shape: Shape) -> Option<Vec<Transfer>> {
        transfer::read(shape, self.words)
    }

    pub fn launch(&self) -> Launch {
        let words = self.words;
        let (function, sizes, first, arguments, extra) = match self.known.kind {
            Kind::ExtendedLaunch => (1, words.follow(0), 0, 2, Some(3)),
            Kind::CooperativeLaunch => (0, words, 2, 6, None),
            _ => (0, words, 2, 6, Some(7)),
        };
        let three = |first: usize| [0, 1, 2].map(|axis| sizes.half(first + axis));
        Launch {
            function: words.get(function) as usize,
            grid: three(first),
            block: three(first + 3),
            arguments: words.follow(arguments),
            packed: extra.and_then(|extra| packed(words.follow(extra))),
        }
    }
}

/// `extra` is a list of keys and values that ends with a zero.
fn packed(extra: Words) -> Option<&'static [u8]> {
    const BUFFER: u64 = 1;
    const SIZE: u64 = 2;
    let keys = (0..).step_by(2).take_while(|&place| extra.get(place) != 0);
    let value = |key| keys.clone().find(|&place| extra.get(place) == key);
    Some(extra.follow(value(BUFFER)? + 1).bytes(extra.follow(value(SIZE)? + 1).get(0) as usize))
}
