//! GPU time by the ranges that launched it, for flame graphs.

use foldhash::HashMap;
use gpuscope_format::schema::{copies, kernels};
use gpuscope_format::{StrId, word};

use crate::model::{self, Launch};
use crate::threads::par_concat;
use crate::{Frame, Result, Trace};

/// A row for each rank and distinct `stack` of ranges over a kernel or a copy, with its `weight`
/// in nanoseconds. Frames are joined by semicolons, outermost first, and hold none themselves.
pub fn time_stacks(trace: &Trace) -> Result<Frame> {
    if [kernels::TABLE, copies::TABLE].iter().all(|table| trace.scan(table, &[]).most_rows() == 0) {
        return Err(trace.missing("kernels or copies", "Record them with `gpuscope record`."));
    }
    let of_rank = |rank| {
        let mut totals: HashMap<(bool, Vec<StrId>), i64> = HashMap::default();
        let mut key = (false, Vec::new());
        model::for_each(trace, rank, |&Launch { work, ref ranges, .. }| {
            key.0 = work.is_kernel;
            key.1.clear();
            key.1.extend(ranges.iter().chain([&work.name]));
            let duration = work.end_ns - work.start_ns;
            match totals.get_mut(&key) {
                Some(total) => *total = total.saturating_add(duration),
                None => drop(totals.insert(key.clone(), duration)),
            }
        })?;
        let rows = totals
            .into_iter()
            .map(|((is_kernel, names), ns)| (rank, join(trace, is_kernel, &names), ns));
        Ok(rows.collect::<Vec<_>>())
    };
    let rows = par_concat(trace.ranks(), of_rank)?;
    Ok(Frame::of(&rows)
        .cells("rank", |row| row.0)
        .text("stack", |row| row.1.clone())
        .cells("weight", |row| row.2)
        .done())
}

fn join(trace: &Trace, is_kernel: bool, names: &[StrId]) -> String {
    let mut frames: Vec<String> =
        names.iter().map(|&name| trace.strings().get(name).replace(';', ",")).collect();
    if let Some((last, &kind)) = frames.last_mut().zip(names.last()).filter(|_| !is_kernel) {
        *last = if kind == word::SET { "[memset]".into() } else { format!("[memcpy {last}]") };
    }
    frames.join(";")
}
