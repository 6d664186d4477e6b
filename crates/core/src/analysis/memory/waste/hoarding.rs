//! Call sites that keep more with each iteration, and what freeing it would take off the peak.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use gpuscope_format::schema::memory_events::col;
use gpuscope_format::schema::{kernels, operations};

use super::super::kinds::Phase;
use super::super::sites::Sites;
use super::super::state::{Block, Moment, Observer, Space, Walk};
use super::super::{Place, growth};
use super::fold::{Row, Site};
use super::study::ends_early;
use crate::{Result, Scan, Selection, Trace, Values, Window};

/// A site that keeps fewer blocks is not growing.
const FEWEST_BLOCKS: usize = 4;
/// More blocks than one call site is taken to keep in a forward pass.
const MOST_IN_A_PASS: usize = 2048;

/// Notes what is live at a space's last allocation: what is freed later is only tidied up.
struct Countdown<'a> {
    run: &'a Run<'a>,
    sites: &'a Sites,
    left: i64,
    live: Vec<Block>,
    /// The phase of the last allocation, and how often the phase has changed.
    pass: (Option<Phase>, u64),
    /// That of each live block, by its slot.
    passes: Vec<(Option<Phase>, u64)>,
}

impl Observer for Countdown<'_> {
    const NEEDS_PEAKS: bool = false;

    fn allocated(&mut self, space: &Space, block: &Block) {
        if space.index != self.run.space {
            return;
        }
        let phase = self.sites.get(self.run.place.rank, block.stack).and_then(|site| site.phase);
        self.pass = (phase, self.pass.1 + u64::from(phase != self.pass.0));
        self.passes.resize(self.passes.len().max(block.slot as usize + 1), (None, 0));
        self.passes[block.slot as usize] = self.pass;
        self.left -= 1;
        if self.left == 0 {
            self.live = space.blocks();
        }
    }
}

impl Countdown<'_> {
    /// Activations and gradients pile up layer by layer too, but within one pass.
    fn spans_iterations(&self, blocks: &[Block], complete: bool) -> bool {
        let passes: BTreeSet<_> =
            blocks.iter().filter_map(|b| self.passes.get(b.slot as usize)).collect();
        // Forward passes that follow each other directly look like one.
        let inference = complete || blocks.len() > MOST_IN_A_PASS;
        let loops =
            |phase: Option<_>| phase.is_none() || inference && phase == Some(Phase::Forward);
        passes.len() >= FEWEST_BLOCKS || passes.iter().all(|&&(phase, _)| loops(phase))
    }
}

/// Finds the peak if a site freed each block that it kept as soon as it made the next.
struct Thrift {
    space: usize,
    /// For a kept block, by address and start: its site, and what that would have freed by then.
    freed_by: HashMap<(i64, i64), (usize, i64)>,
    freed: Vec<i64>,
    peaks: Vec<i64>,
    peak: i64,
    /// An allocation is being applied, and the totals will soon have it.
    rising: bool,
}

impl Observer for Thrift {
    const NEEDS_PEAKS: bool = false;

    fn allocated(&mut self, space: &Space, block: &Block) {
        self.rising = space.index == self.space;
        if let Some(&(site, bytes)) = self.freed_by.get(&(block.address, block.start_ns))
            && self.rising
        {
            self.freed[site] = bytes;
        }
    }

    fn settled(&mut self, space: &Space, _: i64) {
        if std::mem::take(&mut self.rising) {
            let level = space.levels().allocated;
            self.peak = self.peak.max(level);
            let both = self.peaks.iter_mut().zip(&self.freed);
            both.for_each(|(peak, freed)| *peak = (level - freed).max(*peak));
        }
    }
}

/// One space, within the trace's window.
pub struct Run<'a> {
    pub trace: &'a Trace,
    pub place: Place,
    pub space: usize,
    pub allocations: i64,
}

impl Run<'_> {
    fn walk(&self, observer: &mut impl Observer) -> Result<()> {
        Walk::in_window(self.trace, self.place.rank, &[col::stack])?.run(Moment::END, observer)
    }

    /// By the names of the call sites that grow.
    fn growth(&self) -> Result<HashMap<Option<String>, i64>> {
        let Place { rank, device, layer } = self.place;
        let (ranks, devices) = (Some(vec![rank]), device.map(|device| vec![device]));
        let own = self.trace.select(Selection { ranks, devices, ..Selection::ALL });
        let frame = growth(&own, Some(own.strings().get(layer)))?;
        let names = frame.columns.iter().find_map(|column| match column {
            ("call_site", Values::Text(names)) => Some(names.clone()),
            _ => None,
        });
        let rows = names.unwrap_or_default().into_iter().zip(frame.column("growth_bytes"));
        let rows = rows.zip(frame.column::<Option<i64>>("device"));
        Ok(rows.filter(|(_, of)| *of == device).map(|(row, _)| row).collect())
    }

    /// The GPU's work, if the trace has it.
    fn work(&self) -> Option<Scan> {
        let scan = |table| self.trace.scan(table, &[]).rank(self.place.rank);
        [operations::TABLE, kernels::TABLE].map(scan).into_iter().find(|scan| scan.most_rows() > 0)
    }

    /// A program that takes its buffers in a loop, and only then computes, is not iterating.
    fn works_meanwhile(&self, blocks: &[Block]) -> Result<bool> {
        let Some(work) = self.work() else { return Ok(true) };
        let [first, last] = [blocks.first(), blocks.last()].map(|block| Some(block?.start_ns));
        Ok(work.window(Window::new(first, last)).batches().next().transpose()?.is_some())
    }

    /// The blocks of each site that still added to them in the second half of the GPU's work.
    fn still_adding(&self, sites: &Sites, blocks: &[Block]) -> BTreeMap<Site, Vec<Block>> {
        let work = self.work().and_then(|scan| scan.span());
        let middle_ns = work.map(|(start_ns, end_ns)| start_ns.midpoint(end_ns));
        let mut by_site = BTreeMap::<_, Vec<_>>::new();
        for block in blocks {
            by_site.entry(sites.number(self.place.rank, block.stack)).or_default().push(*block);
        }
        by_site.retain(|_, blocks| {
            blocks.sort_by_key(|block| block.start_ns);
            let times = blocks.chunk_by(|a, b| a.start_ns == b.start_ns).count();
            times >= FEWEST_BLOCKS && blocks.last().map(|block| block.start_ns) >= middle_ns
        });
        by_site
    }

    /// A row for each growing site, with the blocks that it kept to the end of the run.
    /// Given `suspects`, only growth that is theirs counts.
    pub fn hoarders(&self, suspects: Option<&[Block]>) -> Result<BTreeMap<Site, Row>> {
        let sites = Sites::of(self.trace)?;
        let suspects = suspects.map(|blocks| self.still_adding(&sites, blocks));
        let grown = match &suspects {
            Some(none) if none.is_empty() => HashMap::default(),
            _ => self.growth()?,
        };
        let growth_of = |site: &Site| grown.get(&sites.name(*site)).copied();
        let mut kept = suspects.clone().unwrap_or_default();
        let total = |blocks: &[Block]| blocks.iter().map(|block| block.size).sum::<i64>();
        kept.retain(|site, blocks| growth_of(site) <= Some(total(blocks)));
        if suspects.is_none() && !grown.is_empty() {
            let (live, pass, passes) = Default::default();
            let mut last =
                Countdown { run: self, sites: &sites, left: self.allocations, live, pass, passes };
            self.walk(&mut last)?;
            kept = self.still_adding(&sites, &last.live);
            let complete =
                !ends_early(self.trace) && !super::cut_short(self.trace, self.place.rank)?;
            kept.retain(|_, blocks| last.spans_iterations(blocks, complete));
        }
        kept.retain(|site, _| growth_of(site).is_some());
        for site in kept.keys().copied().collect::<Vec<_>>() {
            if !self.works_meanwhile(&kept[&site])? {
                kept.remove(&site);
            }
        }
        if kept.is_empty() {
            return Ok(BTreeMap::new());
        }

        let mut freed_by = HashMap::default();
        for (site, blocks) in kept.values().enumerate() {
            let mut earlier = 0;
            for block in blocks {
                freed_by.insert((block.address, block.start_ns), (site, earlier));
                earlier += block.size;
            }
        }
        let (space, freed, peaks) = (self.space, vec![0; kept.len()], vec![0; kept.len()]);
        let mut thrift = Thrift { space, freed_by, freed, peaks, peak: 0, rising: false };
        self.walk(&mut thrift)?;
        let leak = |block| Row::leak(self.place, thrift.peak, block, false);
        let mut rows = Row::by_site(&sites, kept.values().flatten().map(leak));
        for ((site, row), peak) in rows.iter_mut().zip(&thrift.peaks) {
            (row.saving_bytes, row.growth_bytes) = (Some(thrift.peak - peak), growth_of(site));
            // Without stacks, what is kept for good reason cannot be told from the rest.
            row.likely = site.is_none();
        }
        Ok(rows)
    }
}
