//! Applies the rules to a scan as it goes, and weighs each fix.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::access_scan::{AccessScan, Compactor};
use super::gaps::{Gaps, openings};
use super::objects::{CompactionPoint, LiveObjects, Object};
use super::order::{OpId, Tick};
use super::peak::{CompactedLevels, Fix, LevelTree};
use super::reuse::ReusePool;
use super::rows::{PeakNeeded, Row};
use super::rules::{Finding, ObjectFindings, gap_findings, judge};
use super::{Query, Rule, covers};
use crate::analysis::memory::PoolKey;
use crate::analysis::memory::sites::Sites;
use crate::{Result, Trace};

/// The objects that share a row: those of a call site, or just one.
type Group = Option<u64>;

/// A group's row, which comes once one of its objects has ended, and its fix so far.
type Entry = (Option<Box<Row>>, Fix);

/// By how much objects could be smaller, by the start of their lives.
type Shrinkage = HashMap<Tick, i64>;

/// The findings and the needs of a rank.
pub fn examine(trace: &Trace, rank: i64, query: &Query) -> Result<(Vec<Row>, Vec<PeakNeeded>)> {
    let (sites, mut known_shrinkage) = (Sites::of(trace)?, Shrinkage::default());
    loop {
        let mut by_pool = FindingsByPool {
            trace,
            query,
            sites: &sites,
            known_shrinkage: &known_shrinkage,
            pools: [].into(),
        };
        let mut compact = |scan: &AccessScan, cut| {
            by_pool.pools(scan).flat_map(|pools| pools.compact(scan, cut)).collect()
        };
        let scan = AccessScan::of(trace, rank, Compactor::new(query.window_bytes, &mut compact))?;
        let (mut rows, mut needs, mut shrunk) = (Vec::new(), Vec::new(), Shrinkage::default());
        for pools in by_pool.pools(&scan) {
            trace.control().check()?;
            needs.push(pools.close(&scan, !trace.damage().is_empty(), &mut rows));
            shrunk.extend(pools.shrunk.drain());
        }
        // What an object's gaps save depends on how far it shrinks, which only its end shows.
        if shrunk.is_empty() || !known_shrinkage.is_empty() {
            return Ok((rows, needs));
        }
        known_shrinkage = shrunk;
    }
}

/// The findings of each pool that the query covers.
struct FindingsByPool<'a> {
    trace: &'a Trace,
    query: &'a Query,
    sites: &'a Sites,
    known_shrinkage: &'a Shrinkage,
    pools: BTreeMap<u32, PoolFindings<'a>>,
}

impl<'a> FindingsByPool<'a> {
    fn pools(&mut self, scan: &AccessScan) -> impl Iterator<Item = &mut PoolFindings<'a>> {
        let FindingsByPool { trace, query, sites, known_shrinkage, .. } = *self;
        for (&pool, &LiveObjects { key, .. }) in &scan.objects.live_by_pool {
            if covers(trace, query.layer, key) {
                self.pools.entry(pool).or_insert_with(|| PoolFindings {
                    query,
                    sites,
                    known_shrinkage,
                    pool,
                    key,
                    past: CompactedLevels::default(),
                    reuse_pool: ReusePool::default(),
                    entries: BTreeMap::new(),
                    trimmed: Fix::default(),
                    fixed: Fix::default(),
                    shrunk: Shrinkage::default(),
                    objects: 0,
                    unknown_objects: 0,
                    likely: false,
                });
            }
        }
        self.pools.values_mut()
    }
}

struct PoolFindings<'a> {
    query: &'a Query,
    sites: &'a Sites,
    known_shrinkage: &'a Shrinkage,
    pool: u32,
    key: PoolKey,
    past: CompactedLevels,
    reuse_pool: ReusePool,
    entries: BTreeMap<(Rule, Group), Entry>,
    trimmed: Fix,
    fixed: Fix,
    /// Of the objects whose gaps were compacted before their end.
    shrunk: Shrinkage,
    objects: i64,
    unknown_objects: i64,
    likely: bool,
}

impl PoolFindings<'_> {
    /// A pool's segments are among them.
    fn members<'s>(&self, scan: &'s AccessScan) -> impl Iterator<Item = &'s Object> + use<'s> {
        let pool = self.pool;
        scan.objects.all.iter().filter(move |object| object.pool == pool)
    }

    fn group(&self, object: &Object) -> Group {
        match self.query.by_object {
            true => Some(object.life.start),
            false => self.sites.number(self.key.rank, object.stack).map(u64::from),
        }
    }

    /// Without a scan, the object has no row yet.
    fn enter(&mut self, scan: Option<&AccessScan>, object: &Object, finding: Finding) {
        let (known, fix) = self.entries.entry((finding.rule, self.group(object))).or_default();
        if let Some(row) = scan.map(|scan| Row::of(scan, self.key, object, &finding)) {
            match known {
                Some(known) => known.absorb(row),
                None => *known = Some(Box::new(row)),
            }
        }
        fix.extend(finding.savings);
    }

    fn enter_all(&mut self, scan: Option<&AccessScan>, object: &Object, result: ObjectFindings) {
        result.findings.into_iter().for_each(|finding| self.enter(scan, object, finding));
        self.trimmed.extend(result.trimmed);
        self.fixed.extend(result.fixed);
    }

    fn judge(&mut self, scan: &AccessScan, object: &Object) {
        let result = judge(scan, object, &self.query.thresholds);
        self.objects += 1;
        self.unknown_objects += i64::from(result.unknown);
        self.likely |= object.likely;
        if result.shrunk_bytes > 0 && object.earlier.as_ref().is_some_and(|it| it.has_gaps()) {
            self.shrunk.insert(object.life.start, result.shrunk_bytes);
        }
        self.enter_all(Some(scan), object, result);
    }

    /// Finds memory for the objects that are `ready`, unless their turn came before a compaction.
    fn reuse(&mut self, scan: &AccessScan, ready: impl Fn(&Object) -> bool) {
        let due = |it: &&Object| !it.segment && it.named && it.earlier.is_none() && ready(it);
        let mut objects: Vec<_> = self.members(scan).filter(due).collect();
        objects.sort_by_key(|object| object.uses[0]);
        let slack = self.query.thresholds.of(Rule::Redundant);
        for object in objects {
            if let Some(finding) = self.reuse_pool.serve(scan, object, slack) {
                self.enter(Some(scan), object, finding);
            }
        }
    }

    /// Applies the rules to all before `cut`. Gives the operations that it still refers to.
    fn compact(&mut self, scan: &AccessScan, cut: CompactionPoint) -> Vec<OpId> {
        self.reuse(scan, |object| object.uses[0] < cut.op && object.end_ns.is_some());
        let mut marks = HashMap::<Group, Vec<Tick>>::default();
        for object in self.members(scan).filter(|it| !it.segment && it.life.start < cut.tick) {
            if object.life.end < cut.tick {
                self.judge(scan, object);
                continue;
            }
            if let Some(gaps) = Gaps::until(&scan.order, object, cut.op).filter(|_| object.named) {
                let shrunk_bytes =
                    self.known_shrinkage.get(&object.life.start).copied().unwrap_or(0);
                let result =
                    gap_findings(object, &gaps, false, shrunk_bytes, &self.query.thresholds);
                self.enter_all(None, object, result);
            }
            let own = marks.entry(self.group(object)).or_default();
            own.extend(openings(&scan.order, object, cut.op).1);
            own.push(object.life.start);
        }
        let in_order = |ticks: &mut Vec<Tick>| {
            ticks.retain(|&tick| tick < cut.tick);
            ticks.extend([0, cut.tick]);
            ticks.sort_unstable();
            ticks.dedup();
        };
        let mut all: Vec<_> = marks.values().flatten().copied().collect();
        marks.values_mut().chain([&mut all]).for_each(in_order);

        let tree = LevelTree::of(&self.past, self.members(scan));
        for ((_, group), (_, fix)) in &mut self.entries {
            fix.condense(&tree, marks.get(group).map_or(&[0, cut.tick][..], Vec::as_slice));
        }
        self.trimmed.condense(&tree, &all);
        self.fixed.condense(&tree, &all);
        // A block that went back to the driver stays available for reuse for one more interval.
        let needed = self.reuse_pool.forget(self.past.end).collect();
        self.past = tree.past(&all);
        needed
    }

    /// Takes in the rest of a scan. A `damaged` trace may lack any use.
    fn close(&mut self, scan: &AccessScan, damaged: bool, rows: &mut Vec<Row>) -> PeakNeeded {
        self.reuse(scan, |_| true);
        self.members(scan).filter(|it| !it.segment).for_each(|it| self.judge(scan, it));
        let tree = LevelTree::of(&self.past, self.members(scan));
        let (peak_bytes, mut sampled) = (tree.peak(), false);
        for (row, fix) in std::mem::take(&mut self.entries).into_values() {
            let Some(row) = row else { continue };
            let shrinks = [Rule::Overallocation, Rule::Sliced].contains(&row.rule);
            sampled |= shrinks && row.evidence.sampled_share.is_some();
            let saving_bytes = Some((peak_bytes - tree.peak_with(&fix)).max(0));
            rows.push(Row { saving_bytes, peak_bytes, likely: row.likely || damaged, ..*row });
        }
        PeakNeeded {
            key: self.key,
            peak_bytes,
            trimmed_bytes: tree.peak_with(&self.trimmed),
            fixed_bytes: tree.peak_with(&self.fixed),
            largest_working_set: scan.largest_working_set.get(&self.pool).copied(),
            objects: self.objects,
            unknown_objects: self.unknown_objects,
            likely: self.likely || damaged,
            sampled,
            stopped_ns: scan.stopped_ns,
        }
    }
}
