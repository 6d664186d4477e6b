//! The settings of PyTorch's native allocator, and the sizes that follow from them.

use std::fmt;

use crate::options::{Pair, SettingsError, pairs};

pub const MIB: u64 = 1 << 20;
/// Every block is a multiple of this.
const MIN_BLOCK: u64 = 512;
/// The largest block that the small pool serves.
const SMALL_BLOCK: u64 = MIB;
/// No request is taken to be larger, so that sums of sizes cannot overflow.
pub(crate) const MAX_REQUEST: u64 = 1 << 47;
/// The size of the small pool's segments and pages, and the step of every other segment's.
pub const SMALL_SEGMENT: u64 = 2 * MIB;
/// From this size, a request gets a segment cut to measure.
const OWN_SEGMENT_FROM: u64 = 10 * MIB;
const DEFAULT_LARGE_SEGMENT: u64 = 20 * MIB;
const INTERVALS: usize = 16;

const KNOWN: &str = "expandable_segments, max_split_size_mb, max_non_split_rounding_mb, \
    roundup_power2_divisions, large_segment_size_mb, garbage_collection_threshold, \
    per_process_memory_fraction and backend";

/// PyTorch's settings that change nothing in where device blocks go.
const NEUTRAL: &[&str] = &[
    "graph_capture_record_stream_reuse",
    "pinned_max_cached_size_mb",
    "pinned_max_round_threshold_mb",
    "pinned_num_register_threads",
    "pinned_reserve_segment_size_mb",
    "pinned_use_background_threads",
    "pinned_use_cuda_host_register",
    "pinned_use_hip_host_register",
    "release_lock_on_cudamalloc",
    "release_lock_on_hipmalloc",
    "throw_on_cudamalloc_oom",
];

/// What `PYTORCH_ALLOC_CONF` sets. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub expandable_segments: bool,
    /// Blocks of this size and over are never split. `u64::MAX` is no limit.
    pub max_split_size: u64,
    /// How much larger than the request such a block may be. `None` is the large segment's size.
    pub max_non_split_rounding: Option<u64>,
    pub large_segment_size: u64,
    pub garbage_collection_threshold: Option<f64>,
    pub memory_fraction: Option<f64>,
    /// The steps between two powers of two, for sizes from 1 MiB, 2 MiB, 4 MiB and so on.
    pub roundup_divisions: [u64; INTERVALS],
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            expandable_segments: false,
            max_split_size: u64::MAX,
            max_non_split_rounding: None,
            large_segment_size: DEFAULT_LARGE_SEGMENT,
            garbage_collection_threshold: None,
            memory_fraction: None,
            roundup_divisions: [0; INTERVALS],
        }
    }
}

impl Settings {
    /// The variables that PyTorch reads. The first that is set wins.
    pub const VARIABLES: [&str; 3] =
        ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];

    /// Reads settings that a user typed, and refuses what PyTorch would refuse.
    pub fn parse(text: &str) -> Result<Self, SettingsError> {
        let (settings, errors) = Self::parse_lenient(text);
        errors.into_iter().next().map_or(Ok(settings), Err)
    }

    /// Reads the settings of a job that ran, whose PyTorch may know more of them than we do.
    /// Returns what was understood, and what was not.
    pub fn parse_lenient(text: &str) -> (Self, Vec<SettingsError>) {
        let mut settings = Self::default();
        let mut errors: Vec<_> =
            pairs(text).filter_map(|pair| pair.and_then(|pair| settings.set(pair)).err()).collect();
        let limits = [
            ("max_split_size_mb", Some(settings.max_split_size)),
            ("max_non_split_rounding_mb", settings.max_non_split_rounding),
        ];
        for (key, bytes) in limits {
            if let Some(bytes) = bytes.filter(|&bytes| bytes < settings.large_segment_size) {
                let value = &(bytes / MIB).to_string();
                let expected = "at least large_segment_size_mb (20 by default)";
                errors.push(Pair { key, value }.refuse(expected));
            }
        }
        (settings, errors)
    }

    fn set(&mut self, pair: Pair) -> Result<(), SettingsError> {
        match pair.key {
            "expandable_segments" => self.expandable_segments = pair.flag()?,
            "max_split_size_mb" => self.max_split_size = pair.mebibytes()?,
            "max_non_split_rounding_mb" => self.max_non_split_rounding = Some(pair.mebibytes()?),
            "large_segment_size_mb" => {
                let valid = |count: &u64| (11..=MIB).contains(count);
                self.large_segment_size = pair.number("from 11 to 1048576", valid)? * MIB;
            }
            "garbage_collection_threshold" => {
                let valid = |share: &f64| *share > 0.0 && *share < 1.0;
                self.garbage_collection_threshold = Some(pair.number("between 0 and 1", valid)?);
            }
            "per_process_memory_fraction" => {
                let valid = |share: &f64| (0.0..=1.0).contains(share);
                self.memory_fraction = Some(pair.number("from 0 to 1", valid)?);
            }
            "roundup_power2_divisions" => self.roundup_divisions = divisions(pair)?,
            "backend" if pair.value == "native" => {}
            "backend" => return Err(pair.refuse("native, cub or cmssw to be replayed")),
            key if NEUTRAL.contains(&key) => {}
            _ => return Err(pair.unknown(KNOWN)),
        }
        Ok(())
    }

    /// The size that the allocator looks for, given the size that was asked for.
    #[inline]
    pub fn round(&self, requested: u64) -> u64 {
        let requested = requested.clamp(MIN_BLOCK, MAX_REQUEST);
        let power = requested.ilog2();
        let interval = (power.saturating_sub(20) as usize).min(INTERVALS - 1);
        let divisions = self.roundup_divisions[interval];
        let step = if divisions > 1 && requested > MIN_BLOCK.saturating_mul(divisions) {
            1 << (power - divisions.ilog2())
        } else {
            MIN_BLOCK
        };
        (requested + step - 1) & !(step - 1)
    }

    /// Whether the small pool serves this rounded size.
    #[inline]
    pub fn is_small(rounded: u64) -> bool {
        rounded <= SMALL_BLOCK
    }

    /// The size of the segment that is made when no free block serves a rounded request.
    pub fn segment_size(&self, rounded: u64) -> u64 {
        if Self::is_small(rounded) {
            SMALL_SEGMENT
        } else if rounded < OWN_SEGMENT_FROM {
            self.large_segment_size
        } else {
            rounded.next_multiple_of(SMALL_SEGMENT)
        }
    }

    /// How much of a free block of `free` bytes, in a fixed segment, a rounded request takes.
    #[inline]
    pub fn taken(&self, rounded: u64, free: u64) -> u64 {
        let rest = free.saturating_sub(rounded);
        let splits = Self::is_small(rounded) || rounded < self.max_split_size && rest > SMALL_BLOCK;
        if splits { rounded } else { rounded + rest }
    }
}

/// Reads `4`, or a list such as `[256:1,512:2,>:8]`, whose keys are sizes in MiB.
fn divisions(pair: Pair) -> Result<[u64; INTERVALS], SettingsError> {
    let refuse = || pair.refuse("a power of two, or a list of them such as [256:1,512:2,>:8]");
    let power = |text: &str| {
        let number = text.parse::<u64>().ok();
        number.filter(|number| number.count_ones() <= 1).ok_or_else(refuse)
    };
    let Some(list) = pair.value.strip_prefix('[') else {
        return Ok([power(pair.value)?; INTERVALS]);
    };
    let mut table = [0; INTERVALS];
    let mut last = None;
    for entry in pairs(list.strip_suffix(']').ok_or_else(refuse)?) {
        let entry = entry.map_err(|_| refuse())?;
        let count = power(entry.value)?;
        if entry.key == ">" {
            table[last.unwrap_or(0) + 1..].fill(count);
            continue;
        }
        let index = power(entry.key)?.checked_ilog2().ok_or_else(refuse)?;
        let index = (index as usize).min(INTERVALS - 1);
        // The first entry also covers every smaller size.
        table[last.map_or(0, |_| index)..=index].fill(count);
        last = Some(index);
    }
    Ok(table)
}

impl Settings {
    /// Those that differ from the defaults, each as `key:value`.
    pub fn options(&self) -> Vec<String> {
        let mut items = Vec::new();
        if self.expandable_segments {
            items.push("expandable_segments:True".to_owned());
        }
        if self.large_segment_size != DEFAULT_LARGE_SEGMENT {
            let size = self.large_segment_size / MIB;
            items.push(format!("large_segment_size_mb:{size}"));
        }
        if self.max_split_size != u64::MAX {
            items.push(format!("max_split_size_mb:{}", self.max_split_size / MIB));
        }
        if let Some(bytes) = self.max_non_split_rounding {
            items.push(format!("max_non_split_rounding_mb:{}", bytes / MIB));
        }
        let table = &self.roundup_divisions;
        if table.iter().any(|&count| count != table[0]) {
            let entry = |(index, count)| format!("{}:{count}", 1u64 << index);
            let list: Vec<_> = table.iter().enumerate().map(entry).collect();
            items.push(format!("roundup_power2_divisions:[{}]", list.join(",")));
        } else if table[0] != 0 {
            items.push(format!("roundup_power2_divisions:{}", table[0]));
        }
        if let Some(share) = self.garbage_collection_threshold {
            items.push(format!("garbage_collection_threshold:{share}"));
        }
        if let Some(share) = self.memory_fraction {
            items.push(format!("per_process_memory_fraction:{share}"));
        }
        items
    }
}

/// Writes what differs from the defaults, in the syntax that `parse` reads.
impl fmt::Display for Settings {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.options().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> Settings {
        Settings::parse(text).unwrap()
    }

    #[test]
    fn requests_round_to_512_bytes_or_to_a_division() {
        let sizes = [0, 1, 512, 513, 1200, 2049, 1200 * MIB];
        let rounded = |text| sizes.map(|size| parsed(text).round(size));
        assert_eq!(rounded(""), [512, 512, 512, 1024, 1536, 2560, 1200 * MIB]);
        assert_eq!(
            rounded("roundup_power2_divisions:4"),
            [512, 512, 512, 1024, 1536, 2560, 1280 * MIB]
        );
        assert_eq!(parsed("").round(u64::MAX), MAX_REQUEST);
    }

    #[test]
    fn a_list_of_divisions_covers_the_sizes_below_and_above_it() {
        let settings = parsed("roundup_power2_divisions:[4:2, 16:4, >:8], max_split_size_mb:64");
        assert_eq!(settings.roundup_divisions[..7], [2, 2, 2, 0, 4, 8, 8]);
        assert_eq!(settings.max_split_size, 64 * MIB);
    }

    #[test]
    fn settings_survive_being_written_and_read() {
        let settings = parsed(
            "expandable_segments:True,large_segment_size_mb:32,max_split_size_mb:128,\
             max_non_split_rounding_mb:64,roundup_power2_divisions:[32768:2,>:4,1:8],\
             garbage_collection_threshold:0.6,per_process_memory_fraction:0.5",
        );
        assert_eq!(parsed(&settings.to_string()), settings);
        assert_eq!(parsed("backend:native,").to_string(), "");
    }

    #[test]
    fn a_refusal_names_the_setting() {
        for text in [
            "max_split:128",
            "max_split_size_mb:19",
            "max_split_size_mb:-1",
            "expandable_segments:yes",
            "expandable_segments",
            "roundup_power2_divisions:3",
            "roundup_power2_divisions:[0:2]",
            "roundup_power2_divisions:[1:2",
            "garbage_collection_threshold:1",
            "large_segment_size_mb:10",
            "backend:cudaMallocAsync",
        ] {
            let message = Settings::parse(text).unwrap_err().to_string();
            let key = text.split(':').next().unwrap();
            assert!(message.contains(&format!("`{key}`")), "{message}");
        }
    }

    #[test]
    fn lenient_reading_keeps_what_it_understands() {
        let (settings, errors) = Settings::parse_lenient("novel:1,expandable_segments:True");
        assert!(settings.expandable_segments);
        assert_eq!(errors.len(), 1);
    }
}
