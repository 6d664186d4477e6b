//! Applies the rules to a study, folds their findings by call site, and weighs each fix.

use std::collections::BTreeMap;

use gpuscope_format::{NULL, StrId};

use super::super::Place;
use super::super::sites::Sites;
use super::super::state::Block;
use super::objects::{Object, ObjectId};
use super::peak::{Profile, Relief};
use super::rules::{Evidence, Finding, judge};
use super::study::Study;
use super::{Query, Rule, reuse};

/// The number of a call site, if the stack is known.
pub type Site = Option<u32>;

/// A finding on one object, or on all those of a call site. Then it describes the worst.
#[derive(Clone, Debug)]
pub struct Row {
    pub place: Place,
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
    /// That of the donor, or of the operation.
    pub other_stack: i64,
}

impl Row {
    fn of(study: &Study, place: Place, object: &Object, finding: &Finding) -> Row {
        let op = finding.op.map(|op| study.order.op(op));
        let donor = finding.donor.map(|id| &study.objects.all[id as usize]);
        Row {
            place,
            rule: finding.rule,
            saving_bytes: None,
            peak_bytes: 0,
            count: 1,
            total_bytes: finding.evidence.affected_bytes,
            growth_bytes: None,
            likely: object.likely || donor.is_some_and(|donor| donor.likely),
            address: object.address,
            size_bytes: object.size,
            start_ns: object.start_ns,
            stack: object.stack,
            evidence: finding.evidence,
            operation: op.map(|op| op.name),
            other_stack: donor.map(|donor| donor.stack).or(op.map(|op| op.stack)).unwrap_or(NULL),
        }
    }

    /// For a block that is never freed, and whose uses are not known.
    pub fn leak(place: Place, peak_bytes: i64, block: &Block, likely: bool) -> Row {
        Row {
            place,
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
            let site = sites.number(row.place.rank, row.stack);
            by_site.entry(site).and_modify(|known| known.absorb(row.clone())).or_insert(row);
        }
        by_site
    }

    fn absorb(&mut self, mut other: Row) {
        let weight = |row: &Row| (row.evidence.affected_bytes, row.evidence.distance);
        if weight(&other) > weight(self) {
            std::mem::swap(self, &mut other);
        }
        self.count += other.count;
        self.total_bytes = self.total_bytes.saturating_add(other.total_bytes);
        self.likely |= other.likely;
        let shares = [self.evidence.sampled_share, other.evidence.sampled_share];
        self.evidence.sampled_share = shares.into_iter().flatten().reduce(f64::min);
    }
}

/// What a space held, beside what it needed.
#[derive(Clone, Debug)]
pub struct Need {
    pub place: Place,
    pub peak_bytes: i64,
    pub trimmed_bytes: i64,
    pub mended_bytes: i64,
    pub hungriest: Option<(i64, StrId)>,
    pub objects: i64,
    pub unknown_objects: i64,
    pub likely: bool,
    pub sampled: bool,
    pub stopped_ns: Option<i64>,
}

/// The findings of one space.
pub fn examine(study: &Study, space: u32, sites: &Sites, query: &Query) -> (Vec<Row>, Need) {
    let (place, all) = (study.objects.arenas[&space].place, &study.objects.all);
    let members = || (0..).zip(all).filter(|(_, object): &(ObjectId, _)| object.space == space);
    let objects = || members().filter(|(_, object)| !object.segment);
    let profile = Profile::of(members().map(|(_, object)| object));
    let weighed = |row: Row, reliefs: Vec<Relief>| {
        let saving = (profile.peak() - profile.peak_with(reliefs)).max(0);
        Row { saving_bytes: Some(saving), peak_bytes: profile.peak(), ..row }
    };

    let (mut rows, mut folded) = (Vec::new(), BTreeMap::<_, (Row, Vec<Relief>)>::new());
    let mut add = |object: &Object, finding: Finding| {
        let row = Row::of(study, place, object, &finding);
        let key = (finding.rule, sites.number(place.rank, object.stack));
        if query.by_object {
            rows.push(weighed(row, finding.reliefs));
        } else if let Some((known, reliefs)) = folded.get_mut(&key) {
            known.absorb(row);
            reliefs.extend(finding.reliefs);
        } else {
            folded.insert(key, (row, finding.reliefs));
        }
    };
    let (mut trimmed, mut mended, mut unknown_objects) = (Vec::new(), Vec::new(), 0);
    for (_, object) in objects() {
        let verdict = judge(study, object, &query.thresholds);
        verdict.findings.into_iter().for_each(|finding| add(object, finding));
        trimmed.extend(verdict.trimmed);
        mended.extend(verdict.mended);
        unknown_objects += i64::from(verdict.unknown);
    }
    let (trimmed_bytes, mended_bytes) = (profile.peak_with(trimmed), profile.peak_with(mended));
    let used = objects().filter(|(_, object)| object.named).map(|(id, _)| id).collect();
    for (id, finding) in reuse::redundant(study, used, query.thresholds.of(Rule::Redundant)) {
        add(&all[id as usize], finding);
    }
    rows.extend(folded.into_values().map(|(row, reliefs)| weighed(row, reliefs)));

    let shrinks = |row: &&Row| [Rule::Overallocation, Rule::Sliced].contains(&row.rule);
    let need = Need {
        place,
        peak_bytes: profile.peak(),
        trimmed_bytes,
        mended_bytes,
        hungriest: study.hungriest.get(&space).copied(),
        objects: objects().count() as i64,
        unknown_objects,
        likely: objects().any(|(_, object)| object.likely),
        sampled: rows.iter().filter(shrinks).any(|row| row.evidence.sampled_share.is_some()),
        stopped_ns: study.stopped_ns,
    };
    (rows, need)
}
