//! A JSON value that is still the bytes of the file, and the text that it stands for.

use std::borrow::Cow;

use memchr::memchr;

/// The bytes of a string between its quotes, or of a number or a bare word.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scalar<'a> {
    pub raw: &'a [u8],
    pub quoted: bool,
}

impl<'a> Scalar<'a> {
    pub fn is_null(self) -> bool {
        self.raw.is_empty() || (!self.quoted && self.raw == b"null")
    }

    /// The text, and whether it had to be repaired.
    pub fn text(self) -> (Cow<'a, str>, bool) {
        let text = match str::from_utf8(self.raw) {
            _ if self.is_null() => Cow::Borrowed(""),
            Ok(text) => Cow::Borrowed(text),
            Err(_) => String::from_utf8_lossy(self.raw),
        };
        let control = self.raw.iter().fold(false, |found, &byte| found | (byte < b' '));
        let repaired = control || matches!(text, Cow::Owned(_));
        if memchr(b'\\', self.raw).is_none() {
            return (text, repaired);
        }
        // One bad escape shows that nothing was escaped: the `\n` of `C:\Users\new` is no newline.
        match unescape(&text).filter(|_| !has_raw_drive(self.raw)) {
            Some(unescaped) => (Cow::Owned(unescaped), repaired),
            None => (text, true),
        }
    }
}

/// Whether a drive letter has a lone backslash, as in `D:\new\train.py`, whose escapes all look valid.
fn has_raw_drive(raw: &[u8]) -> bool {
    memchr::memmem::find_iter(raw, b":\\").any(|at| {
        let letter = matches!(raw[..at], [.., letter] if letter.is_ascii_uppercase());
        let alone = !matches!(raw[..at], [.., before, _] if before.is_ascii_alphanumeric());
        letter && alone && matches!(raw.get(at + 2), Some(b'b' | b'f' | b'n' | b'r' | b't'))
    })
}

fn unescape(text: &str) -> Option<String> {
    let mut out = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(at) = rest.find('\\') {
        out.push_str(&rest[..at]);
        rest = &rest[at..];
        let mut units = Vec::new();
        while let Some(digits) = rest.strip_prefix("\\u") {
            units.push(u16::from_str_radix(digits.get(..4)?, 16).ok()?);
            rest = &digits[4..];
        }
        if !units.is_empty() {
            out.push_str(&String::from_utf16_lossy(&units));
            continue;
        }
        out.push(match *rest.as_bytes().get(1)? {
            b'b' => '\u{8}',
            b'f' => '\u{c}',
            b'n' => '\n',
            b'r' => '\r',
            b't' => '\t',
            byte @ (b'"' | b'\\' | b'/') => char::from(byte),
            _ => return None,
        });
        rest = &rest[2..];
    }
    out.push_str(rest);
    Some(out)
}
