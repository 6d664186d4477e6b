//! Each object's life, uses and gaps, for a timeline to draw.

use std::ops::Range;

use gpuscope_format::StrId;

use super::access_scan::{AccessScan, Compactor};
use super::operations::Operations;
use super::order::Tick;
use super::rules::judge;
use super::{Rule, Thresholds};
use crate::analysis::memory::sites::Sites;
use crate::{Result, Trace};

/// Times are the host's.
pub struct Track {
    pub device: Option<i64>,
    pub layer: StrId,
    pub address: i64,
    pub size_bytes: i64,
    pub call_site: Option<String>,
    pub start_ns: i64,
    pub end_ns: i64,
    /// The time and the name of each operation that used it, or may have.
    pub uses: Vec<(i64, StrId)>,
    /// The start and the end of each interval in which it was not needed, and the rule it breaks.
    pub gaps: Vec<(i64, i64, &'static str)>,
}

/// Visits the objects of a rank in the order of their allocation.
pub fn for_each_track(trace: &Trace, rank: i64, mut visit: impl FnMut(Track)) -> Result<()> {
    let Some((first_ns, last_ns)) = trace.span() else { return Ok(()) };
    // A track shows every use, so none can be compacted.
    let scan = AccessScan::of(trace, rank, Compactor::new(usize::MAX, &mut |_, _| Vec::new()))?;
    let sites = Sites::of(trace)?;
    let (order, recorded) = (&scan.order, Operations::is_recorded(trace, rank));
    for object in scan.objects.all.iter().filter(|object| !object.segment) {
        trace.control().check()?;
        let key = scan.objects.live_by_pool[&object.pool].key;
        if !trace.selection().has_device(key.device) {
            continue;
        }
        let start_ns = object.start_ns.max(first_ns);
        let end_ns = object.end_ns.or(scan.stopped_ns).unwrap_or(last_ns).max(start_ns);
        // A gap starts with its object or just after an operation, and ends at one or with it.
        let times = |ticks: &Range<Tick>| {
            let ops = order.issued(ticks.clone());
            let (first, last) = (ticks.start == object.life.start, ticks.end == object.life.end);
            let from_ns = if first { start_ns } else { order.op(ops.start - 1).time_ns };
            (from_ns, if last { end_ns } else { order.op(ops.end).time_ns })
        };
        let findings = recorded.then(|| judge(&scan, object, &Thresholds::default()).findings);
        let (mut gaps, findings) = (Vec::new(), findings.unwrap_or_default());
        let shown: &[_] = match object.uses.is_empty() {
            true => &[Rule::Unused],
            false => &[Rule::Early, Rule::Idle, Rule::Late, Rule::Leak],
        };
        for finding in findings.iter().filter(|finding| shown.contains(&finding.rule)) {
            let intervals = finding.savings.iter().map(|saving| times(&saving.ticks));
            let intervals = intervals.filter(|(from_ns, to_ns)| from_ns < to_ns);
            gaps.extend(intervals.map(|(from_ns, to_ns)| (from_ns, to_ns, finding.rule.name())));
        }
        visit(Track {
            device: key.device,
            layer: key.layer,
            address: object.address,
            size_bytes: object.size,
            call_site: sites.call_site(rank, object.stack),
            start_ns,
            end_ns,
            uses: object.uses.iter().map(|&op| (order.op(op).time_ns, order.op(op).name)).collect(),
            gaps,
        });
    }
    Ok(())
}
