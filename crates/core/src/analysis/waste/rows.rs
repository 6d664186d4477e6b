//! The rows of the results, and how those of one call site fold into one.

use std::collections::BTreeMap;

use gpuscope_format::{NULL, StrId};

use super::Rule;
use super::access_scan::AccessScan;
use super::objects::Object;
use super::rules::{Evidence, Finding};
use crate::analysis::memory::PoolKey;
use crate::analysis::memory::sites::Sites;
use crate::analysis::memory::state::Block;

/// The number of a call site, if the stack is known.
pub type Site = Option<u32>;

/// A finding on one object, or on all those of a call site. Then it describes the worst.
#[derive(Clone, Debug)]
pub struct Row {
    pub key: PoolKey,
    pub rule: Rule,
    pub saving_bytes: Option<i64>,
    pub peak_bytes: i64,
    pub count: i64,
    pub total_bytes: i64,
    pub growth_bytes: Option<i64>,
    pub likely: bool,
    pub address: i64,
    pub size_bytes: i64,
    pub start_ns: i64,
    pub stack: i64,
    pub evidence: Evidence,
    pub operation: Option<StrId>,
    /// That of the candidate, or of the operation.
    pub other_stack: i64,
}

impl Row {
    pub fn of(scan: &AccessScan, key: PoolKey, object: &Object, finding: &Finding) -> Row {
        let op = finding.op.map(|op| scan.order.op(op));
        let candidate = finding.candidate;
        Row {
            key,
            rule: finding.rule,
            saving_bytes: None,
            peak_bytes: 0,
            count: 1,
            total_bytes: finding.evidence.affected_bytes,
            growth_bytes: None,
            likely: object.likely || candidate.is_some_and(|candidate| candidate.likely),
            address: object.address,
            size_bytes: object.size,
            start_ns: object.start_ns,
            stack: object.stack,
            evidence: finding.evidence,
            operation: op.map(|op| op.name),
            other_stack: candidate.map(|it| it.stack).or(op.map(|op| op.stack)).unwrap_or(NULL),
        }
    }

    /// For a block that is never freed, and whose uses are not known.
    pub fn leak(key: PoolKey, peak_bytes: i64, block: &Block, likely: bool) -> Row {
        Row {
            key,
            rule: Rule::Leak,
            saving_bytes: None,
            peak_bytes,
            count: 1,
            total_bytes: block.size,
            growth_bytes: None,
            likely,
            address: block.address,
            size_bytes: block.size,
            start_ns: block.start_ns,
            stack: block.stack,
            evidence: Evidence { affected_bytes: block.size, ..Evidence::default() },
            operation: None,
            other_stack: NULL,
        }
    }

    pub fn by_site(sites: &Sites, rows: impl Iterator<Item = Row>) -> BTreeMap<Site, Row> {
        let mut by_site = BTreeMap::<Site, Row>::new();
        for row in rows {
            let site = sites.number(row.key.rank, row.stack);
            by_site.entry(site).and_modify(|known| known.absorb(row.clone())).or_insert(row);
        }
        by_site
    }

    /// How bad its worst object is. Memory that is held too long counts once for each operation.
    pub fn weight(&self) -> (i64, Option<i64>) {
        let Evidence { affected_bytes, distance, .. } = self.evidence;
        let operations =
            distance.filter(|_| [Rule::Early, Rule::Idle, Rule::Late].contains(&self.rule));
        (affected_bytes.saturating_mul(operations.unwrap_or(1)), distance)
    }

    pub fn absorb(&mut self, mut other: Row) {
        // Of equals the oldest stands, in whatever order they come.
        if (other.weight(), self.start_ns) > (self.weight(), other.start_ns) {
            std::mem::swap(self, &mut other);
        }
        self.count += other.count;
        self.total_bytes = self.total_bytes.saturating_add(other.total_bytes);
        self.likely |= other.likely;
        let shares = [self.evidence.sampled_share, other.evidence.sampled_share];
        self.evidence.sampled_share = shares.into_iter().flatten().reduce(f64::min);
    }
}

/// What a pool held, beside what it needed.
#[derive(Clone, Debug)]
pub struct PeakNeeded {
    pub key: PoolKey,
    pub peak_bytes: i64,
    pub trimmed_bytes: i64,
    pub fixed_bytes: i64,
    pub largest_working_set: Option<(i64, StrId)>,
    pub objects: i64,
    pub unknown_objects: i64,
    pub likely: bool,
    pub sampled: bool,
    pub stopped_ns: Option<i64>,
}
