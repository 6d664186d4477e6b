//! The power that a class of work is expected to draw, from how fast it moves bytes and computes.

use foldhash::HashMap;
use gpuscope_format::{StrId, word};

use super::fit_windows::{GridFill, GridFills};
use super::overlap::WorkClass;
use super::usage::Usage;
use crate::model::{self, Category};
use crate::{ByName, Result, Trace};

/// Shares of the GPU's peaks: of bandwidth, of the tensor cores, of FP32 and of FP64.
pub type PeakShares = [f64; 4];
/// The shares that a kernel's name reaches, at one size or at all. Python works them out.
pub type WorkRates = [(String, Option<u32>, PeakShares)];

/// What each peak adds to the power of a busy kernel that fills the GPU, in the line's unit.
/// From 44 operators on an H200, where the unit was 350 W. Each trace sets its own.
const AT_PEAK: PeakShares = [0.6, 2.0, 0.5, 1.0];
/// Outside a matmul, a FLOP comes with several loads, conversions and index sums. So arithmetic
/// has added all of its power at this share of the peak.
const FULL_ISSUE: f64 = 0.12;
/// Operators lie about this far from the line, as a part of their whole power.
const FROM_LINE: f64 = 0.065;
/// A kernel that only waits draws this much. It is on the line once its work adds `ON_LINE`.
const STALLED: f64 = 0.08;
const ON_LINE: f64 = 0.5;
/// Occupancy hides the waits of a kernel that reaches this share of any peak. If it is slow with
/// many threads, it is busy with instructions that are not counted.
const ADVANCING: f64 = 0.1;
/// The idle power, in the line's unit.
const IDLE_POWER: f64 = 0.35;
/// Below this share of every peak, a kernel may be stalled, or busy with work that is not counted.
const FAR_FROM_PEAKS: f64 = 0.3;
/// How far such a kernel may lie from the line, and so may one that is known only by its category.
const UNEXPLAINED: f64 = 0.4;
/// The shares that are assumed for matmuls, convolutions and attention, and for other work.
const USUAL_DENSE: PeakShares = [0.25, 0.4, 0.0, 0.0];
const USUAL: PeakShares = [0.5, 0.0, 0.02, 0.0];
/// A copy to or from the GPU draws about this part of what a kernel does.
const TRANSFER: f64 = 0.1;
/// A launch spends about this long starting and draining, with the GPU half empty.
const RAMP_S: f64 = 2e-6;

/// How far a class's power may lie from what is expected.
#[derive(Clone, Copy, Debug)]
pub enum Deviation {
    /// In the line's unit.
    OfLine(f64),
    /// As a part of the deviation of a kernel about which nothing is known.
    OfUnknown(f64),
}

/// A power above idle, in the line's unit, which is its intercept.
#[derive(Clone, Copy, Debug)]
pub struct Expected {
    /// What it draws for being on the SMs, and for its share of each peak.
    pub terms: [f64; 5],
    pub deviation: Deviation,
    /// Whether its shares come from shapes or counters.
    pub from_work: bool,
}

impl Expected {
    pub fn power(&self) -> f64 {
        self.terms.iter().sum()
    }

    /// `busy` is for how much of its time it fills as much of the GPU as its `grid` can.
    fn new(
        category: Category,
        known: Option<PeakShares>,
        grid: Option<GridFill>,
        busy: f64,
    ) -> Expected {
        let (fill, occupancy) = (grid.map(|it| it.sms), grid.map_or(1.0, |it| it.occupancy));
        let active = (fill.unwrap_or(1.0) * busy).max(0.01);
        let usual = if category.is_dense() { USUAL_DENSE } else { USUAL };
        let mut shares = known.unwrap_or(usual.map(|share| share * active));
        let nearest = shares.into_iter().fold(0.0, f64::max);
        shares[2] = ((shares[2] + shares[3]) / FULL_ISSUE).min(fill.unwrap_or(1.0));
        let [memory, tensor, fp32, fp64] = std::array::from_fn(|at| AT_PEAK[at] * shares[at]);
        let hidden = occupancy * (nearest / ADVANCING).min(1.0);
        let issuing = STALLED + hidden + (memory + tensor + fp32 + fp64) / ON_LINE;
        let terms = [active.min(issuing), memory, tensor, fp32, fp64];
        let (power, size) = (terms.iter().sum::<f64>(), (0.15 + fill.unwrap_or(1.0)).min(1.0));
        let deviation = match (known, category) {
            (Some(_), _) => {
                let far = (1.0 - nearest / FAR_FROM_PEAKS).max(0.0);
                // The line is that of full grids. Least is known of a grid that fills half the GPU.
                let partial = fill.map_or(0.0, |fill| (fill * (1.0 - fill)).sqrt());
                let unexplained = UNEXPLAINED * (far * size).hypot(partial);
                Deviation::OfLine((FROM_LINE * (power + IDLE_POWER)).hypot(unexplained))
            }
            (None, Category::Other | Category::Communication) => Deviation::OfUnknown(size),
            _ if fill.is_none() => Deviation::OfUnknown(size),
            (None, _) if category.is_dense() => Deviation::OfLine(1.5 * UNEXPLAINED * size),
            (None, _) => Deviation::OfLine(UNEXPLAINED * size),
        };
        Expected { terms, deviation, from_work: known.is_some() }
    }
}

/// What is expected of each class.
pub(super) fn of_classes(
    trace: &Trace,
    classes: &[(WorkClass, Usage)],
    fills: &GridFills,
    rates: &WorkRates,
) -> Result<Vec<Expected>> {
    let strings = trace.strings();
    let rates: HashMap<(StrId, Option<u32>), PeakShares> = (rates.iter())
        .filter_map(|(name, size, shares)| Some(((strings.find(name)?, *size), *shares)))
        .collect();
    let mut categories = ByName::default();
    let expected = |(class, usage): &(WorkClass, Usage)| {
        if !class.is_kernel() && ![word::D2D, word::SET].contains(&class.name) {
            let (terms, deviation) = ([TRANSFER, 0.0, 0.0, 0.0, 0.0], Deviation::OfUnknown(0.3));
            return Ok(Expected { terms, deviation, from_work: false });
        }
        let category = match categories.get(class.name) {
            _ if !class.is_kernel() => Category::Copy,
            Some(&known) => known,
            None => {
                let sample = model::sample(trace, class.device().0)?;
                *categories.get_or(class.name, || sample.category(class.name, strings))
            }
        };
        // One operator's launches may fall on both sides of the edge between two sizes.
        let sizes = [0, -1, 1].map(|step| Some(class.size().saturating_add_signed(step)));
        let known = sizes.into_iter().chain([None]).find_map(|at| rates.get(&(class.name, at)));
        let seconds = usage.seconds();
        let fill = fills.get(&(class.name, class.size())).copied();
        let steady = seconds / (seconds + RAMP_S * usage.count.max(1) as f64);
        // Kernels that overlap may add their powers, or take turns on the SMs: expect between.
        let room = if seconds > 0.0 { (usage.share() / seconds).sqrt() } else { 1.0 };
        Ok(Expected::new(category, known.copied(), fill, steady * room))
    };
    classes.iter().map(expected).collect()
}
