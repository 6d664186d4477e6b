//! The memory in which `patch.cu` notes what one launch touches.
//!
//! On the device lie the pages of bins, the claims, the hints, a `Launch` and the edges, in that
//! order. In pinned host memory lie a copy of the last two, and the list of what was touched.

use std::sync::Arc;
use std::{ptr, slice};

use gpuscope_format::word;

use crate::nvidia::driver::Driver;
use crate::runtime::dynamic::fetch;
use crate::sources::accesses::objects::{AddressSpan, Snapshot};
use crate::sources::accesses::operation::Access;

const HINTS: usize = 128 * 512 * 2;
const BINS: usize = 1024;
const LEAST_BIN_SHIFT: u32 = 4;
const MOST_BIN_SHIFT: u32 = 31;
/// One for each span that a kernel reads, and one for each that it writes. They take 16 MiB.
const PAGES: usize = 1024;
const PAGE_BYTES: usize = BINS * size_of::<Bin>();
const LEAST_EDGES: usize = 1 << 13;
const MEMHOSTALLOC_DEVICEMAP: u32 = 2;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Bin {
    traffic_bytes: u64,
    not_first: u32,
    end: u32,
}

#[repr(C)]
struct Launch {
    claims: u64,
    touched: u64,
    pages: u64,
    edge_count: u32,
    page_count: u32,
    every_block: u32,
    claimed: u32,
    above_all: u64,
}

pub struct Slot {
    device: u64,
    host: u64,
    edge_capacity: usize,
    page_count: usize,
    dirty_pages: usize,
    /// The edges that are on the device.
    snapshot: Option<Arc<Snapshot>>,
}

/// What a launch touched.
#[derive(Default)]
pub struct Touched {
    pub accesses: Vec<Access>,
    /// Whether it touched anything at all, be that no object.
    pub anything: bool,
    /// Whether every object had its bytes counted, if that was asked.
    pub counted: bool,
}

impl Slot {
    /// It has room to spare, since the job's objects may grow in number.
    pub fn new(driver: &Driver, edges: usize, counting: bool) -> Option<Slot> {
        let edge_capacity = (edges * 2).next_power_of_two().max(LEAST_EDGES);
        let page_count = if counting { PAGES } else { 0 };
        let mut slot = Slot {
            device: 0,
            host: 0,
            edge_capacity,
            page_count,
            dirty_pages: page_count,
            snapshot: None,
        };
        let device_bytes = slot.launch() as usize + slot.upload_bytes();
        let host_bytes = slot.upload_bytes() + slot.keys() * 4;
        // SAFETY: the pointers are writable, and the host's memory has the size that is cleared.
        unsafe {
            slot.device = fetch(|address| driver.cuMemAlloc_v2(address, device_bytes))?;
            let flags = MEMHOSTALLOC_DEVICEMAP;
            let Some(host) = fetch(|address| driver.cuMemHostAlloc(address, host_bytes, flags))
            else {
                driver.cuMemFree_v2(slot.device);
                return None;
            };
            slot.host = host;
            ptr::write_bytes(host as *mut u8, 0, host_bytes);
        }
        Some(slot)
    }

    /// This waits for the whole device.
    pub fn free(self, driver: &Driver) {
        // SAFETY: both are ours, and nothing refers to them any more.
        unsafe {
            driver.cuMemFree_v2(self.device);
            driver.cuMemFreeHost(self.host);
        }
    }

    pub fn fits(&self, snapshot: &Snapshot) -> bool {
        snapshot.edges.len() <= self.edge_capacity
    }

    /// A key is twice the place of a span's upper edge, plus one for a write.
    fn keys(&self) -> usize {
        self.edge_capacity * 2
    }

    fn upload_bytes(&self) -> usize {
        size_of::<Launch>() + self.edge_capacity * 8
    }

    fn claims(&self) -> u64 {
        self.device + (self.page_count * PAGE_BYTES) as u64
    }

    /// What the patch is given.
    pub fn launch(&self) -> u64 {
        self.claims() + (self.keys() + HINTS) as u64 * 4
    }

    fn touched(&self) -> u64 {
        self.host + self.upload_bytes() as u64
    }

    /// Makes it ready, in the stream's own order. With `every_block` 0, nothing is counted.
    pub fn arm(
        &mut self,
        driver: &Driver,
        stream: usize,
        snapshot: &Arc<Snapshot>,
        every_block: u32,
    ) -> bool {
        assert!(self.fits(snapshot));
        let launch = Launch {
            claims: self.claims(),
            touched: self.touched(),
            pages: self.device,
            edge_count: snapshot.edges.len() as u32,
            page_count: self.page_count as u32,
            every_block,
            claimed: 0,
            above_all: u64::MAX,
        };
        let kept = self.snapshot.take().is_some_and(|old| Arc::ptr_eq(&old, snapshot));
        let edges: &[u64] = if kept { &[] } else { &snapshot.edges };
        let (bytes, dirty) =
            (size_of::<Launch>() + size_of_val(edges), self.dirty_pages * PAGE_BYTES);
        // SAFETY: the edges fit, and the slot's last launch has ended.
        let armed = unsafe {
            let staged = self.host as *mut Launch;
            staged.write(launch);
            ptr::copy_nonoverlapping(edges.as_ptr(), staged.add(1).cast(), edges.len());
            (dirty == 0 || driver.cuMemsetD32Async(self.device, 0, dirty / 4, stream) == 0)
                && driver.cuMemsetD32Async(self.claims(), 0, self.keys() + HINTS, stream) == 0
                && driver.cuMemcpyHtoDAsync_v2(self.launch(), self.host, bytes, stream) == 0
        };
        if armed {
            (self.snapshot, self.dirty_pages) = (Some(Arc::clone(snapshot)), 0);
        }
        armed
    }

    /// Runs once the launch has ended. Pages are fetched through `stream`, if they were counted.
    pub fn read(&mut self, driver: &Driver, stream: Option<usize>, sampled: bool) -> Touched {
        let Some(snapshot) = self.snapshot.clone() else { return Touched::default() };
        // SAFETY: the list is ours, and the GPU is done with it.
        let list = unsafe { slice::from_raw_parts_mut(self.touched() as *mut u32, self.keys()) };
        let keys: Vec<u32> =
            list.iter_mut().map(std::mem::take).take_while(|&key| key != 0).collect();
        let mut bins = Vec::new();
        self.dirty_pages = keys.len().min(self.page_count);
        if let Some(stream) = stream {
            bins.resize(self.dirty_pages * BINS, Bin::default());
            let (target, bytes) = (bins.as_mut_ptr() as u64, size_of_val(&*bins));
            // SAFETY: `bins` has that size, and outlives the copy.
            if unsafe {
                driver.cuMemcpyDtoHAsync_v2(target, self.device, bytes, stream) != 0
                    || driver.cuStreamSynchronize(stream) != 0
            } {
                bins.clear();
            }
        }
        let mut touched =
            Touched { anything: !keys.is_empty(), counted: stream.is_some(), ..Touched::default() };
        let mut pages = bins.chunks(BINS);
        for (key, page) in keys.into_iter().map(|key| (key, pages.next())) {
            let Some(span) = snapshot.below(key as usize / 2) else { continue };
            let mode = if key % 2 == 0 { word::READ } else { word::WRITE };
            let whole = Access { span, mode, traffic_bytes: None };
            let counted = page.and_then(|page| parts(whole, page));
            touched.counted &= counted.is_some();
            touched.accesses.extend((sampled || counted.is_none()).then_some(whole));
            touched.accesses.extend(counted.into_iter().flatten());
        }
        touched.accesses.sort_by_key(|access| (access.span.start, access.mode.0));
        touched
    }
}

/// The touched parts of a span. Neighbours that are touched equally often become one.
fn parts(whole: Access, page: &[Bin]) -> Option<Vec<Access>> {
    let AddressSpan { start, end, device } = whole.span;
    let shift =
        (u64::BITS - ((end - start - 1) / BINS as u64).leading_zeros()).max(LEAST_BIN_SHIFT);
    if shift > MOST_BIN_SHIFT {
        return None;
    }
    let mut parts: Vec<(AddressSpan, u64)> = Vec::new();
    for (place, bin) in (0u64..).zip(page).filter(|(_, bin)| bin.end > !bin.not_first) {
        let base = start + (place << shift);
        let span = AddressSpan {
            start: base + u64::from(!bin.not_first),
            end: base + u64::from(bin.end),
            device,
        };
        let cross = |traffic: u64, other: AddressSpan| {
            u128::from(traffic) * u128::from(other.end - other.start)
        };
        match parts.last_mut() {
            Some((last, traffic))
                if last.end == span.start
                    && cross(*traffic, span) == cross(bin.traffic_bytes, *last) =>
            {
                (last.end, *traffic) = (span.end, *traffic + bin.traffic_bytes);
            }
            _ => parts.push((span, bin.traffic_bytes)),
        }
    }
    let access = |(span, traffic)| Access { span, traffic_bytes: Some(traffic), ..whole };
    Some(parts.into_iter().map(access).collect())
}
