//! C++ symbols, as people write them.

use std::fmt;

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};

/// CUTLASS nests its templates deeper than the library allows by default.
const DEPTH: u32 = 1024;
/// Back-references let a short symbol expand without bound.
const OUTPUT_BYTES: usize = 256 << 10;

/// The readable form of a mangled name, or `None` if `name` is not one.
pub fn demangle(name: &str) -> Option<String> {
    if !name.starts_with("_Z") {
        return None;
    }
    let parsing = ParseOptions::default().recursion_limit(DEPTH);
    let symbol = Symbol::new_with_options(name, &parsing).ok()?;
    let mut out = Bounded(String::new());
    symbol.structured_demangle(&mut out, &DemangleOptions::new().recursion_limit(DEPTH)).ok()?;
    Some(out.0)
}

struct Bounded(String);

impl fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > OUTPUT_BYTES { Err(fmt::Error) } else { Ok(()) }
    }
}
