//! The timestamps of a log, as nvidia-smi prints them and as spreadsheets and scripts rewrite them.

use jiff::civil::{Date, DateTime, Time};
use jiff::tz::{Offset, TimeZone};

use crate::import::decimal::scaled;
use crate::trace::UNIX_TIMES_NS;

pub const SECOND: i64 = 1_000_000_000;
pub const DAY: i64 = 86_400 * SECOND;
/// What can be a Unix time: from 2001 to 2096.
pub const PLAUSIBLE_NS: std::ops::Range<i64> = UNIX_TIMES_NS..4 * UNIX_TIMES_NS;

/// How to read a date such as `01/02/2024`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stamp {
    Unix(i64),
    /// What a wall clock showed, in an unknown zone, counted as if that zone were UTC.
    Local(i64),
    /// The same, with no date.
    TimeOfDay(i64),
}

pub fn parse(text: &str, order: DateOrder) -> Option<Stamp> {
    let Some(colon) = text.find(':') else { return number(&text.replace(',', ".")) };
    let date_end = text[..colon].trim_end_matches(|c: char| c.is_ascii_digit()).len();
    let (date, time) = text.split_at(date_end);
    let time_end =
        time.find(|c: char| !matches!(c, '0'..='9' | ':' | '.' | ',')).unwrap_or(time.len());
    let (time, suffix) = time.split_at(time_end);
    let mut parts = time.split(':');
    let (mut hour, minute) = (parts.next()?.parse::<i8>().ok()?, parts.next()?.parse::<i8>().ok()?);
    let seconds = match parts.next() {
        Some(seconds) => {
            scaled(seconds.replace(',', ".").as_bytes(), 9).filter(|&ns| ns <= 61 * SECOND)?
        }
        None => 0,
    };
    let mut offset = None;
    match suffix.trim().to_ascii_uppercase().as_str() {
        "" => {}
        "AM" => hour %= 12,
        "PM" => hour = hour % 12 + 12,
        "Z" | "UTC" | "GMT" => offset = Some(Offset::UTC),
        other => offset = Some(parse_offset(other)?),
    }
    Time::new(hour, minute, 0, 0).ok()?;
    let time = (i64::from(hour) * 60 + i64::from(minute)) * 60 * SECOND + seconds;
    let date = date.trim_end_matches(['T', ' ', ',', '_', '-']);
    if date.is_empty() {
        return Some(Stamp::TimeOfDay(time));
    }
    let local = nanoseconds(parse_date(date, order)?.into())? + time;
    Some(match offset {
        Some(offset) => Stamp::Unix(local - i64::from(offset.seconds()) * SECOND),
        None => Stamp::Local(local),
    })
}

/// The years that a log can be from. They keep all arithmetic on times far from overflow.
const YEARS: std::ops::Range<i16> = 1970..2100;

fn parse_date(text: &str, order: DateOrder) -> Option<Date> {
    let parts: Vec<&str> = match text.len() {
        8 if text.bytes().all(|byte| byte.is_ascii_digit()) => {
            vec![&text[..4], &text[4..6], &text[6..]]
        }
        _ => text.split(['/', '-', '.', ' ']).filter(|part| !part.is_empty()).collect(),
    };
    let (year, month, day) = match parts[..] {
        [year, month, day] if year.len() == 4 => (year, month, day),
        [day, month, year] if order == DateOrder::DayFirst || text.contains('.') => {
            (year, month, day)
        }
        [month, day, year] => (year, month, day),
        _ => return None,
    };
    let year = year.parse::<i16>().ok()?.checked_add(if year.len() == 2 { 2000 } else { 0 })?;
    Date::new(year, month.parse().ok()?, day.parse().ok()?).ok().filter(|_| YEARS.contains(&year))
}

/// A spreadsheet's serial day, or a Unix time in any of the usual units.
fn number(text: &str) -> Option<Stamp> {
    const SERIAL_OF_1970: i64 = 25_569;

    if (36_526..73_050).contains(&scaled(text.as_bytes(), 0)?) {
        let days = scaled(text.as_bytes(), 12)? - SERIAL_OF_1970 * 1_000_000_000_000;
        // A serial day is a float, which holds a time of day to about a microsecond.
        let milliseconds = (i128::from(days) * 864 + 5_000_000) / 10_000_000;
        return Some(Stamp::Local(milliseconds as i64 * 1_000_000));
    }
    [9, 6, 3, 0]
        .into_iter()
        .filter_map(|scale| scaled(text.as_bytes(), scale))
        .find(|ns| PLAUSIBLE_NS.contains(ns))
        .map(Stamp::Unix)
}

/// `+02:00`, `-0700` or `+9`, with or without `UTC` before it.
fn parse_offset(text: &str) -> Option<Offset> {
    let text = text.trim_start_matches("UTC").trim_start_matches("GMT");
    let (sign, digits) = match text.strip_prefix('-') {
        Some(digits) => (-1, digits),
        None => (1, text.strip_prefix('+')?),
    };
    let (hours, minutes) = match digits.split_once(':') {
        Some(parts) => parts,
        None if digits.len() == 4 => digits.split_at_checked(2)?,
        None => (digits, "0"),
    };
    let (hours, minutes) =
        (hours.parse::<u8>().ok()?, minutes.parse::<u8>().ok().filter(|&minutes| minutes < 60)?);
    Offset::from_seconds(sign * (i32::from(hours) * 3600 + i32::from(minutes) * 60)).ok()
}

/// The zone that a user named: `UTC`, an offset, an IANA name, or `local`.
pub fn parse_zone(text: &str) -> Option<TimeZone> {
    match text.trim().to_ascii_uppercase().as_str() {
        "UTC" | "Z" => Some(TimeZone::UTC),
        "LOCAL" => TimeZone::try_system().ok(),
        upper => {
            parse_offset(upper).map(TimeZone::fixed).or_else(|| TimeZone::get(text.trim()).ok())
        }
    }
}

fn nanoseconds(time: DateTime) -> Option<i64> {
    Offset::UTC.to_timestamp(time).ok()?.as_nanosecond().try_into().ok()
}

/// The Unix time of a wall clock's reading. In the hour that an autumn night has twice, it is the
/// one nearer to `previous`.
pub fn to_unix(local: i64, zone: &TimeZone, previous: Option<i64>) -> Option<i64> {
    let civil = Offset::UTC.to_datetime(jiff::Timestamp::from_nanosecond(local.into()).ok()?);
    let choices = zone.to_ambiguous_timestamp(civil);
    let both = [choices.earlier(), choices.later()]
        .map(|time| i64::try_from(time.ok()?.as_nanosecond()).ok());
    both.into_iter().flatten().min_by_key(|time| previous.map(|previous| time.abs_diff(previous)))
}

/// `2026-12-25 04:21:13`, for messages.
pub fn display(ns: i64) -> String {
    jiff::Timestamp::from_nanosecond(ns.into())
        .map_or_else(|_| ns.to_string(), |time| time.strftime("%F %T").to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOON: i64 = 1_689_336_766_483_000_000;

    #[test]
    fn every_spelling_gives_the_same_time() {
        let local = [
            "2023/07/14 12:12:46.483",
            "2023-07-14T12:12:46,483",
            "20230714 12:12:46.483",
            "14.07.2023 12:12:46.483",
            "7/14/23 12:12:46.483 PM",
            "45121.50887133102",
        ];
        for text in local {
            assert_eq!(parse(text, DateOrder::MonthFirst), Some(Stamp::Local(NOON)), "{text}");
        }
        for text in [
            "2023-07-14T12:12:46.483Z",
            "2023-07-14 17:42:46.483+05:30",
            "1689336766.483",
            "1689336766483",
        ] {
            assert_eq!(parse(text, DateOrder::MonthFirst), Some(Stamp::Unix(NOON)), "{text}");
        }
    }

    #[test]
    fn what_is_left_of_a_time_after_a_spreadsheet_cut_it_is_refused() {
        for text in ["12:46.5", "2023/07/14", "14/07/2023 12:12", "2023/13/01 10:00:00", "12", ""] {
            assert_eq!(parse(text, DateOrder::MonthFirst), None, "{text}");
        }
    }

    #[test]
    fn the_repeated_hour_of_autumn_follows_the_log() {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let local = |text| match parse(text, DateOrder::DayFirst) {
            Some(Stamp::Local(local)) => local,
            other => panic!("{other:?}"),
        };
        let before = to_unix(local("2023/10/29 02:59:59"), &zone, None).unwrap();
        assert_eq!(
            to_unix(local("2023/10/29 02:00:00"), &zone, Some(before)),
            Some(before + SECOND)
        );
    }
}
