//! Divides a board's measured energy among the work that ran on it.

use gpuscope_format::{StrId, word};

use super::boards::{Board, RankDevice, note};
use super::fit::{Fit, FitInput, MeteredBin, Response, fit};
use super::meter::Meter;
use super::metered_bins::MeteredBins;
use super::overlap::WorkClass;
use super::series::{MinMeanMax, Series, TimeOrigin};
use super::usage::{BoardUsage, Usage};
use super::{WorkRates, expected, fit_windows, idle_power};
use crate::model::{is_continuous, windows};
use crate::{Result, Trace, Window};

/// How far the measured energy of a bin may scale what the model gives its work.
const CORRECTION: (f64, f64) = (0.5, 1.5);

/// The work of one class, and its energy if the board has a fit.
#[derive(Clone, Copy, Debug)]
pub(super) struct ClassEnergy {
    pub class: WorkClass,
    pub count: i64,
    pub total_ns: i64,
    pub seconds: f64,
    pub share: f64,
    pub joules: f64,
    pub above_idle_j: f64,
    /// The part of `joules` from bins in which the sensors were not read, or made no sense.
    pub unmeasured_j: f64,
}

/// What a board's sensors measured.
#[derive(Clone, Copy, Debug)]
pub(super) struct Totals {
    pub start_ns: i64,
    pub end_ns: i64,
    pub joules: f64,
    pub power: MinMeanMax,
    pub idle_w: Option<f64>,
    pub sensor: StrId,
}

#[derive(Default)]
pub(super) struct BoardEnergy {
    pub users: Vec<RankDevice>,
    pub entries: Vec<ClassEnergy>,
    pub totals: Option<Totals>,
    pub fit: Option<Fit>,
    /// The prior variance of the energy of all the classes that share a column.
    pub pool_variance: f64,
}

pub(super) struct BoardAnalysis<'a> {
    pub trace: &'a Trace,
    pub board: &'a Board,
    pub origin: TimeOrigin,
    pub rates: &'a WorkRates,
}

impl BoardEnergy {
    /// Work whose energy is unknown.
    pub fn unmetered(users: Vec<RankDevice>, classes: &[(WorkClass, Usage)]) -> BoardEnergy {
        let entry = |(class, usage): &(WorkClass, Usage)| ClassEnergy {
            class: *class,
            count: usage.count,
            total_ns: usage.total_ns,
            seconds: usage.seconds(),
            share: usage.share(),
            joules: 0.0,
            above_idle_j: 0.0,
            unmeasured_j: 0.0,
        };
        BoardEnergy {
            users,
            entries: classes.iter().map(entry).collect(),
            ..BoardEnergy::default()
        }
    }

    /// Gives each bin's measured energy to its work and its idle time, in the proportions of
    /// the fit. Returns the energy of all bins, and the seconds with far too much of it.
    fn apportion(
        &mut self,
        classes: &[(WorkClass, Usage)],
        fit: &Fit,
        periods: &[MeteredBin],
    ) -> (f64, f64) {
        let mut expected: Vec<f64> = periods.iter().map(|p| fit.idle_w * (p.to - p.from)).collect();
        for ((_, usage), watts) in classes.iter().zip(&fit.watts) {
            for in_bin in &usage.by_bin {
                let bin = in_bin.bin as usize;
                expected[bin] += watts * fit.gains[bin] * f64::from(in_bin.seconds);
            }
        }
        let ratio = |bin: usize| periods[bin].joules.map(|j| j / expected[bin].max(1e-12));
        for ((entry, (_, usage)), watts) in self.entries.iter_mut().zip(classes).zip(&fit.watts) {
            for in_bin in &usage.by_bin {
                let bin = in_bin.bin as usize;
                let ratio = ratio(bin);
                // Never more than was measured, so that the idle energy stays positive.
                let factor = ratio.map_or(1.0, |ratio| ratio.min(CORRECTION.1));
                let baseline = fit.idle_w * f64::from(in_bin.share);
                let dynamic = watts * fit.gains[bin] * f64::from(in_bin.seconds);
                let joules = factor * (baseline + dynamic);
                entry.joules += joules;
                entry.above_idle_j += (joules - baseline).max(0.0);
                if !ratio.is_some_and(|ratio| (CORRECTION.0..CORRECTION.1).contains(&ratio)) {
                    entry.unmeasured_j += joules;
                }
            }
        }
        let bins = || 0..periods.len();
        let excess = bins().filter(|&bin| ratio(bin).is_some_and(|ratio| ratio > 1.3));
        (
            bins().map(|bin| periods[bin].joules.unwrap_or(expected[bin])).sum(),
            excess.map(|bin| periods[bin].to - periods[bin].from).sum(),
        )
    }
}

impl BoardAnalysis<'_> {
    fn note(&self, severity: StrId, code: &str, message: &str) {
        note(self.trace, severity, self.board.users[0], code, message);
    }

    fn selected(&self) -> (f64, f64) {
        let Window { start_ns, end_ns } = self.trace.window();
        (self.origin.seconds(start_ns), self.origin.seconds(end_ns))
    }

    /// The selected time for which the board has readings.
    fn metered(&self, meter: &Meter) -> (f64, f64) {
        (meter.span.0.max(self.selected().0), meter.span.1.min(self.selected().1))
    }

    fn totals(&self, meter: &Meter, (from, to): (f64, f64), joules: f64) -> Totals {
        let mean = if to > from { joules / (to - from) } else { meter.power.at(to) };
        Totals {
            start_ns: self.origin.nanoseconds(from),
            end_ns: self.origin.nanoseconds(to),
            joules,
            power: MinMeanMax::around(mean, meter.power.between(from, to)),
            idle_w: None,
            sensor: meter.sensor,
        }
    }

    /// The totals of a board on which the trace has no work.
    fn totals_alone(&self, meter: &Meter) -> Option<Totals> {
        let (from, to) = Some(self.metered(meter)).filter(|(from, to)| from < to)?;
        let idle_w =
            idle_power::idle_power(meter, self.board.sensors.get(word::SM_UTILIZATION_PCT));
        Some(Totals { idle_w, ..self.totals(meter, (from, to), meter.joules(from, to)) })
    }

    /// Between a continuous recording's windows, a fit would take the job's power for idle power.
    fn is_traced_throughout(&self, meter: &Meter) -> Result<bool> {
        let (rank, (from, to)) = (self.board.users[0].0, self.metered(meter));
        let holds = |window: &Window| {
            self.origin.seconds(window.start_ns) <= from && to <= self.origin.seconds(window.end_ns)
        };
        if !is_continuous(self.trace, rank)? || windows(self.trace, rank)?.iter().any(holds) {
            return Ok(true);
        }
        let message = "its total is measured, but its kernels have no energy, as most were not \
                       traced. For theirs, select a part of one long window with --from and --to";
        self.note(word::INFO, "energy-untraced", message);
        Ok(false)
    }

    pub fn run(&self, mut usage: Option<BoardUsage>) -> Result<BoardEnergy> {
        let board = self.board;
        board.note_faults(self.trace);
        let classes = usage.as_ref().map_or(&[][..], |usage| &usage.classes);
        let mut energy = BoardEnergy::unmetered(board.users.clone(), classes);
        let Some(meter) = &board.meter else { return Ok(energy) };
        let is_traced = self.is_traced_throughout(meter)?;
        let Some(usage) = usage.as_mut().filter(|_| is_traced) else {
            return Ok(BoardEnergy { totals: self.totals_alone(meter), ..energy });
        };
        // A bin must be long compared with the sensor's response time.
        usage.widen_bins(8.0 * (Response::usual(meter.sensor).memory() + meter.interval));
        let BoardUsage { bins, classes, .. } = &*usage;
        let limit_w =
            board.facts.and_then(|row| row.power_limit_w).filter(|w| (1.0..1e5).contains(w));
        let Some(metered_bins) =
            MeteredBins::new(meter, limit_w, bins, self.origin, self.selected())
        else {
            let message = "its power readings and its work are from different times, so the work \
                           has no energy. For a power log, check --timezone";
            self.note(word::WARNING, "power-elsewhere", message);
            return Ok(energy);
        };

        let work = (self.origin.seconds(bins.start_ns), self.origin.seconds(bins.end_ns));
        if self.shows_no_use(meter, &energy, work) {
            let message = "its readings show 0% utilization throughout its work, so they are \
                           another GPU's, and the work has no energy";
            self.note(word::WARNING, "power-elsewhere", message);
            return Ok(energy);
        }

        let [start_ns, end_ns] =
            [metered_bins.known.0, metered_bins.known.1].map(|time| self.origin.nanoseconds(time));
        let known = Window { start_ns, end_ns };
        let windows = fit_windows::choose(self.trace, usage, known)?;
        let fills = fit_windows::fills(self.trace, board, &windows)?;

        let input = FitInput {
            meter,
            clock: board.sensors.get(word::SM_CLOCK_MHZ),
            limit_w,
            classes,
            expected: &expected::of_classes(self.trace, classes, &fills, self.rates)?,
            fit_windows: &fit_windows::read(self.trace, usage, &windows, self.origin)?,
            periods: &metered_bins.periods,
        };
        let fit = fit(&input, self.trace.control())?;
        let (inside_j, excess_s) = energy.apportion(classes, &fit, &metered_bins.periods);

        let metered = self.metered(meter);
        let mut span = (metered.0.min(work.0), metered.1.max(work.1));
        if self.busy_outside(meter, &fit, span, metered_bins.span())? {
            span = metered_bins.span();
        }
        let (first, last) = metered_bins.span();
        let outside_j =
            metered_bins.joules(meter, span.0, first) + metered_bins.joules(meter, last, span.1);
        let work_j: f64 = energy.entries.iter().map(|entry| entry.joules).sum();
        let totals = self.totals(meter, span, (inside_j + outside_j).max(work_j));
        energy.totals = Some(Totals { idle_w: Some(fit.idle_w), ..totals });
        self.note_anomalies(&energy, &fit, &metered_bins.periods, excess_s);
        Ok(energy.with_fit(fit))
    }

    /// Whether utilization read zero, and power stayed level, through work that kept the GPU busy.
    fn shows_no_use(&self, meter: &Meter, energy: &BoardEnergy, (from, to): (f64, f64)) -> bool {
        let busy_s: f64 =
            energy.entries.iter().filter(|e| e.class.is_kernel()).map(|e| e.share).sum();
        // The reading is a mean over up to a second.
        let read = self.board.sensors.get(word::SM_UTILIZATION_PCT).between(from + 1.0, to);
        let power = meter.spread(meter.span.0, meter.span.1);
        busy_s > 0.2 * (to - from)
            && matches!(read, [first, _, .., last] if last.0 - first.0 > (to - from) / 2.0)
            && read.iter().all(|point| point.1 == 0.0)
            && power.max < 1.2 * power.min
    }

    /// Whether the totals must keep to the work's own time, because the readings go on beyond it
    /// and show work that the trace lacks. That energy is not idle energy.
    fn busy_outside(
        &self,
        meter: &Meter,
        fit: &Fit,
        span: (f64, f64),
        work: (f64, f64),
    ) -> Result<bool> {
        let memory = fit.response.memory() + meter.interval;
        let outside =
            [meter.power.between(span.0, work.0), meter.power.between(work.1 + memory, span.1)];
        let busy_w = meter.spread(work.0, work.1).mean;
        let threshold = (1.5 * fit.idle_w).max((fit.idle_w + busy_w) / 2.0);
        let readings =
            outside.iter().copied().flatten().filter(|point| point.1 > threshold).count();
        if (readings as f64 * meter.interval) < (0.02 * (work.1 - work.0)).max(0.25) {
            return Ok(false);
        }
        // Our own recordings have all the process's work, so this is another's.
        let rank = self.board.users[0].0;
        let own = |(of, row): &(i64, gpuscope_format::schema::metadata::Row)| {
            *of == rank && row.value.is_some_and(|id| self.trace.strings().get(id) == "gpuscope")
        };
        let recorded = self.trace.metadata("source")?.iter().any(own);
        if recorded {
            let message = "it drew power before or after the recorded work, as if something else \
                           used it. That energy is counted as idle";
            self.note(word::WARNING, "foreign-load", message);
        } else {
            let message = "the power readings show work outside the trace, so the energy totals \
                           keep to the trace's own time";
            self.note(word::INFO, "power-outlasts-trace", message);
        }
        Ok(!recorded)
    }

    fn note_anomalies(
        &self,
        energy: &BoardEnergy,
        fit: &Fit,
        periods: &[MeteredBin],
        excess_s: f64,
    ) {
        let board = self.board;
        let length = |period: &MeteredBin| period.to - period.from;
        let unread: f64 = periods.iter().filter(|p| p.joules.is_none()).map(length).sum();
        if unread > 0.0 {
            let message =
                format!("{unread:.1} s have no power readings, and are priced by the fit");
            self.note(word::WARNING, "power-missing", &message);
        }
        let (from, to) = (periods[0].from, periods[periods.len() - 1].to);
        let most = |series: &Series| series.spread_held(from, to).map_or(0.0, |spread| spread.max);
        let others = most(board.sensors.get(word::PROCESS_COUNT)) - board.users.len() as f64;
        let mean_w = energy.totals.map_or(0.0, |totals| totals.power.mean);
        // A polled sensor's readings have no exact times, so they fit worse.
        let sampled = energy.totals.is_some_and(|totals| totals.sensor == word::POWER_SAMPLE_W);
        let usual = if sampled { 0.12 } else { 0.3 };
        // A steady loop can beat against the sensor's own clock, which is no one else's doing.
        let varies = fit.explained_w > 0.05 * mean_w;
        let cause = if others > 0.5 {
            Some(format!("{others:.0} more processes used it than the trace has"))
        } else if excess_s > 0.03 * (to - from) {
            Some(format!("for {excess_s:.0} s it drew far more power than its work explains"))
        } else {
            (to - from > 5.0 && varies && fit.residual_w > usual * mean_w)
                .then(|| "its power does not follow its work".into())
        };
        if let Some(cause) = cause {
            let message = format!(
                "{cause}. The sensors measure the whole board, so its kernels may be charged \
                 with another process's energy"
            );
            self.note(word::WARNING, "foreign-load", &message);
        }
        if board.users.len() > 1 {
            let ranks: Vec<_> = board.users.iter().map(|user| user.0.to_string()).collect();
            let message =
                format!("ranks {} share it, and its idle energy evenly", ranks.join(", "));
            self.note(word::INFO, "shared-gpu", &message);
        }
    }
}
