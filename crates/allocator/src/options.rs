//! The `key:value,key:[a:b,c:d]` syntax of `PYTORCH_ALLOC_CONF`.

use std::str::FromStr;

use crate::settings::MIB;

/// Why a settings string was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingsError {
    #[error("unknown allocator setting `{key}`; those that can be replayed here are {known}")]
    Unknown { key: String, known: &'static str },
    #[error("allocator setting `{key}` must be {expected}, not `{found}`")]
    Value { key: String, expected: &'static str, found: String },
    #[error("allocator setting `{0}` is not of the form name:value")]
    Syntax(String),
}

/// One `key:value` pair.
#[derive(Clone, Copy)]
pub(crate) struct Pair<'a> {
    pub key: &'a str,
    pub value: &'a str,
}

/// Splits at the commas that are outside brackets.
pub(crate) fn pairs(text: &str) -> impl Iterator<Item = Result<Pair<'_>, SettingsError>> {
    let mut in_list = false;
    text.split(move |c| {
        in_list = (in_list || c == '[') && c != ']';
        c == ',' && !in_list
    })
    .map(str::trim)
    .filter(|item| !item.is_empty())
    .map(|item| match item.split_once(':') {
        Some((key, value)) => Ok(Pair { key: key.trim(), value: value.trim() }),
        None => Err(SettingsError::Syntax(item.to_owned())),
    })
}

impl Pair<'_> {
    pub fn refuse(self, expected: &'static str) -> SettingsError {
        SettingsError::Value { key: self.key.to_owned(), expected, found: self.value.to_owned() }
    }

    pub fn unknown(self, known: &'static str) -> SettingsError {
        SettingsError::Unknown { key: self.key.to_owned(), known }
    }

    pub fn number<T: FromStr>(
        self,
        expected: &'static str,
        valid: impl Fn(&T) -> bool,
    ) -> Result<T, SettingsError> {
        let number = self.value.parse().ok().filter(valid);
        number.ok_or_else(|| self.refuse(expected))
    }

    /// A size in MiB, as bytes.
    pub fn mebibytes(self) -> Result<u64, SettingsError> {
        self.number("a whole number of MiB", |_| true).map(|count: u64| count.saturating_mul(MIB))
    }

    /// PyTorch takes only these two spellings, so advice in any other would not work.
    pub fn flag(self) -> Result<bool, SettingsError> {
        match self.value {
            "True" => Ok(true),
            "False" => Ok(false),
            _ => Err(self.refuse("True or False")),
        }
    }
}
