//! Which allocator a settings string asks for.

use std::fmt;

use crate::binned::Bins;
use crate::options::{SettingsError, pairs};
use crate::settings::Settings;

#[derive(Clone, Debug, PartialEq)]
pub enum Config {
    PyTorch(Settings),
    Binned(Bins),
}

impl Config {
    /// Reads `PYTORCH_ALLOC_CONF` syntax, in which `backend` may also be `cub` or `cmssw`.
    pub fn parse(text: &str) -> Result<Self, SettingsError> {
        let backend = pairs(text).flatten().filter(|pair| pair.key == "backend");
        match backend.last().map(|pair| pair.value) {
            Some("cub") => Bins::CUB.with(text).map(Self::Binned),
            Some("cmssw") => Bins::CMSSW.with(text).map(Self::Binned),
            _ => Settings::parse(text).map(Self::PyTorch),
        }
    }
}

impl fmt::Display for Config {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::PyTorch(settings) => settings.fmt(out),
            Self::Binned(bins) => bins.fmt(out),
        }
    }
}
