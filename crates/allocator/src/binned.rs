//! cub's caching allocator and CMSSW's version of it: a block per request, in bins by size.

use std::collections::VecDeque;
use std::fmt;

use crate::model::{Allocator, BlockId, Change, Limits, Request, SegmentEvent, Slab, Usage};
use crate::options::{Pair, SettingsError, pairs};
use crate::settings::{MAX_REQUEST, MIB};

const KNOWN: &str = "bin_growth, min_bin, max_bin, max_cached_bytes and max_cached_fraction";

/// The bins hold blocks of `growth` to the power of `min_bin`, and so on up to `max_bin`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bins {
    /// CMSSW refuses a request above the largest bin. cub serves it, and never caches it.
    refuses_oversize: bool,
    growth: u64,
    min_bin: u32,
    max_bin: u32,
    max_cached_bytes: u64,
    /// Of the memory that the allocator may take.
    max_cached_fraction: f64,
}

impl Bins {
    pub const CUB: Self = Self {
        refuses_oversize: false,
        growth: 8,
        min_bin: 3,
        max_bin: 7,
        max_cached_bytes: 6 * MIB - 1,
        max_cached_fraction: 1.0,
    };
    pub const CMSSW: Self = Self {
        refuses_oversize: true,
        growth: 2,
        min_bin: 8,
        max_bin: 30,
        max_cached_bytes: u64::MAX,
        max_cached_fraction: 0.8,
    };

    pub(crate) fn with(mut self, text: &str) -> Result<Self, SettingsError> {
        for pair in pairs(text) {
            let pair = pair?;
            match pair.key {
                "backend" => {}
                "bin_growth" => self.growth = pair.number("2 or more", |&growth| growth >= 2)?,
                "min_bin" => self.min_bin = pair.number("a whole number", |_| true)?,
                "max_bin" => self.max_bin = pair.number("a whole number", |_| true)?,
                "max_cached_bytes" => {
                    self.max_cached_bytes = pair.number("a whole number", |_| true)?;
                }
                "max_cached_fraction" => {
                    let valid = |share: &f64| (0.0..=1.0).contains(share);
                    self.max_cached_fraction = pair.number("from 0 to 1", valid)?;
                }
                _ => return Err(pair.unknown(KNOWN)),
            }
        }
        let largest = self.growth.checked_pow(self.max_bin);
        if self.min_bin > self.max_bin || largest.is_none_or(|size| size > MAX_REQUEST) {
            let (key, value) = ("max_bin", &self.max_bin.to_string());
            return Err(Pair { key, value }.refuse("at least min_bin, for a bin of up to 128 TiB"));
        }
        Ok(self)
    }
}

impl fmt::Display for Bins {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (name, usual) = match self.refuses_oversize {
            true => ("cmssw", Self::CMSSW),
            false => ("cub", Self::CUB),
        };
        let options = |bins: &Self| {
            [
                format!("bin_growth:{}", bins.growth),
                format!("min_bin:{}", bins.min_bin),
                format!("max_bin:{}", bins.max_bin),
                format!("max_cached_bytes:{}", bins.max_cached_bytes),
                format!("max_cached_fraction:{}", bins.max_cached_fraction),
            ]
        };
        write!(out, "backend:{name}")?;
        let mut changed = options(self).into_iter().zip(options(&usual));
        changed.try_for_each(|(own, usual)| match own == usual {
            true => Ok(()),
            false => write!(out, ",{own}"),
        })
    }
}

#[derive(Clone, Copy)]
struct Block {
    address: u64,
    size: u64,
    bin: usize,
}

/// A freed block may serve any stream: a trace's `free` says that its work is done.
pub struct Binned {
    bins: Bins,
    sizes: Vec<u64>,
    /// The cached blocks of each bin, oldest first.
    cached: Vec<VecDeque<u32>>,
    cache_limit: u64,
    blocks: Slab<Block>,
    next_address: u64,
    usage: Usage,
    log: Vec<SegmentEvent>,
}

impl Binned {
    pub fn new(bins: Bins) -> Self {
        let powers = bins.min_bin..=bins.max_bin;
        let sizes: Vec<_> = powers.map(|power| bins.growth.pow(power)).collect();
        Self {
            bins,
            cached: vec![VecDeque::new(); sizes.len()],
            sizes,
            cache_limit: bins.max_cached_bytes,
            blocks: Slab::new(),
            next_address: 0,
            usage: Usage::default(),
            log: Vec::new(),
        }
    }

    fn note(&mut self, change: Change, Block { address, size, .. }: Block) {
        self.log.push(SegmentEvent { change, address, size });
    }

    fn release(&mut self, id: u32) {
        self.usage.reserved -= self.blocks[id].size;
        self.note(Change::Free, self.blocks[id]);
        self.blocks.remove(id);
    }

    fn grow(&mut self, request: &Request, bin: usize, limits: Limits) -> Option<u32> {
        let exact = (!self.bins.refuses_oversize).then_some(request.size);
        let size = self.sizes.get(bin).copied().or(exact)?;
        let limit = limits.cap.into_iter().chain(limits.device).min();
        if let Some(limit) = limit {
            let share = (limit as f64 * self.bins.max_cached_fraction) as u64;
            self.cache_limit = share.min(self.bins.max_cached_bytes);
        }
        if !self.usage.has_room(size, limit) {
            self.usage.retries += 1;
            self.empty_cache();
            if !self.usage.has_room(size, limit) {
                return None;
            }
        }
        let address = request.address.unwrap_or(self.next_address);
        self.next_address = self.next_address.wrapping_add(size);
        let block = Block { address, size, bin };
        self.usage.reserve(size);
        self.note(Change::Alloc, block);
        Some(self.blocks.insert(block))
    }
}

impl Allocator for Binned {
    fn alloc(&mut self, request: &Request, limits: Limits) -> Option<BlockId> {
        let bin = self.sizes.partition_point(|&size| size < request.size);
        let cached = self.cached.get_mut(bin).and_then(VecDeque::pop_front);
        let id = cached.or_else(|| self.grow(request, bin, limits))?;
        self.usage.allocated += self.blocks[id].size;
        Some(BlockId(id))
    }

    fn free(&mut self, BlockId(id): BlockId) {
        let Block { size, bin, .. } = self.blocks[id];
        self.usage.allocated -= size;
        let fits = self.usage.reserved - self.usage.allocated <= self.cache_limit;
        match self.cached.get_mut(bin) {
            Some(cached) if fits => cached.push_back(id),
            _ => self.release(id),
        }
    }

    fn empty_cache(&mut self) {
        let cached = self.cached.iter_mut().flat_map(|bin| bin.drain(..));
        for id in cached.collect::<Vec<_>>() {
            self.release(id);
        }
    }

    fn address(&self, BlockId(id): BlockId) -> u64 {
        self.blocks[id].address
    }

    fn size(&self, BlockId(id): BlockId) -> u64 {
        self.blocks[id].size
    }

    fn usage(&self) -> Usage {
        self.usage
    }

    fn log(&mut self) -> &mut Vec<SegmentEvent> {
        &mut self.log
    }
}
