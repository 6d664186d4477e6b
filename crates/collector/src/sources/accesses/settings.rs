//! What `record --accesses` was asked for.

use gpuscope_format::{StrId, word};

use crate::runtime::options::Options;
use crate::runtime::output::Output;

/// How much is known of an operation's accesses, from least to most.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    #[default]
    None,
    Args,
    Objects,
    Addresses,
}

impl Level {
    pub fn word(self) -> StrId {
        [word::NONE, word::ARGS, word::OBJECTS, word::ADDRESSES][self as usize]
    }

    fn name(self) -> &'static str {
        word::ALL[self.word().0 as usize]
    }
}

#[derive(Clone, Default)]
pub struct Settings {
    pub level: Level,
    /// Only kernels whose names hold one of these are patched. Empty for all.
    kernels: Vec<String>,
    every_launch: u64,
    pub every_block: u32,
}

impl Settings {
    pub fn read(options: &Options) -> Option<Settings> {
        let name = options.raw("accesses")?;
        let levels = [Level::Args, Level::Objects, Level::Addresses];
        let kernels: String = options.get("accesses_kernels").unwrap_or_default();
        Some(Settings {
            level: levels.into_iter().find(|level| level.name() == name)?,
            kernels: kernels.lines().map(String::from).collect(),
            every_launch: options.get("every_launch").unwrap_or(1).max(1),
            every_block: options.get("every_block").unwrap_or(1).max(1),
        })
    }

    pub fn wants(&self, raw_name: &str) -> bool {
        self.kernels.is_empty() || {
            let name = addr2line::demangle_auto(raw_name.into(), None);
            self.kernels.iter().any(|part| name.contains(part) || raw_name.contains(part))
        }
    }

    /// The level for a wanted kernel's launch, counted from 0.
    pub fn level_of(&self, launch: u64) -> Level {
        if launch.is_multiple_of(self.every_launch) {
            self.level
        } else {
            self.level.min(Level::Objects)
        }
    }

    pub fn describe(&self, out: &mut Output) {
        let level = self.level.name();
        let sampled = |every: u64| (every > 1).then(|| every.to_string());
        for (key, value) in [
            ("accesses", Some(level.into())),
            ("timing", Some("distorted".into())),
            ("accesses_kernels", (!self.kernels.is_empty()).then(|| self.kernels.join("\n"))),
            ("accesses_every_launch", sampled(self.every_launch)),
            ("accesses_every_block", sampled(self.every_block.into())),
        ] {
            if let Some(value) = value {
                out.metadata(key, &value, None, None);
            }
        }
        let message = format!(
            "This was recorded with --accesses {level}, which slows the job unevenly. Its times \
             and energy are not those of a plain run."
        );
        out.diagnostic(word::WARNING, "timings-distorted", 1, &message);
    }
}
