//! The allocator settings that a snapshot records.

use gpuscope_allocator::Settings;
use gpuscope_format::word;

use super::Problem;
use super::value::{Document, Value};
use crate::Sink;

/// The string holds only what was set last, so the separate fields overrule it.
/// Where there are neither, `expands` is all that the segments themselves show.
pub fn read(
    document: &Document,
    value: Value,
    expands: bool,
    sink: &mut Sink,
) -> Result<Settings, Problem> {
    if !matches!(value, Value::Dict(_)) {
        let message = "the snapshot does not hold the allocator's settings: defaults are assumed";
        sink.note(word::INFO, "snapshot-no-settings", 1, message);
    }
    let record = document.record(value)?;
    let text = Settings::VARIABLES.iter().find_map(|name| record.text(name));
    let (mut settings, unknown) = Settings::parse_lenient(text.unwrap_or_default());
    if let Some(first) = unknown.first() {
        let message = format!("replays ignore some of the job's settings: {first}");
        sink.note(word::WARNING, "replay-unknown-setting", unknown.len() as i64, message);
    }
    settings.expandable_segments = match record.int("expandable_segments") {
        Some(flag) => flag != 0,
        None => settings.expandable_segments || expands,
    };
    if let Some(size) = record.bytes("max_split_size") {
        settings.max_split_size = size as u64;
    }
    let threshold = record.get("garbage_collection_threshold").float();
    if let Some(share) = threshold.filter(|&share| share > 0.0 && share < 1.0) {
        settings.garbage_collection_threshold = Some(share);
    }
    let divisions = document.record(record.get("roundup_power2_divisions"))?;
    for (power, count) in settings.roundup_divisions.iter_mut().enumerate() {
        let found = divisions.bytes(&(1u64 << power).to_string());
        *count = found.filter(|count| count.count_ones() <= 1).map_or(*count, |count| count as u64);
    }
    Ok(settings)
}
