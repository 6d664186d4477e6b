//! Call sites whose live bytes climb as the run goes on.
//!
//! The run is cut into parts with equally many allocations. A site's floor in a part is the least
//! it held there, which tensors that come and go with each step do not raise.

use foldhash::HashMap;
use gpuscope_format::schema::memory_events::col;
use rayon::prelude::*;

use super::placed;
use super::sites::Sites;
use super::state::{Block, Moment, Observer, Space, Walk};
use super::summary::{Survey, survey};
use crate::{Frame, Result, Trace};

const PARTS: usize = 8;

#[derive(Clone, Copy, Default)]
struct Holding {
    bytes: i64,
    floors: [i64; PARTS],
}

impl Holding {
    /// Warming up rises once or twice and stops. A leak keeps rising, and does not fall back.
    fn climbs(&self) -> bool {
        let steps: Vec<_> = self.floors.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let rises = steps.iter().filter(|&&step| step > 0).count();
        let falls: i64 = steps.iter().filter(|&&step| step < 0).sum();
        let still_rising = steps.iter().rev().take(2).any(|&step| step > 0);
        rises >= PARTS / 2 && still_rising && -falls <= self.growth() / 10
    }

    fn growth(&self) -> i64 {
        self.floors[PARTS - 1] - self.floors[0]
    }
}

struct Floors<'a> {
    survey: &'a Survey,
    sites: &'a Sites,
    holdings: HashMap<Option<u32>, Holding>,
    /// Allocations inside the window so far.
    seen: i64,
    /// When each part began.
    starts: Vec<i64>,
}

impl Floors<'_> {
    fn holding(&mut self, block: &Block) -> &mut Holding {
        self.holdings.entry(self.sites.number(self.survey.place.rank, block.stack)).or_default()
    }
}

impl Observer for Floors<'_> {
    fn allocated(&mut self, space: &Space, block: &Block) {
        if space.index != self.survey.index {
            return;
        }
        let part = self.starts.len();
        if part < PARTS && self.seen * PARTS as i64 >= part as i64 * self.survey.allocations {
            self.starts.push(block.start_ns);
            self.holdings.values_mut().for_each(|site| site.floors[part] = site.bytes);
        }
        self.seen += 1;
        self.holding(block).bytes += block.size;
    }

    fn freed(&mut self, space: &Space, block: &Block, _: i64) {
        if space.index != self.survey.index {
            return;
        }
        // What is freed after the last allocation is the program tidying up, leaks included.
        let running = self.seen < self.survey.allocations;
        let part = self.starts.len().checked_sub(1).filter(|_| running);
        let site = self.holding(block);
        site.bytes -= block.size;
        if let Some(part) = part {
            site.floors[part] = site.floors[part].min(site.bytes);
        }
    }
}

/// A row for each call site that grows, the fastest first.
pub fn growth(trace: &Trace, layer: Option<&str>) -> Result<Frame> {
    let sites = Sites::of(trace)?;
    let of_space = |survey: &Survey| {
        let (holdings, starts) = Default::default();
        let mut floors = Floors { survey, sites: &sites, holdings, seen: 0, starts };
        let mut walk = Walk::in_window(trace, survey.place.rank, &[col::stack])?;
        for block in walk.spaces().get(survey.index).map(Space::blocks).unwrap_or_default() {
            floors.holding(&block).bytes += block.size;
        }
        walk.run(Moment::END, &mut floors)?;
        let Some(&last_ns) = floors.starts.get(PARTS - 1) else { return Ok(Vec::new()) };
        // The first part takes in the program's start, so the rate is that of the others.
        let seconds = (last_ns - floors.starts[1]) as f64 / 1e9;
        let growing = floors.holdings.into_iter().filter(|(_, holding)| holding.climbs());
        Ok(growing.map(|(site, holding)| (survey.place, site, holding, seconds)).collect())
    };
    let rows: Vec<Vec<_>> =
        survey(trace, layer)?.par_iter().map(of_space).collect::<Result<_>>()?;
    let mut rows = rows.concat();
    rows.sort_by_key(|&(_, site, holding, _)| (-holding.growth(), site));
    let frame = Frame::of(&rows)
        .text("call_site", |row| sites.name(row.1))
        .cells("growth_bytes", |row| row.2.growth())
        .cells("first_bytes", |row| row.2.floors[0])
        .cells("last_bytes", |row| row.2.floors[PARTS - 1])
        .cells("bytes_per_s", |&(.., Holding { floors, .. }, seconds)| {
            (seconds > 0.0).then(|| (floors[PARTS - 1] - floors[1]) as f64 / seconds)
        });
    Ok(placed(frame, |row| row.0))
}
