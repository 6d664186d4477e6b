//! What a trace says of the allocator that it recorded, and the limits that a replay gets.

use gpuscope_allocator::{Config, Limits, Settings};
use gpuscope_format::schema::devices;
use gpuscope_format::word;

use super::super::PoolKey;
use super::script::ObservedLimits;
use crate::{Result, Trace};

#[derive(Clone, Debug)]
pub(super) struct Recorded {
    pub key: PoolKey,
    /// `None` for an allocator whose rules are not known.
    pub config: Option<Config>,
    pub cap: Option<u64>,
    pub device_bytes: Option<u64>,
    /// Whether the source would have recorded a cap. A snapshot does not.
    pub records_caps: bool,
    pub starts_mid_run: bool,
    /// Whether the job is known to have died of an out-of-memory error, or known not to have.
    pub died: Option<bool>,
}

/// The limits of a replay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Capacity {
    pub limits: Limits,
    /// They may have changed during the job, so they yield to what it was seen to hold.
    pub yields: bool,
    /// The trace shows that there was a cap, but not what it was.
    pub assumed: bool,
}

impl Capacity {
    pub fn bytes(&self) -> Option<u64> {
        self.limits.cap.into_iter().chain(self.limits.device).min()
    }
}

impl Recorded {
    pub fn of(trace: &Trace, key: PoolKey) -> Result<Recorded> {
        let text = key.metadata(trace, "allocator_settings")?;
        let config = if key.layer == word::PYTORCH {
            let (settings, unknown) = Settings::parse_lenient(text.unwrap_or(""));
            for error in unknown {
                let message = format!("replays ignore one of the job's settings: {error}");
                trace.note(word::WARNING, key.rank, "replay-unknown-setting", 1, &message);
            }
            Some(Config::PyTorch(settings))
        } else {
            let config = text.and_then(|text| Config::parse(text).ok());
            config.filter(|config| matches!(config, Config::Binned(_)))
        };
        let devices = trace.memo("memory devices", || trace.records::<devices::Row>())?;
        let own =
            |row: &&(i64, devices::Row)| (row.0, Some(row.1.device)) == (key.rank, key.device);
        let device_bytes = devices.iter().filter(own).find_map(|(_, row)| row.memory_bytes);
        let device_bytes = device_bytes.and_then(|bytes| bytes.try_into().ok());
        let cap = key.metadata(trace, "capacity_bytes")?.and_then(|text| text.parse().ok());
        let error = key.metadata(trace, "fatal_error")?;
        let succeeded = key.metadata(trace, "exit_status")? == Some("0");
        Ok(Recorded {
            key,
            cap: cap.or_else(|| fraction_cap(config.as_ref()?, device_bytes)),
            config,
            device_bytes,
            records_caps: key.metadata(trace, "source")? == Some("gpuscope"),
            starts_mid_run: key.starts_mid_run(trace)?,
            died: match error {
                Some(error) if error.contains("OutOfMemory") => Some(true),
                _ => succeeded.then_some(false),
            },
        })
    }

    pub fn settings(&self) -> Option<&Settings> {
        match &self.config {
            Some(Config::PyTorch(settings)) => Some(settings),
            _ => None,
        }
    }

    /// How much the allocator asks the driver for, when its cache cannot serve `size`.
    pub fn needed(&self, size: u64) -> u64 {
        self.settings().map_or(size, |settings| settings.segment_size(settings.round(size)))
    }

    /// The reserved bytes above which it collects garbage, if it does.
    pub fn collects_above(&self) -> Option<u64> {
        Some((self.settings()?.garbage_collection_threshold? * self.cap? as f64) as u64)
    }

    /// The limits that the job ran under, as far as the trace shows them.
    pub fn capacity(&self, observed: &ObservedLimits) -> Capacity {
        let full = observed.full_at();
        let capped = observed.failures.iter().any(|failure| failure.capped);
        // Releases show a limit only if the job never went on to hold more than it was refused.
        let under_pressure =
            full.is_none() && observed.refused.is_some_and(|bytes| bytes > observed.allowed);
        let assumed = self.cap.is_none() && (capped || under_pressure && !self.records_caps);
        let cap = self.cap.or(assumed.then_some(observed.allowed));
        Capacity {
            limits: Limits { cap, device: full.or(self.device_bytes) },
            yields: true,
            assumed,
        }
    }
}

/// The cap that `per_process_memory_fraction` sets.
pub(super) fn fraction_cap(config: &Config, device_bytes: Option<u64>) -> Option<u64> {
    match config {
        Config::PyTorch(settings) => {
            Some((settings.memory_fraction? * device_bytes? as f64) as u64)
        }
        Config::Binned(_) => None,
    }
}
