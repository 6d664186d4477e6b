//! Prints the events of the Chrome trace format.

use std::fmt::{self, Display};
use std::io::{self, Write};

/// Text as a JSON string, quotes included.
pub struct Quoted<'a>(pub &'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("\"")?;
        let mut rest = self.0;
        while let Some(at) =
            rest.bytes().position(|byte| byte < b' ' || byte == b'"' || byte == b'\\')
        {
            match rest.as_bytes()[at] {
                byte @ (b'"' | b'\\') => write!(out, "{}\\{}", &rest[..at], char::from(byte))?,
                byte => write!(out, "{}\\u{byte:04x}", &rest[..at])?,
            }
            rest = &rest[at + 1..];
        }
        write!(out, "{rest}\"")
    }
}

/// Nanoseconds, which must not be negative, as microseconds with every digit.
pub struct Micros(pub i64);

impl Display for Micros {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

/// The members of `args` that are known, and a kernel's grid and block.
pub struct Args<'a>(pub &'a [(&'static str, Option<i64>)], pub [[Option<i64>; 3]; 2]);

impl Display for Args<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut separator = "";
        for (key, value) in self.0.iter().filter_map(|(key, value)| Some((key, (*value)?))) {
            write!(out, "{}\"{key}\":{value}", std::mem::replace(&mut separator, ","))?;
        }
        for (key, sizes) in ["grid", "block"].into_iter().zip(self.1) {
            if let [Some(x), Some(y), Some(z)] = sizes {
                write!(out, "{}\"{key}\":[{x},{y},{z}]", std::mem::replace(&mut separator, ","))?;
            }
        }
        Ok(())
    }
}

/// Writing an event never fails: the first error ends all writing, and `status` returns it.
pub struct Events<W> {
    out: W,
    separator: &'static str,
    error: Option<io::Error>,
    /// Viewers hold times as floats, which lose the nanoseconds of a Unix time.
    base_ns: i64,
}

impl<W: Write> Events<W> {
    pub fn new(mut out: W, base_ns: i64) -> io::Result<Self> {
        write!(out, r#"{{"displayTimeUnit":"ns","baseTimeNanoseconds":{base_ns},"traceEvents":["#)?;
        Ok(Events { out, separator: "\n", error: None, base_ns })
    }

    /// Writes an event that has these members.
    pub fn event(&mut self, members: fmt::Arguments) {
        if self.error.is_none() {
            let separator = std::mem::replace(&mut self.separator, ",\n");
            self.error = write!(self.out, "{separator}{{{members}}}").err();
        }
    }

    pub fn time(&self, time_ns: i64) -> Micros {
        Micros((time_ns - self.base_ns).max(0))
    }

    /// Writes a slice of the thread `(pid, tid)`. `label` is its category and its name.
    pub fn slice(
        &mut self,
        (pid, tid): (i64, i64),
        label: (&str, &str),
        span: (i64, i64),
        args: impl Display,
    ) {
        let (category, name, ts) = (label.0, Quoted(label.1), self.time(span.0));
        let dur = Micros(span.1.saturating_sub(span.0).max(0));
        self.event(format_args!(
            r#""ph":"X","cat":"{category}","name":{name},"pid":{pid},"tid":{tid},"ts":{ts},"dur":{dur},"args":{{{args}}}"#
));
    }

    pub fn counter(&mut self, pid: i64, name: &str, time_ns: i64, value: impl Display) {
        let (name, ts) = (Quoted(name), self.time(time_ns));
        self.event(format_args!(
            r#""ph":"C","name":{name},"pid":{pid},"ts":{ts},"args":{{"value":{value}}}"#
        ));
    }

    /// Names a process or a thread.
    pub fn label(&mut self, what: &str, pid: i64, tid: i64, name: &str) {
        let name = Quoted(name);
        self.event(format_args!(
            r#""ph":"M","name":"{what}_name","pid":{pid},"tid":{tid},"args":{{"name":{name}}}"#
        ));
    }

    pub fn status(&mut self) -> io::Result<()> {
        self.error.take().map_or(Ok(()), Err)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.status()?;
        self.out.write_all(b"\n]}\n")?;
        self.out.flush()
    }
}
