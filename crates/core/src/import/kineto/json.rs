//! A JSON scanner that borrows from its input and can read damaged strings.
//!
//! Kineto prints names into its output without escaping them, so a conforming parser rejects many
//! real traces, and one that converts numbers to `f64` loses their nanoseconds.

use memchr::{memchr_iter, memchr2};

use super::scalar::Scalar;

/// The deepest nesting of arrays and objects inside one value.
pub const MAX_DEPTH: u32 = u128::BITS;

/// Why a scan ended early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The input ended first.
    Short,
    Malformed,
    TooDeep,
}

pub type Scan<T> = Result<T, Stop>;

/// How the end of a string is found. Each is tried when the one before it fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quotes {
    /// At the first quote that is not escaped.
    Strict,
    /// At the first quote that is followed by something that can follow a value.
    BeforeAnyKey,
    /// The same, but the key after it must be one that events have.
    BeforeEventKey,
}

impl Quotes {
    pub const ATTEMPTS: [Quotes; 3] =
        [Quotes::Strict, Quotes::BeforeAnyKey, Quotes::BeforeEventKey];
}

pub struct Scanner<'a> {
    bytes: &'a [u8],
    pub position: usize,
    pub quotes: Quotes,
}

impl<'a> Scanner<'a> {
    pub fn new(bytes: &'a [u8], position: usize, quotes: Quotes) -> Self {
        Self { bytes, position, quotes }
    }

    /// The next byte that is not white space, without taking it.
    #[inline(always)]
    pub fn peek(&mut self) -> Scan<u8> {
        let mut position = self.position;
        while let Some(&byte) = self.bytes.get(position) {
            if byte > b' ' {
                self.position = position;
                return Ok(byte);
            }
            position += 1;
        }
        self.position = position;
        Err(Stop::Short)
    }

    /// Takes `byte` if it comes next.
    #[inline(always)]
    pub fn take(&mut self, byte: u8) -> Scan<bool> {
        let found = self.peek()? == byte;
        self.position += usize::from(found);
        Ok(found)
    }

    #[inline(always)]
    fn expect(&mut self, byte: u8) -> Scan<()> {
        if self.take(byte)? { Ok(()) } else { Err(Stop::Malformed) }
    }

    /// A key and its colon.
    #[inline(always)]
    pub fn key(&mut self) -> Scan<&'a [u8]> {
        self.expect(b'"')?;
        let start = self.position;
        let end = closing_quote(self.bytes, start)?;
        self.position = end + 1;
        self.expect(b':')?;
        Ok(&self.bytes[start..end])
    }

    /// Calls `member` with each key of an object; it must take the value. Any other value is skipped.
    #[inline(always)]
    pub fn object(&mut self, mut member: impl FnMut(&mut Self, &'a [u8]) -> Scan<()>) -> Scan<()> {
        if !self.take(b'{')? {
            return self.skip();
        }
        while !self.take(b'}')? {
            let key = self.key()?;
            member(self, key)?;
            if !self.take(b',')? {
                return self.expect(b'}');
            }
        }
        Ok(())
    }

    /// Calls `item` at each element of an array; it must take it. Any other value is skipped.
    pub fn array(&mut self, mut item: impl FnMut(&mut Self) -> Scan<()>) -> Scan<()> {
        if !self.take(b'[')? {
            return self.skip();
        }
        while !self.take(b']')? {
            item(self)?;
            if !self.take(b',')? {
                return self.expect(b']');
            }
        }
        Ok(())
    }

    /// A string, number or bare word. An array or an object is skipped, and reads as empty.
    #[inline(always)]
    pub fn scalar(&mut self) -> Scan<Scalar<'a>> {
        match self.peek()? {
            b'"' => Ok(Scalar { raw: self.string(false)?, quoted: true }),
            b'{' | b'[' => self.skip().map(|()| Scalar::default()),
            _ => Ok(Scalar { raw: self.word()?, quoted: false }),
        }
    }

    /// Numbers and literals, and also the `inf`, `nan` and empty values that Kineto prints.
    #[inline(always)]
    fn word(&mut self) -> Scan<&'a [u8]> {
        let rest = &self.bytes[self.position..];
        let length =
            rest.iter().position(|&byte| ENDS_WORD[usize::from(byte)]).ok_or(Stop::Short)?;
        self.position += length;
        Ok(&rest[..length])
    }

    #[inline(always)]
    fn string(&mut self, in_array: bool) -> Scan<&'a [u8]> {
        let start = self.position + 1;
        let end = match self.quotes {
            Quotes::Strict => closing_quote(self.bytes, start)?,
            _ => self.likely_closing_quote(start, in_array)?,
        };
        self.position = end + 1;
        Ok(&self.bytes[start..end])
    }

    #[cold]
    fn likely_closing_quote(&self, start: usize, in_array: bool) -> Scan<usize> {
        if let Ok(end) = closing_quote(self.bytes, start)
            && self.value_can_end(end + 1, in_array)?
        {
            return Ok(end);
        }
        for offset in memchr::memchr2_iter(b'"', b'{', &self.bytes[start..]) {
            let at = start + offset;
            if self.bytes[at] == b'{' {
                // Never read on into the next event: that would lose it, and take quadratic time.
                if starts_event(self.bytes, at) {
                    return Err(Stop::Malformed);
                }
            } else if self.value_can_end(at + 1, in_array)? {
                return Ok(at);
            }
        }
        Err(Stop::Short)
    }

    /// Whether what stands at `position` is what follows a value in well-formed JSON.
    fn value_can_end(&self, position: usize, in_array: bool) -> Scan<bool> {
        let mut ahead = Scanner::new(self.bytes, position, Quotes::Strict);
        if ahead.take(if in_array { b']' } else { b'}' })? {
            return Ok(matches!(ahead.peek(), Ok(b',' | b'}' | b']') | Err(_)));
        }
        if !ahead.take(b',')? {
            return Ok(false);
        }
        if in_array {
            return Ok(matches!(ahead.peek()?, b'"' | b'[' | b'{' | b'-' | b'0'..=b'9'));
        }
        match ahead.key() {
            Ok(key) => Ok(self.quotes == Quotes::BeforeAnyKey || is_event_key(key)),
            Err(Stop::Short) => Err(Stop::Short),
            Err(_) => Ok(false),
        }
    }

    /// Passes over one value of any kind.
    #[inline(always)]
    pub fn skip(&mut self) -> Scan<()> {
        match self.peek()? {
            b'"' => self.string(false).map(drop),
            b'{' | b'[' => self.skip_nested(),
            _ => self.word().map(drop),
        }
    }

    /// One value of any kind, as it is written.
    pub fn raw(&mut self) -> Scan<&'a [u8]> {
        self.peek()?;
        let start = self.position;
        self.skip().map(|()| &self.bytes[start..self.position])
    }

    fn skip_nested(&mut self) -> Scan<()> {
        // A bit for each open bracket, innermost lowest: set for an array.
        let mut arrays = 0u128;
        let mut depth = 0;
        loop {
            let in_array = arrays & 1 == 1;
            let mut byte = self.peek()?;
            if depth > 0 && !in_array && byte != b'}' {
                // An event that was torn inside an array would take all later ones for its elements.
                if self.key()? == b"ph" {
                    return Err(Stop::Malformed);
                }
                byte = self.peek()?;
            }
            match byte {
                b'{' | b'[' if depth == MAX_DEPTH => return Err(Stop::TooDeep),
                b'{' | b'[' => {
                    self.position += 1;
                    arrays = arrays << 1 | u128::from(byte == b'[');
                    depth += 1;
                    continue;
                }
                b'"' => drop(self.string(in_array)?),
                _ => drop(self.word()?),
            }
            while !self.take(b',')? {
                self.expect(if arrays & 1 == 1 { b']' } else { b'}' })?;
                arrays >>= 1;
                depth -= 1;
                if depth == 0 {
                    return Ok(());
                }
            }
        }
    }
}

const ENDS_WORD: [bool; 256] = {
    let mut table = [false; 256];
    let mut byte = 0;
    while byte < 256 {
        table[byte] =
            matches!(byte as u8, 0..=b' ' | b',' | b':' | b'"' | b'[' | b']' | b'{' | b'}');
        byte += 1;
    }
    table
};

/// The first quote from `start` on that is not escaped.
#[inline(always)]
fn closing_quote(bytes: &[u8], start: usize) -> Scan<usize> {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    let matches = |word: u64, byte: u8| {
        let difference = word ^ (ONES * u64::from(byte));
        difference.wrapping_sub(ONES) & !difference & (ONES << 7)
    };
    // Most strings are short keys, for which a call to memchr costs more than the search.
    let mut at = start;
    for _ in 0..3 {
        let Some(chunk) = bytes.get(at..).and_then(<[u8]>::first_chunk) else { break };
        let word = u64::from_le_bytes(*chunk);
        let found = matches(word, b'"') | matches(word, b'\\');
        if found != 0 {
            at += found.trailing_zeros() as usize / 8;
            if bytes[at] == b'"' {
                return Ok(at);
            }
            break;
        }
        at += 8;
    }
    loop {
        at += bytes.get(at..).and_then(|rest| memchr2(b'"', b'\\', rest)).ok_or(Stop::Short)?;
        if bytes[at] == b'"' {
            return Ok(at);
        }
        at += 2;
    }
}

/// How many commas and spaces `bytes` starts with. Between events, any number is forgiven.
#[inline]
pub fn separators(bytes: &[u8]) -> usize {
    bytes.iter().take_while(|&&byte| byte <= b' ' || byte == b',').count()
}

fn is_event_key(key: &[u8]) -> bool {
    matches!(
        key,
        b"ph"
            | b"cat"
            | b"name"
            | b"pid"
            | b"tid"
            | b"ts"
            | b"dur"
            | b"args"
            | b"id"
            | b"bp"
            | b"s"
    )
}

/// Whether the brace at `at` looks like the start of an event, and not of its `args`.
fn starts_event(bytes: &[u8], at: usize) -> bool {
    const REACH: usize = 256;
    let before = bytes[at.saturating_sub(REACH)..at].trim_ascii_end();
    let ahead = &bytes[..bytes.len().min(at + REACH)];
    Scanner::new(ahead, at + 1, Quotes::Strict).key().is_ok_and(|key| match key {
        b"ph" => true,
        _ => is_event_key(key) && before.last() == Some(&b','),
    })
}

/// Where the first event at or after `from` seems to start.
pub fn next_event(bytes: &[u8], from: usize) -> Option<usize> {
    memchr_iter(b'{', bytes.get(from..)?)
        .map(|offset| from + offset)
        .find(|&at| starts_event(bytes, at))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name_of(event: &str) -> Option<String> {
        Quotes::ATTEMPTS.into_iter().find_map(|quotes| {
            let mut name = None;
            let mut scanner = Scanner::new(event.as_bytes(), 0, quotes);
            let scan = scanner.object(|scanner, key| match key {
                b"name" => scanner.scalar().map(|value| name = Some(value.text().0.into_owned())),
                _ => scanner.skip(),
            });
            scan.ok().and(name)
        })
    }

    #[test]
    fn unescaped_names_come_back_as_they_were_printed() {
        let names = [
            r#"say "hi" twice"#,
            r#"f("a", "b")"#,
            r#"f("a", "b": 1)"#,
            r#"{"key": "value"}"#,
            r#"one " quote"#,
            r"C:\Users\new\train.py(3): step",
            r"C:\work\",
            r"D:\new\train.py",
            "two\nlines",
        ];
        for name in names {
            let event =
                format!(r#"{{"ph": "X", "name": "{name}", "pid": 1, "args": {{"a": ["x"]}}}},"#);
            assert_eq!(name_of(&event).as_deref(), Some(name));
        }
    }

    #[test]
    fn escapes_are_decoded() {
        let name = name_of(r#"{"name": "a\"b\\c\n\u00e9\ud83d\ude00"}"#);
        assert_eq!(name.as_deref(), Some("a\"b\\c\né😀"));
    }

    #[test]
    fn skip_takes_exactly_one_value() {
        for value in [r#"[[], [1, 2], {"a": {"b": ["]"]}}, {}]"#, "inf", r#""\\""#, "[1,]"] {
            let text = format!("{value}, 5");
            let mut scanner = Scanner::new(text.as_bytes(), 0, Quotes::Strict);
            assert_eq!((scanner.skip(), scanner.position), (Ok(()), value.len()), "{value}");
        }
    }

    #[test]
    fn skip_tells_its_failures_apart() {
        let skip = |text: &str| Scanner::new(text.as_bytes(), 0, Quotes::Strict).skip();
        assert_eq!(skip("[[1, 2]"), Err(Stop::Short));
        assert_eq!(skip("[1}"), Err(Stop::Malformed));
        assert_eq!(skip(&"[".repeat(200)), Err(Stop::TooDeep));
    }
}
