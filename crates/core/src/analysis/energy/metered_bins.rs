//! The measured energy of each time bin of a board's work.

use super::fit::{AWAKE_S, MeteredBin, Response};
use super::meter::Meter;
use super::series::{TimeOrigin, quantile};
use super::usage::Bins;

/// The readings around a board's work.
pub(super) struct MeteredBins {
    /// All work between these times is in the trace. Outside them, the GPU may have been busy:
    /// a power log often outlasts the trace beside it.
    pub known: (f64, f64),
    pub periods: Vec<MeteredBin>,
    /// How late the sensors show a change of power.
    age: f64,
}

impl MeteredBins {
    /// `selected` is the trace's time window. Gives `None` if no reading comes near the work.
    pub fn new(
        meter: &Meter,
        limit_w: Option<f64>,
        bins: &Bins,
        origin: TimeOrigin,
        selected: (f64, f64),
    ) -> Option<MeteredBins> {
        let response = Response::usual(meter.sensor);
        let (memory, age) = (response.memory() + meter.interval, response.age());
        let slack = memory + meter.interval + 0.25;
        let (start, end) = (origin.seconds(bins.start_ns), origin.seconds(bins.end_ns));
        let (first, last) = meter.reach();
        if first > end + slack || last < start {
            return None;
        }

        let level = |from, to, q| quantile(meter.power.between(from, to).iter().map(|p| p.1), q);
        let busy = level(start, end + memory, 0.9).unwrap_or(0.0);
        let idle = |from, to| {
            level(from, to, 0.95)
                .is_some_and(|w| w < (0.8 * busy).max(0.25 * limit_w.unwrap_or(0.0)))
        };
        let margin = AWAKE_S + memory;
        let (before, after) = ((start - margin).max(selected.0), (end + margin).min(selected.1));
        let known = (
            if idle(before, start) { before } else { start },
            if idle(end + memory, after) { after } else { end },
        );

        // The sensor lags, so the first and last work shows in the idle time around it.
        let edge = |bin: usize| match bin {
            0 => (start - memory).max(known.0),
            _ if bin == bins.count => (end + memory).min(known.1),
            _ => origin.seconds(bins.edge_ns(bin)),
        };
        let period = |bin| {
            let (from, to) = (edge(bin), edge(bin + 1));
            let read = to > from && meter.covers(from, to, slack);
            MeteredBin { from, to, joules: read.then(|| meter.joules(from + age, to + age)) }
        };
        Some(MeteredBins { known, periods: (0..bins.count).map(period).collect(), age })
    }

    /// The first bin's start and the last one's end.
    pub fn span(&self) -> (f64, f64) {
        (self.periods[0].from, self.periods[self.periods.len() - 1].to)
    }

    /// The energy drawn between two times, which is negative if they are in the wrong order.
    pub fn joules(&self, meter: &Meter, from: f64, to: f64) -> f64 {
        (to - from).signum() * meter.joules(from.min(to) + self.age, from.max(to) + self.age)
    }
}
