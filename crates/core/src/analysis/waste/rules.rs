//! The rules that one object can break by itself. `docs/reference/waste.md` defines them.

use std::ops::Range;

use super::access_scan::AccessScan;
use super::byte_usage::ByteFindings;
use super::gaps::{Gap, Gaps};
use super::objects::Object;
use super::order::{OpId, Tick};
use super::peak::BytesSaved;
use super::reuse::ReuseCandidate;
use super::{Rule, Thresholds};

/// The figures that show how a rule was broken.
#[derive(Clone, Copy, Debug, Default)]
pub struct Evidence {
    pub affected_bytes: i64,
    pub distance: Option<i64>,
    pub fragmentation: Option<f64>,
    pub variation: Option<f64>,
    /// Their number and the largest.
    pub slices: Option<(i64, i64)>,
    pub sampled_share: Option<f64>,
}

#[derive(Clone, Debug)]
pub struct Finding {
    pub rule: Rule,
    pub evidence: Evidence,
    /// The dead write, or the kernel with uneven accesses.
    pub op: Option<OpId>,
    pub candidate: Option<ReuseCandidate>,
    /// What fixing it would change.
    pub savings: Vec<BytesSaved>,
}

impl Finding {
    pub fn new(rule: Rule, affected_bytes: i64, distance: Option<u64>) -> Finding {
        let distance = distance.map(|count| count as i64);
        let evidence = Evidence { affected_bytes, distance, ..Evidence::default() };
        Finding { rule, evidence, op: None, candidate: None, savings: Vec::new() }
    }

    /// The fix takes its affected bytes away during these ticks.
    fn saving_during(self, intervals: impl IntoIterator<Item = Range<Tick>>) -> Finding {
        let bytes = self.evidence.affected_bytes;
        let savings = intervals.into_iter().map(|ticks| BytesSaved { ticks, bytes }).collect();
        Finding { savings, ..self }
    }

    fn sampled(mut self, share: f64) -> Finding {
        self.evidence.sampled_share = (share < 1.0).then_some(share);
        self
    }
}

/// What is wrong with an object, and what it would take otherwise.
#[derive(Default)]
pub struct ObjectFindings {
    pub findings: Vec<Finding>,
    /// If it lived only from its first use to its last.
    pub trimmed: Vec<BytesSaved>,
    /// With all its findings fixed.
    pub fixed: Vec<BytesSaved>,
    /// Nothing is known to use it, but something may.
    pub unknown: bool,
    /// By how much it could be smaller.
    pub shrunk_bytes: i64,
}

/// For an object whose life is over, or that of which nothing more will be read.
pub fn judge(scan: &AccessScan, object: &Object, limits: &Thresholds) -> ObjectFindings {
    let (life, size) = (object.life.clone(), object.size);
    let saw_end = scan.saw_end(object);
    let leaked = saw_end && object.end_ns.is_none();
    if scan.never_used(object) {
        let ops = scan.order.issued(life.clone());
        let rules = [Rule::Unused].into_iter().chain(leaked.then_some(Rule::Leak));
        let finding = |rule| {
            Finding::new(rule, size, Some(ops.end - ops.start)).saving_during([life.clone()])
        };
        let findings = rules.map(finding).collect();
        let fixed = vec![BytesSaved { ticks: life, bytes: size }];
        return ObjectFindings { findings, trimmed: fixed.clone(), fixed, ..Default::default() };
    }
    let Some(gaps) = Gaps::of(&scan.order, object).filter(|_| object.named) else {
        return ObjectFindings { unknown: true, ..ObjectFindings::default() };
    };

    let inside = object.inside.as_deref().copied().unwrap_or_default();
    let saw_all = saw_end && !object.inherited;
    let smaller = if saw_all { shrink(object, &inside, limits) } else { Vec::new() };
    let shrunk_bytes = smaller.iter().map(|found| found.evidence.affected_bytes).max().unwrap_or(0);
    let mut result = gap_findings(object, &gaps, saw_end, shrunk_bytes, limits);
    result.findings.extend(traffic(scan, &inside, limits).chain(smaller));
    result
        .fixed
        .extend((shrunk_bytes > 0).then_some(BytesSaved { ticks: life, bytes: shrunk_bytes }));
    result
}

/// The rules on the gaps of an object. Its last gap counts only with `saw_end`.
pub fn gap_findings(
    object: &Object,
    gaps: &Gaps,
    saw_end: bool,
    shrunk_bytes: i64,
    limits: &Thresholds,
) -> ObjectFindings {
    let (life, size, saw_start) = (object.life.clone(), object.size, !object.inherited);
    let mut findings = Vec::new();
    let mut report_gaps = |rule, gaps: &[Gap]| {
        let long = || gaps.iter().filter(|gap| gap.count as f64 >= limits.of(rule));
        if let longest @ Some(_) = long().map(|gap| gap.count).max() {
            let intervals = long().map(|gap| gap.ticks.clone());
            findings.push(Finding::new(rule, size, longest).saving_during(intervals));
        }
    };
    if saw_start {
        report_gaps(Rule::Early, gaps.before.as_slice());
    }
    report_gaps(Rule::Idle, &gaps.within);
    if object.end_ns.is_some() {
        report_gaps(Rule::Late, gaps.after.as_slice());
    } else if saw_end {
        let distance = gaps.after.as_ref().map_or(0, |gap| gap.count);
        let finding = Finding::new(Rule::Leak, size, Some(distance));
        findings.push(finding.saving_during(std::iter::once(gaps.needed.end..life.end)));
    }
    let rest = |gap: &BytesSaved| BytesSaved { bytes: size - shrunk_bytes, ..gap.clone() };
    let fixed = findings.iter().flat_map(|found| &found.savings).map(rest).collect();
    let ends = [(saw_start, life.start..gaps.needed.start), (saw_end, gaps.needed.end..life.end)];
    let whole = |(seen, ticks): (bool, _)| seen.then_some(BytesSaved { ticks, bytes: size });
    let trimmed = ends.into_iter().filter_map(whole).collect();
    ObjectFindings { findings, trimmed, fixed, unknown: false, shrunk_bytes }
}

/// These cost time, and leave the peak as it is.
fn traffic(
    scan: &AccessScan,
    inside: &ByteFindings,
    limits: &Thresholds,
) -> impl Iterator<Item = Finding> {
    let dead = inside.dead_write.map(|dead| {
        let (first, second) = (dead.write, dead.overwrite);
        let between = scan.order.between(first + 1..second, &[first], &[second]);
        let distance = Some(between.map_or(0, |found| found.count));
        Finding { op: Some(first), ..Finding::new(Rule::DeadWrite, dead.bytes, distance) }
    });
    let uneven = inside.unevenness.filter(|found| found.variation > limits.of(Rule::Uneven));
    let uneven = uneven.map(|found| {
        let mut finding = Finding::new(Rule::Uneven, found.hot_bytes, None).sampled(found.share);
        (finding.op, finding.evidence.variation) = (Some(found.kernel), Some(found.variation));
        finding
    });
    dead.into_iter().chain(uneven)
}

/// The ways in which it could be smaller.
fn shrink(object: &Object, inside: &ByteFindings, limits: &Thresholds) -> Vec<Finding> {
    let Some(coverage) = inside.coverage else { return Vec::new() };
    let (size, mut findings) = (object.requested, Vec::new());
    let down_to = |rule, bytes: i64| {
        let finding = Finding::new(rule, size - bytes, None).sampled(coverage.share);
        finding.saving_during([object.life.clone()])
    };
    if (coverage.touched_bytes as f64) < limits.of(Rule::Overallocation) * size as f64 {
        let mut finding = down_to(Rule::Overallocation, coverage.touched_bytes);
        let in_one = coverage.longest_gap_bytes as f64 / finding.evidence.affected_bytes as f64;
        finding.evidence.fragmentation = Some(1.0 - in_one.min(1.0));
        findings.push(finding);
    }
    if let Some((count, largest)) = coverage.slices
        && count as f64 >= limits.of(Rule::Sliced)
        && largest < size
        && !object.concurrent
    {
        let mut finding = down_to(Rule::Sliced, largest);
        finding.evidence.slices = Some((count, largest));
        findings.push(finding);
    }
    findings
}
