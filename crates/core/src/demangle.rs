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
    Some(without_inner_return_types(&with_literal_suffixes(out.0)))
}

// PyTorch's profiler and c++filt spell two things differently from the library. Following them
// gives a kernel one name, whichever tool recorded it.

/// `(unsigned long)3` becomes `3ul`.
fn with_literal_suffixes(mut name: String) -> String {
    for (cast, suffix) in [
        ("(unsigned int)", "u"),
        ("(long)", "l"),
        ("(unsigned long)", "ul"),
        ("(long long)", "ll"),
        ("(unsigned long long)", "ull"),
    ] {
        let mut pieces = name.split(cast);
        let first = pieces.next().unwrap_or_default().to_owned();
        name = pieces.fold(first, |name, piece| {
            let rest =
                piece.trim_start_matches('-').trim_start_matches(|c: char| c.is_ascii_digit());
            match &piece[..piece.len() - rest.len()] {
                "" | "-" => name + cast + piece,
                number => name + number + suffix + rest,
            }
        });
    }
    name
}

/// A lambda is named after the function around it, without that function's `void`.
fn without_inner_return_types(name: &str) -> String {
    let mut pieces = name.split("void ");
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |name, piece| {
        let inner = name.ends_with(['<', '(', ' ']) && !name.ends_with("&(");
        let is_type = ["const", "volatile"]
            .contains(&piece.split(['*', '&', ' ', ',', '>']).next().unwrap_or(""))
            || (piece.starts_with('(') && !piece.starts_with("(anonymous"));
        name + if inner && !is_type { "" } else { "void " } + piece
    })
}

struct Bounded(String);

impl fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > OUTPUT_BYTES { Err(fmt::Error) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::demangle;

    #[test]
    fn names_are_spelled_as_gnu_spells_them() {
        for (mangled, readable) in [
            ("_Z1fILm3ELj2ELln5EEvl", "void f<3ul, 2u, -5l>(long)"),
            ("_Z1fPKvPFviE", "f(void const*, void (*)(int))"),
            ("_Z1kIZ1gIiEvT_EUlvE_EvS1_", "void k<g<int>(int)::{lambda()#1}>"),
        ] {
            let found = demangle(mangled).unwrap();
            assert!(found.starts_with(readable), "{found}");
        }
    }
}
