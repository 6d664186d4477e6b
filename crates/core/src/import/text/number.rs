//! Numbers as any locale prints them: `8,799,220.5`, `8.799.220,5`, `8 799 220,5`, `87,99,220.5`.

/// What a file's numbers have shown of its decimal mark.
///
/// `680.192` means two things, so every number is shown to [`Locale::observe`] before any is read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Locale {
    decimal_point: bool,
    decimal_comma: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Number {
    pub value: f64,
    /// Nothing in the file tells a decimal mark from a thousands separator here.
    pub guessed: bool,
}

impl Locale {
    pub fn observe(&mut self, text: &str) {
        if text.contains(['.', ',']) {
            match (normalize(text, '.'), normalize(text, ',')) {
                (Some(_), None) => self.decimal_point = true,
                (None, Some(_)) => self.decimal_comma = true,
                _ => {}
            }
        }
    }

    /// The number in `text` times 10 to the power `exponent`, rounded once.
    ///
    /// `whole` says that the quantity is normally an integer, which decides if the file does not.
    pub fn read(&self, text: &str, exponent: i32, whole: bool) -> Option<Number> {
        let with_comma = text.contains(['.', ',']).then(|| normalize(text, ',')).flatten();
        let (digits, guessed) = match (normalize(text, '.'), with_comma) {
            (Some(point), Some(comma)) => {
                // A file that shows both marks settles as little as one that shows neither.
                let tied = self.decimal_point == self.decimal_comma;
                let is_point = if tied { text.contains('.') != whole } else { self.decimal_point };
                // Reading `62.495` as it stands is no guess.
                (if is_point { point } else { comma }, tied && (whole || !is_point))
            }
            (point, comma) => (point.or(comma)?, false),
        };
        let value = match exponent {
            0 => digits.parse(),
            _ => {
                let (mantissa, own) = digits.split_once('e').unwrap_or((&digits, "0"));
                format!("{mantissa}e{}", own.parse::<i32>().ok()?.checked_add(exponent)?).parse()
            }
        };
        value.ok().filter(|value: &f64| value.is_finite()).map(|value| Number { value, guessed })
    }
}

/// An index or an id, which a spreadsheet may have printed as `12.0` or `1,200`.
pub fn integer(text: &str) -> Option<i64> {
    let value = Locale::default().read(text, 0, true)?.value;
    (value.fract() == 0.0 && value.abs() < 2f64.powi(53)).then_some(value as i64)
}

/// `text` in the form that `str::parse` takes, if it is a number whose decimal mark is `mark`.
fn normalize(text: &str, mark: char) -> Option<String> {
    let (sign, text) = match text.strip_prefix(['-', '\u{2212}']) {
        Some(rest) => ("-", rest),
        None => ("", text.strip_prefix('+').unwrap_or(text)),
    };
    let (mantissa, exponent) =
        text.split_once(['e', 'E']).map_or((text, None), |(m, e)| (m, Some(e)));
    let (whole, fraction) = mantissa.split_once(mark).unwrap_or((mantissa, ""));
    let is_digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    if !is_digits(fraction) || whole.len() + fraction.len() == 0 {
        return None;
    }
    if !is_digits(whole) && (exponent.is_some() || !is_grouped(whole)) {
        return None;
    }
    let mut out = String::with_capacity(text.len() + 3);
    out.extend(sign.chars().chain(['0']).chain(whole.chars().filter(char::is_ascii_digit)));
    out.extend([".", fraction]);
    if let Some(exponent) = exponent {
        exponent.parse::<i16>().ok()?;
        out.extend(["e", exponent]);
    }
    Some(out)
}

/// Whether these are digits in groups of three or, as in India, of two before a last of three.
fn is_grouped(whole: &str) -> bool {
    // The replacement character is a no-break space in an encoding that is not UTF-8.
    const SEPARATORS: [char; 9] =
        [',', '.', ' ', '\'', '\u{2019}', '\u{a0}', '\u{202f}', '\u{2009}', '\u{fffd}'];
    let Some(separator) = whole.chars().find(|c| SEPARATORS.contains(c)) else { return false };
    let last = whole.matches(separator).count();
    let sizes_fit = whole.split(separator).enumerate().all(|(index, group)| {
        let shortest = match index {
            0 => 1,
            _ if index == last => 3,
            _ => 2,
        };
        (shortest..=3).contains(&group.len()) && group.bytes().all(|byte| byte.is_ascii_digit())
    });
    sizes_fit && !whole.starts_with('0')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(seen: &[&str], text: &str, whole: bool) -> Option<(f64, bool)> {
        let mut locale = Locale::default();
        seen.iter().for_each(|text| locale.observe(text));
        locale.read(text, 0, whole).map(|number| (number.value, number.guessed))
    }

    #[test]
    fn every_locale_gives_the_same_number() {
        for text in [
            "8799220.5",
            "8,799,220.5",
            "8.799.220,5",
            "8\u{202f}799\u{202f}220,5",
            "87,99,220.5",
            "8'799'220.5",
            "8,7992205E+06",
        ] {
            assert_eq!(read(&[], text, false), Some((8_799_220.5, false)), "{text}");
        }
    }

    #[test]
    fn the_rest_of_the_file_settles_an_ambiguous_number() {
        assert_eq!(read(&["1.59"], "680.192", true), Some((680.192, false)));
        assert_eq!(read(&["1,59"], "680.192", false), Some((680_192.0, false)));
        assert_eq!(read(&["0.000"], "1,024", false), Some((1024.0, false)));
        assert_eq!(read(&["12"], "680.192", true), Some((680_192.0, true)));
        assert_eq!(read(&["1.5", "2.5", "1.410.000"], "5.120", true), Some((5120.0, true)));
        assert_eq!(read(&["12"], "62,495", false), Some((62.495, true)));
    }

    #[test]
    fn text_is_not_a_number() {
        for text in ["", "n/a", "nan", "inf", "1e999", "1,2,3", "127.0.0.1", "-", "e5", "1 2"] {
            assert_eq!(read(&[], text, false), None, "{text}");
        }
    }

    #[test]
    fn scaling_is_exact() {
        assert_eq!(
            Locale::default().read("537.407488", 6, false).map(|number| number.value),
            Some(537_407_488.0)
        );
    }
}
