//! Decimal text to scaled integers, with no detour through floating point.
//!
//! An `f64` resolves only 0.25 µs of a Unix time.

/// The value of `text` times 10 to the power `scale`, rounded to the nearest integer.
#[inline]
pub fn scaled(text: &[u8], scale: u32) -> Option<i64> {
    plain(text, scale).or_else(|| general(text.trim_ascii(), scale))
}

/// Digits and at most `scale` decimals: nearly every number in a trace.
#[inline(always)]
fn plain(text: &[u8], scale: u32) -> Option<i64> {
    if text.is_empty() || text.len() > 19 {
        return None;
    }
    let mut value = 0u64;
    let mut point = None;
    for (index, &byte) in text.iter().enumerate() {
        match byte {
            b'0'..=b'9' => value = value * 10 + u64::from(byte - b'0'),
            b'.' if point.is_none() && index > 0 => point = Some(index),
            _ => return None,
        }
    }
    let decimals = point.map_or(0, |index| text.len() - index - 1) as u32;
    i64::try_from(value.checked_mul(10u64.checked_pow(scale.checked_sub(decimals)?)?)?).ok()
}

#[cold]
fn general(text: &[u8], scale: u32) -> Option<i64> {
    let (negative, text) = match text.split_first()? {
        (b'-', rest) => (true, rest),
        (b'+', rest) => (false, rest),
        _ => (false, text),
    };
    let mut parts = text.splitn(2, |byte| byte.eq_ignore_ascii_case(&b'e'));
    let mut mantissa = parts.next()?.splitn(2, |&byte| byte == b'.');
    let (whole, fraction) = (mantissa.next()?, mantissa.next().unwrap_or_default());
    let exponent = match parts.next() {
        Some(digits) => str::from_utf8(digits).ok()?.parse::<i8>().ok()?,
        None => 0,
    };
    let digits = || whole.iter().chain(fraction);
    if digits().next().is_none() || !digits().all(u8::is_ascii_digit) {
        return None;
    }
    let Ok(kept) = usize::try_from(whole.len() as i64 + i64::from(scale) + i64::from(exponent))
    else {
        return Some(0);
    };
    let mut padded = digits().map(|digit| i64::from(digit - b'0')).chain(std::iter::repeat(0));
    let value = padded
        .by_ref()
        .take(kept)
        .try_fold(0i64, |sum, digit| sum.checked_mul(10)?.checked_add(digit))?;
    let value = value.checked_add(i64::from(padded.next() >= Some(5)))?;
    Some(if negative { -value } else { value })
}

#[cfg(test)]
mod tests {
    use super::scaled;

    #[test]
    fn microseconds_become_exact_nanoseconds() {
        let cases = [
            ("1712195495505582.988", Some(1_712_195_495_505_582_988)),
            ("1606911006433250", Some(1_606_911_006_433_250_000)),
            ("1.5", Some(1500)),
            ("0.30000000000000004", Some(300)),
            ("2.9999999", Some(3000)),
            ("-1", Some(-1000)),
            ("1.712195495505582988E15", Some(1_712_195_495_505_582_988)),
            ("1e-9", Some(0)),
            ("18446744073709551615", None),
            ("1e100", None),
            ("nan", None),
            ("1.2.3", None),
            (".", None),
            ("", None),
        ];
        for (text, expected) in cases {
            assert_eq!(scaled(text.as_bytes(), 3), expected, "{text}");
        }
    }

    #[test]
    fn any_printed_time_reads_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let ns = random.i64(0..i64::MAX) >> random.u32(0..63);
            assert_eq!(scaled(format!("{}.{:03}", ns / 1000, ns % 1000).as_bytes(), 3), Some(ns));
        }
    }
}
