//! The replayed allocators, on short lists of requests and against a naive version.

use gpuscope_allocator::{
    Allocator, Binned, BlockId, Caching, Change, Config, Limits, MIB, Request, SegmentEvent,
    Settings, Sizer, Ties,
};

struct Job {
    allocator: Box<dyn Allocator>,
    limits: Limits,
}

impl Job {
    fn new(settings: &str, cap_mib: Option<u64>) -> Self {
        let allocator: Box<dyn Allocator> = match Config::parse(settings).unwrap() {
            Config::PyTorch(settings) => Box::new(Caching::new(settings, Ties::default())),
            Config::Binned(bins) => Box::new(Binned::new(bins)),
        };
        let cap = cap_mib.map(|cap| cap * MIB);
        let limits = Limits { cap, device: None };
        Self { allocator, limits }
    }

    fn ask(&mut self, size: u64, stream: i64, pool: i64) -> Option<BlockId> {
        let request = Request { size, stream, pool, ..Request::default() };
        self.allocator.alloc(&request, self.limits)
    }

    fn mib(&mut self, size: u64) -> Option<BlockId> {
        self.ask(size * MIB, 0, 0)
    }

    fn free(&mut self, block: Option<BlockId>) {
        self.allocator.free(block.unwrap());
    }

    fn reserved_mib(&self) -> u64 {
        self.allocator.usage().reserved / MIB
    }
}

#[test]
fn a_cached_block_serves_only_its_own_stream_and_pool() {
    let mut job = Job::new("", None);
    for (stream, pool, reserved) in [(0, 0, 30), (0, 0, 30), (7, 0, 60), (0, 1, 90), (0, 1, 90)] {
        let block = job.ask(30 * MIB, stream, pool);
        job.free(block);
        assert_eq!(job.reserved_mib(), reserved);
    }
    job.allocator.empty_cache();
    assert_eq!(job.reserved_mib(), 30);
    job.allocator.close_pool(1);
    job.allocator.empty_cache();
    assert_eq!(job.reserved_mib(), 0);
}

#[test]
fn expandable_segments_get_past_a_small_block_that_pins_a_segment() {
    for (settings, fits) in [("", false), ("expandable_segments:True", true)] {
        let mut job = Job::new(settings, Some(150));
        let large = job.mib(100);
        job.free(large);
        job.mib(2).unwrap();
        assert_eq!(job.mib(120).is_some(), fits);
        assert_eq!(job.allocator.usage().retries, 1);
    }
}

#[test]
fn one_oversize_block_is_released_before_the_whole_cache() {
    let mut job = Job::new("max_split_size_mb:32", Some(200));
    for block in [job.mib(12), job.mib(70), job.mib(100)] {
        job.free(block);
    }
    job.mib(40).unwrap();
    assert_eq!((job.reserved_mib(), job.allocator.usage().retries), (152, 0));
}

#[test]
fn garbage_collection_takes_the_older_segments_and_needs_a_cap() {
    for (cap, reserved) in [(Some(200), 130), (None, 190)] {
        let mut job = Job::new("garbage_collection_threshold:0.5", cap);
        let old = job.mib(60);
        let young = job.mib(40);
        job.free(old);
        job.mib(20).into_iter().for_each(|id| job.free(Some(id)));
        job.free(young);
        let again = job.mib(40);
        job.free(again);
        job.ask(2 * MIB, 1, 0).unwrap();
        job.mib(70).unwrap();
        assert_eq!(job.reserved_mib(), reserved);
    }
}

#[test]
fn adopted_pages_and_blocks_keep_their_places() {
    let mut job = Job::new("expandable_segments:True", None);
    for address in [100 * MIB, 160 * MIB] {
        let (change, size) = (Change::Map, 40 * MIB);
        let pages = SegmentEvent { change, address, size };
        job.allocator.adopt_segment(pages, 0, 0, false);
    }
    assert!(job.allocator.adopt_block(105 * MIB, 10 * MIB).is_some());
    assert!(job.allocator.adopt_block(110 * MIB, 10 * MIB).is_none());
    let block = job.mib(80).unwrap();
    assert_eq!(job.allocator.address(block), 115 * MIB);
    assert_eq!(job.reserved_mib(), 100);
}

#[test]
fn cub_rounds_to_powers_of_eight_and_limits_its_cache() {
    let mut job = Job::new("backend:cub", None);
    let blocks = [1, 513, MIB, MIB, MIB, 3 * MIB + 1].map(|size| job.ask(size, 0, 0));
    assert_eq!(job.allocator.usage().allocated, 512 + 4096 + 9 * MIB + 1);
    blocks.into_iter().for_each(|block| job.free(block));
    assert_eq!(job.allocator.usage().reserved, 512 + 4096 + 4 * MIB);
}

#[test]
fn cmssw_refuses_what_is_above_its_bins_and_empties_its_cache_to_make_room() {
    assert!(Job::new("backend:cmssw", None).mib(1025).is_none());
    let mut job = Job::new("backend:cmssw", Some(100));
    let block = job.mib(33);
    job.free(block);
    let block = job.mib(17);
    assert_eq!(job.reserved_mib(), 96);
    job.free(block);
    assert_eq!(job.reserved_mib(), 64, "the cache stays under 80%");
    job.mib(17).and(job.mib(17)).unwrap();
    assert_eq!((job.reserved_mib(), job.allocator.usage().retries), (64, 1));
}

#[test]
fn settings_of_bins_are_checked() {
    let text = "backend:cub,bin_growth:2,max_bin:20";
    assert_eq!(Config::parse(text).unwrap().to_string(), text);
    for (text, named) in [
        ("backend:cub,expandable_segments:True", "expandable_segments"),
        ("backend:cmssw,max_bin:99", "max_bin"),
        ("bin_growth:2", "bin_growth"),
    ] {
        assert!(Config::parse(text).unwrap_err().to_string().contains(named));
    }
}

/// Fixed segments as plain lists, searched from end to end.
#[derive(Default)]
struct Naive {
    /// Address, size, stream and whether it is of the small pool.
    segments: Vec<(u64, u64, i64, bool)>,
    live: std::collections::BTreeMap<u64, u64>,
}

impl Naive {
    fn best_fit(&self, size: u64, stream: i64) -> Option<(u64, u64)> {
        let mut gaps = Vec::new();
        for &(start, length, own_stream, small) in &self.segments {
            let (mut at, end) = (start, start + length);
            for (&address, &taken) in self.live.range(start..end).chain([(&end, &0)]) {
                if own_stream == stream && small == (size <= MIB) && address - at >= size {
                    gaps.push((address - at, at));
                }
                at = address + taken;
            }
        }
        gaps.into_iter().min()
    }
}

#[test]
fn fixed_segments_and_the_sizer_agree_with_a_naive_best_fit() {
    for (seed, text) in ["", "roundup_power2_divisions:4"].into_iter().enumerate() {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let settings = Settings::parse(text).unwrap();
        let (mut job, mut naive) = (Job::new(text, None), Naive::default());
        let (mut sizer, mut live) = (Sizer::new(settings.clone()), Vec::new());
        for _ in 0..5000 {
            if random.usize(..600) < live.len() {
                let (block, address) = live.swap_remove(random.usize(..live.len()));
                job.allocator.free(block);
                assert_eq!(sizer.free(address), naive.live.remove(&address));
                continue;
            }
            let (bits, stream) = (random.u32(8..27), random.i64(0..2));
            let requested = random.u64(1..1 << bits);
            let size = settings.round(requested);
            let block = job.ask(requested, stream, 0).unwrap();
            for segment in job.allocator.log().drain(..) {
                assert_eq!(naive.best_fit(size, stream), None);
                (naive.segments).push((segment.address, segment.size, stream, size <= MIB));
                sizer.segment_alloc(segment.address, segment.size);
            }
            let (gap, address) = naive.best_fit(size, stream).unwrap();
            let whole = size > MIB && gap - size <= MIB;
            naive.live.insert(address, if whole { gap } else { size });
            live.push((block, address));
            assert_eq!(job.allocator.address(block), address);
            assert_eq!(sizer.alloc(address, requested), naive.live[&address]);
            assert_eq!(job.allocator.usage().allocated, naive.live.values().sum());
        }
    }
}

#[test]
fn under_pressure_live_blocks_never_overlap_and_all_memory_goes_back() {
    for text in [
        "expandable_segments:True",
        "expandable_segments:True,max_split_size_mb:40",
        "max_split_size_mb:40,garbage_collection_threshold:0.5",
    ] {
        let mut random = fastrand::Rng::with_seed(7);
        let (mut job, mut live) = (Job::new(text, Some(900)), Vec::new());
        job.limits.device = Some(800 * MIB);
        for _ in 0..5000 {
            if random.usize(..150) < live.len() {
                let (block, _, _) = live.swap_remove(random.usize(..live.len()));
                job.allocator.free(block);
                continue;
            }
            let bits = random.u32(8..29);
            let size = random.u64(1..1 << bits);
            if let Some(block) = job.ask(size, random.i64(0..2), 0) {
                let start = job.allocator.address(block);
                assert!(live.iter().all(|&(_, at, end)| end <= start || start + size <= at));
                live.push((block, start, start + size));
            }
        }
        live.iter().for_each(|live| job.allocator.free(live.0));
        job.allocator.empty_cache();
        let usage = job.allocator.usage();
        assert!(usage.retries > 0 && usage.peak_reserved <= 800 * MIB);
        assert_eq!((usage.allocated, usage.reserved), (0, 0));
    }
}
