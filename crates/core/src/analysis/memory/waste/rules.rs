//! The rules that one object can break by itself. `docs/waste.md` defines them.

use std::ops::Range;

use super::gaps::{Gap, Gaps};
use super::objects::{Object, ObjectId};
use super::order::{OpId, Tick};
use super::parts::Inside;
use super::peak::Relief;
use super::study::Study;
use super::{Rule, Thresholds};

/// The figures that show how a rule was broken.
#[derive(Clone, Copy, Debug, Default)]
pub struct Evidence {
    pub affected_bytes: i64,
    pub distance: Option<i64>,
    pub fragmentation: Option<f64>,
    pub variation: Option<f64>,
    pub slices: Option<i64>,
    pub sampled_share: Option<f64>,
}

#[derive(Clone, Debug)]
pub struct Finding {
    pub rule: Rule,
    pub evidence: Evidence,
    /// The dead write, or the kernel with uneven accesses.
    pub op: Option<OpId>,
    pub donor: Option<ObjectId>,
    /// What fixing it would change.
    pub reliefs: Vec<Relief>,
}

impl Finding {
    pub fn new(rule: Rule, affected_bytes: i64, distance: Option<u32>) -> Finding {
        let distance = distance.map(i64::from);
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
}

pub fn judge(study: &Study, object: &Object, limits: &Thresholds) -> Verdict {
    let (life, size) = (object.life.clone(), object.size);
    let (saw_start, saw_end) = (!object.inherited, study.saw_end(object));
    let whole = |ticks| Relief { ticks, bytes: size };
    let leaked = saw_end && object.end_ns.is_none();
    if study.never_used(object) {
        let distance = Some(study.order.issued(life.clone()).len() as u32);
        let rules = [Rule::Unused].into_iter().chain(leaked.then_some(Rule::Leak));
        let finding = |rule| Finding::new(rule, size, distance).relieving([life.clone()]);
        let (findings, all) = (rules.map(finding).collect(), vec![whole(life.clone())]);
        return Verdict { findings, trimmed: all.clone(), mended: all, unknown: false };
    }
    let Some(gaps) = Gaps::of(&study.order, object).filter(|_| object.named) else {
        return Verdict { unknown: true, ..Verdict::default() };
    };

    let mut findings = Vec::new();
    let mut absent = |rule, gaps: &[Gap], least: f64| {
        let long = || gaps.iter().filter(|gap| f64::from(gap.count) >= least);
        if let longest @ Some(_) = long().map(|gap| gap.count).max() {
            let stretches = long().map(|gap| gap.ticks.clone());
            findings.push(Finding::new(rule, size, longest).relieving(stretches));
        }
    };
    if saw_start {
        absent(Rule::Early, gaps.before.as_slice(), limits.of(Rule::Early));
    }
    absent(Rule::Idle, &gaps.within, limits.of(Rule::Idle));
    if object.end_ns.is_some() {
        absent(Rule::Late, gaps.after.as_slice(), limits.of(Rule::Late));
    } else if leaked {
        let distance = gaps.after.as_ref().map_or(0, |gap| gap.count);
        let finding = Finding::new(Rule::Leak, size, Some(distance));
        findings.push(finding.relieving(std::iter::once(gaps.needed.end..life.end)));
    }
    let absences: Vec<_> = findings.iter().flat_map(|found| found.reliefs.clone()).collect();

    let inside = object.inside.as_deref().copied().unwrap_or_default();
    findings.extend(traffic(study, &inside, limits));
    let smaller = if saw_start && saw_end { shrink(object, &inside, limits) } else { Vec::new() };
    let shrunk = smaller.iter().map(|found| found.evidence.affected_bytes).max().unwrap_or(0);
    findings.extend(smaller);

    let rest = |absence: Relief| Relief { bytes: size - shrunk, ..absence };
    let throughout = (shrunk > 0).then(|| Relief { ticks: life.clone(), bytes: shrunk });
    let mended = absences.into_iter().map(rest).chain(throughout).collect();
    let ends = [(saw_start, life.start..gaps.needed.start), (saw_end, gaps.needed.end..life.end)];
    let trimmed = ends.into_iter().filter_map(|(seen, ticks)| seen.then(|| whole(ticks))).collect();
    Verdict { findings, trimmed, mended, unknown: false }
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
    {
        let mut finding = down_to(Rule::Sliced, largest);
        finding.evidence.slices = Some(count);
        findings.push(finding);
    }
    findings
}
