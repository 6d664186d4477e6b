//! The rules that one object can break by itself. `docs/waste.md` defines them.

use std::ops::Range;

use super::gaps::{Gap, Gaps};
use super::objects::Object;
use super::order::{OpId, Tick};
use super::parts::Inside;
use super::peak::Relief;
use super::reuse::Donor;
use super::study::Study;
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
    pub donor: Option<Donor>,
    /// What fixing it would change.
    pub reliefs: Vec<Relief>,
}

impl Finding {
    pub fn new(rule: Rule, affected_bytes: i64, distance: Option<u64>) -> Finding {
        let distance = distance.map(|count| count as i64);
        let evidence = Evidence { affected_bytes, distance, ..Evidence::default() };
        Finding { rule, evidence, op: None, donor: None, reliefs: Vec::new() }
    }

    /// The fix takes its affected bytes away during these ticks.
    fn relieving(self, stretches: impl IntoIterator<Item = Range<Tick>>) -> Finding {
        let bytes = self.evidence.affected_bytes;
        let reliefs = stretches.into_iter().map(|ticks| Relief { ticks, bytes }).collect();
        Finding { reliefs, ..self }
    }

    fn sampled(mut self, share: f64) -> Finding {
        self.evidence.sampled_share = (share < 1.0).then_some(share);
        self
    }
}

/// What is wrong with an object, and what it would take otherwise.
#[derive(Default)]
pub struct Verdict {
    pub findings: Vec<Finding>,
    /// If it lived only from its first use to its last.
    pub trimmed: Vec<Relief>,
    /// With all its findings fixed.
    pub mended: Vec<Relief>,
    /// Nothing is known to use it, but something may.
    pub unknown: bool,
    /// By how much it could be smaller.
    pub shrunk_bytes: i64,
}

/// For an object whose life is over, or that of which nothing more will be read.
pub fn judge(study: &Study, object: &Object, limits: &Thresholds) -> Verdict {
    let (life, size) = (object.life.clone(), object.size);
    let saw_end = study.saw_end(object);
    let leaked = saw_end && object.end_ns.is_none();
    if study.never_used(object) {
        let ops = study.order.issued(life.clone());
        let rules = [Rule::Unused].into_iter().chain(leaked.then_some(Rule::Leak));
        let finding =
            |rule| Finding::new(rule, size, Some(ops.end - ops.start)).relieving([life.clone()]);
        let findings = rules.map(finding).collect();
        let all = vec![Relief { ticks: life, bytes: size }];
        return Verdict { findings, trimmed: all.clone(), mended: all, ..Verdict::default() };
    }
    let Some(gaps) = Gaps::of(&study.order, object).filter(|_| object.named) else {
        return Verdict { unknown: true, ..Verdict::default() };
    };

    let inside = object.inside.as_deref().copied().unwrap_or_default();
    let saw_all = saw_end && !object.inherited;
    let smaller = if saw_all { shrink(object, &inside, limits) } else { Vec::new() };
    let shrunk_bytes = smaller.iter().map(|found| found.evidence.affected_bytes).max().unwrap_or(0);
    let mut verdict = absences(object, &gaps, saw_end, shrunk_bytes, limits);
    verdict.findings.extend(traffic(study, &inside, limits).chain(smaller));
    verdict
        .mended
        .extend((shrunk_bytes > 0).then_some(Relief { ticks: life, bytes: shrunk_bytes }));
    verdict
}

/// The rules on the gaps of an object. Its last gap counts only with `saw_end`.
pub fn absences(
    object: &Object,
    gaps: &Gaps,
    saw_end: bool,
    shrunk_bytes: i64,
    limits: &Thresholds,
) -> Verdict {
    let (life, size, saw_start) = (object.life.clone(), object.size, !object.inherited);
    let mut findings = Vec::new();
    let mut absent = |rule, gaps: &[Gap]| {
        let long = || gaps.iter().filter(|gap| gap.count as f64 >= limits.of(rule));
        if let longest @ Some(_) = long().map(|gap| gap.count).max() {
            let stretches = long().map(|gap| gap.ticks.clone());
            findings.push(Finding::new(rule, size, longest).relieving(stretches));
        }
    };
    if saw_start {
        absent(Rule::Early, gaps.before.as_slice());
    }
    absent(Rule::Idle, &gaps.within);
    if object.end_ns.is_some() {
        absent(Rule::Late, gaps.after.as_slice());
    } else if saw_end {
        let distance = gaps.after.as_ref().map_or(0, |gap| gap.count);
        let finding = Finding::new(Rule::Leak, size, Some(distance));
        findings.push(finding.relieving(std::iter::once(gaps.needed.end..life.end)));
    }
    let rest = |absence: &Relief| Relief { bytes: size - shrunk_bytes, ..absence.clone() };
    let mended = findings.iter().flat_map(|found| &found.reliefs).map(rest).collect();
    let ends = [(saw_start, life.start..gaps.needed.start), (saw_end, gaps.needed.end..life.end)];
    let whole = |(seen, ticks): (bool, _)| seen.then_some(Relief { ticks, bytes: size });
    let trimmed = ends.into_iter().filter_map(whole).collect();
    Verdict { findings, trimmed, mended, unknown: false, shrunk_bytes }
}

/// These cost time, and leave the peak as it is.
fn traffic(study: &Study, inside: &Inside, limits: &Thresholds) -> impl Iterator<Item = Finding> {
    let dead = inside.dead_write.map(|dead| {
        let (first, second) = (dead.write, dead.overwrite);
        let between = study.order.between(first + 1..second, &[first], &[second]);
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
fn shrink(object: &Object, inside: &Inside, limits: &Thresholds) -> Vec<Finding> {
    let Some(coverage) = inside.coverage else { return Vec::new() };
    let (size, mut findings) = (object.requested, Vec::new());
    let down_to = |rule, bytes: i64| {
        let finding = Finding::new(rule, size - bytes, None).sampled(coverage.share);
        finding.relieving([object.life.clone()])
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
