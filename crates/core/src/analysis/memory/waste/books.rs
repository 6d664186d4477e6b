//! Applies the rules to a study as it goes, and weighs each fix.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::super::Place;
use super::super::sites::Sites;
use super::fold::{Need, Row};
use super::gaps::{Gaps, openings};
use super::objects::{Cut, Object};
use super::order::{OpId, Tick};
use super::peak::{Fix, Past, Profile};
use super::reuse::Market;
use super::rules::{Finding, Verdict, absences, judge};
use super::study::{Settler, Study};
use super::{Query, Rule};
use crate::{Result, Trace};

/// The objects that share a row: those of a call site, or just one.
type Group = Option<u64>;

/// A group's row, which comes once one of its objects has ended, and its fix so far.
type Entry = (Option<Box<Row>>, Fix);

/// By how much objects could be smaller, by the start of their lives.
type Shrinkage = HashMap<Tick, i64>;

/// The findings and the needs of a rank.
pub fn examine(trace: &Trace, rank: i64, query: &Query) -> Result<(Vec<Row>, Vec<Need>)> {
    let (sites, mut foreseen) = (Sites::of(trace)?, Shrinkage::default());
    loop {
        let mut shelf =
            Shelf { trace, query, sites: &sites, foreseen: &foreseen, books: [].into() };
        let mut settle = |study: &Study, cut| {
            shelf.books(study).flat_map(|books| books.settle(study, cut)).collect()
        };
        let study = Study::of(trace, rank, Settler::new(query.stretch_bytes, &mut settle))?;
        let (mut rows, mut needs, mut shrunk) = (Vec::new(), Vec::new(), Shrinkage::default());
        for books in shelf.books(&study) {
            trace.control().check()?;
            needs.push(books.close(&study, !trace.damage().is_empty(), &mut rows));
            shrunk.extend(books.shrunk.drain());
        }
        // What an object's gaps save depends on how far it shrinks, which only its end shows.
        if shrunk.is_empty() || !foreseen.is_empty() {
            return Ok((rows, needs));
        }
        foreseen = shrunk;
    }
}

/// The books of each space that the query covers.
struct Shelf<'a> {
    trace: &'a Trace,
    query: &'a Query,
    sites: &'a Sites,
    foreseen: &'a Shrinkage,
    books: BTreeMap<u32, Books<'a>>,
}

impl<'a> Shelf<'a> {
    fn books(&mut self, study: &Study) -> impl Iterator<Item = &mut Books<'a>> {
        let Shelf { trace, query, sites, foreseen, .. } = *self;
        for (&space, arena) in study.objects.arenas.iter() {
            if query.covers(trace, arena.place) {
                self.books.entry(space).or_insert_with(|| Books {
                    query,
                    sites,
                    foreseen,
                    space,
                    place: arena.place,
                    past: Past::default(),
                    market: Market::default(),
                    entries: BTreeMap::new(),
                    trimmed: Fix::default(),
                    mended: Fix::default(),
                    shrunk: Shrinkage::default(),
                    objects: 0,
                    unknown_objects: 0,
                    likely: false,
                });
            }
        }
        self.books.values_mut()
    }
}

struct Books<'a> {
    query: &'a Query,
    sites: &'a Sites,
    foreseen: &'a Shrinkage,
    space: u32,
    place: Place,
    past: Past,
    market: Market,
    entries: BTreeMap<(Rule, Group), Entry>,
    trimmed: Fix,
    mended: Fix,
    /// Of the objects whose gaps were settled before their end.
    shrunk: Shrinkage,
    objects: i64,
    unknown_objects: i64,
    likely: bool,
}

impl Books<'_> {
    /// A pool's segments are among them.
    fn members<'s>(&self, study: &'s Study) -> impl Iterator<Item = &'s Object> + use<'s> {
        let space = self.space;
        study.objects.all.iter().filter(move |object| object.space == space)
    }

    fn group(&self, object: &Object) -> Group {
        match self.query.by_object {
            true => Some(object.life.start),
            false => self.sites.number(self.place.rank, object.stack).map(u64::from),
        }
    }

    /// Without a study, the object has no row yet.
    fn enter(&mut self, study: Option<&Study>, object: &Object, finding: Finding) {
        let (known, fix) = self.entries.entry((finding.rule, self.group(object))).or_default();
        if let Some(row) = study.map(|study| Row::of(study, self.place, object, &finding)) {
            match known {
                Some(known) => known.absorb(row),
                None => *known = Some(Box::new(row)),
            }
        }
        fix.extend(finding.reliefs);
    }

    fn enter_all(&mut self, study: Option<&Study>, object: &Object, verdict: Verdict) {
        verdict.findings.into_iter().for_each(|finding| self.enter(study, object, finding));
        self.trimmed.extend(verdict.trimmed);
        self.mended.extend(verdict.mended);
    }

    fn judge(&mut self, study: &Study, object: &Object) {
        let verdict = judge(study, object, &self.query.thresholds);
        self.objects += 1;
        self.unknown_objects += i64::from(verdict.unknown);
        self.likely |= object.likely;
        if verdict.shrunk_bytes > 0 && object.earlier.as_ref().is_some_and(|it| it.has_gaps()) {
            self.shrunk.insert(object.life.start, verdict.shrunk_bytes);
        }
        self.enter_all(Some(study), object, verdict);
    }

    /// Finds donors for the objects that are `ready`, unless their turn came before an earlier cut.
    fn reuse(&mut self, study: &Study, ready: impl Fn(&Object) -> bool) {
        let due = |it: &&Object| !it.segment && it.named && it.earlier.is_none() && ready(it);
        let mut objects: Vec<_> = self.members(study).filter(due).collect();
        objects.sort_by_key(|object| object.uses[0]);
        let slack = self.query.thresholds.of(Rule::Redundant);
        for object in objects {
            if let Some(finding) = self.market.serve(study, object, slack) {
                self.enter(Some(study), object, finding);
            }
        }
    }

    /// Takes in all that lies before a cut. Gives the operations that it still refers to.
    fn settle(&mut self, study: &Study, cut: Cut) -> Vec<OpId> {
        self.reuse(study, |object| object.uses[0] < cut.op && object.end_ns.is_some());
        let mut marks = HashMap::<Group, Vec<Tick>>::default();
        for object in self.members(study).filter(|it| !it.segment && it.life.start < cut.tick) {
            if object.life.end < cut.tick {
                self.judge(study, object);
                continue;
            }
            if let Some(gaps) = Gaps::until(&study.order, object, cut.op).filter(|_| object.named) {
                let shrunk_bytes = self.foreseen.get(&object.life.start).copied().unwrap_or(0);
                let verdict = absences(object, &gaps, false, shrunk_bytes, &self.query.thresholds);
                self.enter_all(None, object, verdict);
            }
            let own = marks.entry(self.group(object)).or_default();
            own.extend(openings(&study.order, object, cut.op).1);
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

        let profile = Profile::of(&self.past, self.members(study));
        for ((_, group), (_, fix)) in &mut self.entries {
            fix.condense(&profile, marks.get(group).map_or(&[0, cut.tick][..], Vec::as_slice));
        }
        self.trimmed.condense(&profile, &all);
        self.mended.condense(&profile, &all);
        // A block that went back to the driver stays on offer for one more stretch.
        let needed = self.market.forget(self.past.end).collect();
        self.past = profile.past(&all);
        needed
    }

    /// Takes in the rest of a study. A `damaged` trace may lack any use.
    fn close(&mut self, study: &Study, damaged: bool, rows: &mut Vec<Row>) -> Need {
        self.reuse(study, |_| true);
        self.members(study).filter(|it| !it.segment).for_each(|it| self.judge(study, it));
        let profile = Profile::of(&self.past, self.members(study));
        let (peak_bytes, mut sampled) = (profile.peak(), false);
        for (row, fix) in std::mem::take(&mut self.entries).into_values() {
            let Some(row) = row else { continue };
            let shrinks = [Rule::Overallocation, Rule::Sliced].contains(&row.rule);
            sampled |= shrinks && row.evidence.sampled_share.is_some();
            let saving_bytes = Some((peak_bytes - profile.peak_with(&fix)).max(0));
            rows.push(Row { saving_bytes, peak_bytes, likely: row.likely || damaged, ..*row });
        }
        Need {
            place: self.place,
            peak_bytes,
            trimmed_bytes: profile.peak_with(&self.trimmed),
            mended_bytes: profile.peak_with(&self.mended),
            hungriest: study.hungriest.get(&self.space).copied(),
            objects: self.objects,
            unknown_objects: self.unknown_objects,
            likely: self.likely || damaged,
            sampled,
            stopped_ns: study.stopped_ns,
        }
    }
}
