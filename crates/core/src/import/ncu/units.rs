//! Nsight Compute's scaled units, and the base units that they stand for.

/// The base unit, and the power of ten that takes a value to it.
///
/// As in `ncu --print-units base`, a duration is in nanoseconds and a rate is per second.
pub fn base(unit: &str) -> (String, i32) {
    let Some((above, below)) = unit.split_once('/') else {
        return match term(unit) {
            ("s", exponent) => ("ns".to_owned(), exponent + 9),
            (name, exponent) => (name.to_owned(), exponent),
        };
    };
    match (term(above.trim()), term(below.trim())) {
        (("cycle", up), ("s", down)) => ("hz".to_owned(), up - down),
        ((above, up), (below, down)) => (format!("{above}/{below}"), up - down),
    }
}

fn term(term: &str) -> (&str, i32) {
    const SMALL: [(&str, i32); 7] =
        [("", 0), ("m", -3), ("u", -6), ("µ", -6), ("μ", -6), ("n", -9), ("p", -12)];
    const LARGE: [(&str, i32); 6] = [("", 0), ("k", 3), ("m", 6), ("g", 9), ("t", 12), ("p", 15)];
    let lower = term.trim_end_matches('.').to_lowercase();
    let stems = [
        ("second", "s", &SMALL[..]),
        ("s", "s", &SMALL),
        ("byte", "byte", &LARGE),
        ("hz", "hz", &LARGE),
        ("cycle", "cycle", &LARGE),
    ];
    let known = stems.into_iter().find_map(|(stem, name, prefixes)| {
        let prefix = lower.strip_suffix(stem)?;
        prefixes.iter().find(|(text, _)| *text == prefix).map(|&(_, exponent)| (name, exponent))
    });
    known.unwrap_or((term, 0))
}

#[cfg(test)]
mod tests {
    #[test]
    fn old_and_new_spellings_reach_the_same_base() {
        let cases = [
            ("us", "ns", 3),
            ("msecond", "ns", 6),
            ("second", "ns", 9),
            ("Ghz", "hz", 9),
            ("cycle/nsecond", "hz", 9),
            ("cycle/second", "hz", 0),
            ("Mbyte", "byte", 6),
            ("Gbyte/second", "byte/s", 9),
            ("Kbyte/block", "byte/block", 3),
            ("sector/us", "sector/s", 6),
            ("%/Kbyte", "%/byte", -3),
            ("pass", "pass", 0),
            ("SM", "SM", 0),
            ("", "", 0),
        ];
        for (unit, base, exponent) in cases {
            assert_eq!(super::base(unit), (base.to_owned(), exponent), "{unit}");
        }
    }
}
