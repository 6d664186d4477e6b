//! Lines of text, in the encodings and with the line ends that Windows and spreadsheets write.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

pub const MAX_LINE_BYTES: usize = 16 << 20;

/// `input` without its byte-order mark, and as UTF-8 if that says UTF-16. Other bytes pass unchanged.
pub fn decoded<'a>(input: impl Read + Send + 'a) -> Box<dyn Read + Send + 'a> {
    Box::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input))
}

pub struct Lines<R> {
    input: BufReader<R>,
    bytes: Vec<u8>,
    after_carriage_return: bool,
    /// The number of the last line read, from 1.
    number: u64,
    /// Whether that line had its line end.
    pub terminated: bool,
}

impl<R: Read> Lines<R> {
    pub fn new(input: R) -> Self {
        let input = BufReader::with_capacity(1 << 16, input);
        Self { input, bytes: Vec::new(), after_carriage_return: false, number: 0, terminated: true }
    }

    /// The next line that is not blank.
    pub fn next(&mut self) -> io::Result<Option<String>> {
        while self.fill()? {
            self.number += 1;
            if self.bytes.iter().all(|&byte| byte <= b' ') {
                continue;
            }
            return Ok(Some(without_invisibles(&String::from_utf8_lossy(&self.bytes))));
        }
        Ok(None)
    }

    fn fill(&mut self) -> io::Result<bool> {
        self.bytes.clear();
        loop {
            let available = self.input.fill_buf()?;
            if available.is_empty() {
                self.terminated &= self.bytes.is_empty();
                return Ok(!self.bytes.is_empty());
            }
            if std::mem::take(&mut self.after_carriage_return) && available[0] == b'\n' {
                self.input.consume(1);
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', available);
            let length = end.unwrap_or(available.len());
            self.bytes.extend_from_slice(&available[..length]);
            self.after_carriage_return = available.get(length) == Some(&b'\r');
            self.input.consume(length + usize::from(end.is_some()));
            if self.bytes.len() > MAX_LINE_BYTES {
                let limit = MAX_LINE_BYTES >> 20;
                return Err(io::Error::other(format!(
                    "line {} is longer than the limit of {limit} MiB",
                    self.number + 1
                )));
            }
            if end.is_some() {
                return Ok(true);
            }
        }
    }
}

/// Drops what a terminal capture or the joining of two files leaves: colour codes, NULs and BOMs.
fn without_invisibles(line: &str) -> String {
    if line.is_ascii() && memchr::memchr2(0x1b, 0, line.as_bytes()).is_none() {
        return line.to_owned();
    }
    let mut out = String::with_capacity(line.len());
    let mut characters = line.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '\u{1b}' if characters.next_if_eq(&'[').is_some() => {
                characters.find(char::is_ascii_alphabetic);
            }
            '\0' | '\u{feff}' | '\u{200b}' => {}
            _ => out.push(character),
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(bytes: &[u8]) -> Vec<String> {
        let mut lines = Lines::new(decoded(bytes));
        std::iter::from_fn(|| lines.next().unwrap()).collect()
    }

    #[test]
    fn encodings_and_line_ends_do_not_matter() {
        let utf16: Vec<u8> = "\u{feff}aé\r\nb".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for input in [&b"a\xc3\xa9\nb\n"[..], b"\xef\xbb\xbfa\xc3\xa9\r\n", &utf16] {
            assert_eq!(lines(input)[0], "aé");
        }
        assert_eq!(lines(b"a\xe9\rb"), ["a\u{fffd}", "b"]);
        assert_eq!(lines(b"a\r\n \r\n\x1b[1mb\x1b[0m\rc"), ["a", "b", "c"]);
    }
}
