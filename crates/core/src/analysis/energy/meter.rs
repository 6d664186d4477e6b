//! Makes one energy meter from whichever power sensors a board has, and finds their faults.

use gpuscope_format::{StrId, word};

use super::fit::Response;
use super::sensors::{POWER, Sensors};
use super::series::{MinMeanMax, Series};

/// A sensor that gives one value this many times in a row may be stuck.
const STUCK_READINGS: usize = 20;
/// A sensor that never changes is stuck after this long.
const ALWAYS_STUCK_S: f64 = 2.0;
/// One that also changes is stuck after this long on one value.
const FROZEN_S: f64 = 30.0;
/// An idle board can keep one whole number of watts for long.
const FROZEN_WHOLE_WATTS_S: f64 = 600.0;
/// A counter that rises faster than this has jumped.
const MOST_WATTS: f64 = 1e5;
/// A counter is read late by some milliseconds, so shorter steps say little about power.
const SHORTEST_STEP_S: f64 = 0.08;

/// The counter advances this often, so the time of a value is uncertain by as much.
const COUNTER_TICK_S: f64 = 0.1;
/// Over less than this, that uncertainty outweighs what the counter adds to the power readings.
const COUNTER_RESOLUTION_S: f64 = 5.0 * COUNTER_TICK_S;
/// Sensors whose energies differ by more than this share disagree.
const TOLERANCE: f64 = 0.1;

/// Samples this many intervals apart have lost some between them, as when NVML's ring overflows.
const LOST_INTERVALS: f64 = 5.0;

/// Something wrong with the sensors: a diagnostic's severity, code and message.
pub(crate) type Fault = (StrId, &'static str, String);

/// What a sensor reported, and for a counter, the time since its previous value.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reading {
    pub time: f64,
    pub covers: f64,
    pub watts: f64,
}

#[derive(Debug)]
pub(crate) struct Meter {
    /// The sensor that follows the load best, and its readings in watts.
    pub sensor: StrId,
    pub power: Series,
    /// The usual time between its readings.
    pub interval: f64,
    /// The first and last time that the sensor behind the totals was read.
    pub span: (f64, f64),
    /// Joules so far, by the board's own counter.
    counter: Series,
    /// The counter's joules for each joule under `power`.
    scale: f64,
    /// Joules so far that the counter saw, beyond the line drawn across missing samples.
    unsampled: Series,
    /// Long spans with no reading.
    holes: Vec<(f64, f64)>,
}

fn name(sensor: StrId) -> &'static str {
    word::ALL[sensor.0 as usize]
}

/// Takes out the spans in which a sensor was stuck.
fn drop_stuck(sensor: StrId, series: &mut Series, faults: &mut Vec<Fault>) {
    let everything = series.0.len();
    let (mut kept, mut next) = (vec![true; everything], 0);
    let (mut stuck_s, mut stuck_at) = (0.0, 0.0);
    for run in series.0.chunk_by(|a, b| a.1 == b.1) {
        let (seconds, value) = (run[run.len() - 1].0 - run[0].0, run[0].1);
        let limit = match (run.len() == everything, value.fract() == 0.0) {
            (true, _) => ALWAYS_STUCK_S,
            (false, true) if sensor != word::ENERGY_J => FROZEN_WHOLE_WATTS_S,
            (false, _) => FROZEN_S,
        };
        let dead = run.len() == everything && everything > 1 && sensor == word::ENERGY_J;
        if dead || (run.len() >= STUCK_READINGS && seconds >= limit) {
            (stuck_s, stuck_at) = (stuck_s + seconds, value);
            kept[next + usize::from(run.len() < everything)..next + run.len()].fill(false);
        }
        next += run.len();
    }
    if stuck_s > 0.0 {
        let message = format!(
            "{} was stuck at {stuck_at} for {stuck_s:.1} s, and those readings were not used",
            name(sensor)
        );
        faults.push((word::WARNING, "sensor-stuck", message));
    }
    // In place: a day of samples is the largest thing that this analysis holds.
    let mut kept = kept.into_iter();
    series.0.retain(|_| kept.next() == Some(true));
}

/// A counter from zero that only rises. Across a reset it goes on at its previous rate.
fn steady_counter(raw: Series, faults: &mut Vec<Fault>) -> Series {
    let Series(mut points) = raw;
    // Polling outruns the counter, and a value belongs to the time it was first seen.
    points.dedup_by_key(|point| point.1);
    let (mut joules, mut watts, mut jumps) = (0.0, 0.0, 0);
    let mut steady: Vec<_> = points.first().map(|first| (first.0, 0.0)).into_iter().collect();
    for pair in points.windows(2) {
        let (seconds, rise) = (pair[1].0 - pair[0].0, pair[1].1 - pair[0].1);
        if rise < 0.0 || rise > MOST_WATTS * seconds.max(1.0) {
            jumps += 1;
        } else {
            watts = rise / seconds;
        }
        joules += watts * seconds;
        steady.push((pair[1].0, joules));
    }
    if jumps > 0 {
        let message = format!("energy_j was reset or jumped {jumps} times, which was bridged");
        faults.push((word::WARNING, "counter-reset", message));
    }
    Series(steady)
}

/// The mean power over each step of a counter, at the step's end.
fn counter_power(counter: &Series) -> Series {
    let mut points = counter.0.clone();
    points.dedup_by(|next, kept| next.0 - kept.0 < SHORTEST_STEP_S);
    if points.len() < 2 {
        points.clone_from(&counter.0);
    }
    let step = |pair: &[(f64, f64)]| (pair[1].0, (pair[1].1 - pair[0].1) / (pair[1].0 - pair[0].0));
    let mut power: Vec<_> = points.windows(2).map(step).collect();
    if let Some(&(_, watts)) = power.first() {
        power.insert(0, (points[0].0, watts));
    }
    Series(power)
}

/// Successive steps of the counter in which samples are missing.
struct SampleGap {
    step: (f64, f64),
    /// From the first moment in it without samples to the last.
    missing: (f64, f64),
}

/// Joins each gap to the one just before it, where `short` holds for their missing seconds.
fn join_gaps(gaps: &mut Vec<SampleGap>, short: impl Fn(f64, f64) -> bool) {
    gaps.dedup_by(|next, kept| {
        let [before, after] = [kept.missing, next.missing].map(|(from, to)| to - from);
        let join = kept.step.1 == next.step.0 && short(before, after);
        if join {
            (kept.step.1, kept.missing.1) = (next.step.1, next.missing.1);
        }
        join
    });
}

/// The gaps that are long enough for the counter to measure. A line bridges the others better.
fn sample_gaps(counter: &Series, samples: &Series, interval: f64) -> Vec<SampleGap> {
    let times = || samples.0.iter().map(|point| point.0);
    let pairs = [f64::MIN].into_iter().chain(times()).zip(times().chain([f64::MAX]));
    let gaps: Vec<_> = pairs.filter(|(from, to)| to - from > LOST_INTERVALS * interval).collect();
    let sample_gap = |pair: &[(f64, f64)]| {
        let step = (pair[0].0, pair[1].0);
        let later = &gaps[gaps.partition_point(|gap| gap.1 <= step.0)..];
        let inside = &later[..later.partition_point(|gap| gap.0 < step.1)];
        Some(SampleGap {
            step,
            missing: (inside.first()?.0.max(step.0), inside.last()?.1.min(step.1)),
        })
    };
    let mut gaps = counter.0.windows(2).filter_map(sample_gap).collect();
    join_gaps(&mut gaps, |before, _| before < COUNTER_RESOLUTION_S);
    join_gaps(&mut gaps, |_, after| after < COUNTER_RESOLUTION_S);
    gaps.retain(|gap| gap.missing.1 - gap.missing.0 >= COUNTER_RESOLUTION_S);
    gaps
}

/// A fault if the energy by `source` and that by a power sensor differ, beyond what the sensor's
/// lag and the spacing of its readings explain.
fn compare(
    source: StrId,
    (sensor, power): (StrId, &Series),
    (from, to): (f64, f64),
    (source_j, sensor_j): (f64, f64),
) -> Option<Fault> {
    let memory = Response::usual(sensor).memory() + power.interval()?;
    let lag_error = |end: f64| {
        let near = MinMeanMax::around(power.at(end), power.between(end - memory, end + memory));
        (near.max - near.min) * memory
    };
    let steps = power.between(from, to).windows(2);
    let squares = steps.map(|pair| ((pair[1].1 - pair[0].1) * (pair[1].0 - pair[0].0)).powi(2));
    let explained = lag_error(from)
        + lag_error(to)
        + 2.0 * squares.sum::<f64>().sqrt()
        + 2.0 * COUNTER_TICK_S * power.at(to);
    ((source_j - sensor_j).abs() > explained.max(TOLERANCE * sensor_j)).then(|| {
        let (source, sensor) = (name(source), name(sensor));
        let message = format!(
            "{source} gives {source_j:.0} J where {sensor} gives {sensor_j:.0} J. \
             Totals follow {source}, and may be wrong by as much"
        );
        (word::WARNING, "sensors-disagree", message)
    })
}

impl Meter {
    /// Gives `None` if no sensor is usable.
    pub fn new(sensors: &mut Sensors, faults: &mut Vec<Fault>) -> Option<Meter> {
        let mut all = POWER.map(|sensor| {
            let mut series = sensors.take(sensor);
            drop_stuck(sensor, &mut series, faults);
            series
        });
        // A sensor that gave out early would hide the rest of the run.
        let longest = all.iter().map(Series::seconds).fold(0.0, f64::max);
        for series in &mut all {
            if series.seconds() <= longest / 2.0 {
                series.0.clear();
            }
        }
        let [samples, counter, instant, average] = all;
        let mut counter = steady_counter(counter, faults);
        if counter.0.len() < 2 {
            counter.0.clear();
        }
        let coarse = samples.0.len() < 2 && instant.0.len() < 2;
        let mut others = vec![
            (word::POWER_SAMPLE_W, samples),
            (word::POWER_INSTANT_W, instant),
            (word::ENERGY_J, if coarse { counter_power(&counter) } else { Series::default() }),
            (word::POWER_AVERAGE_W, average),
        ];
        others.retain(|(_, series)| series.0.len() > 1);
        let (sensor, power) = (!others.is_empty()).then(|| others.remove(0))?;
        let (interval, read) = (power.interval()?, power.span()?);

        let sample_gaps = match sensor {
            word::POWER_SAMPLE_W => sample_gaps(&counter, &power, interval),
            _ => Vec::new(),
        };
        let rise = |(from, to)| counter.at(to) - counter.at(from);
        let area = |(from, to)| power.integral(from, to);
        let (mut scale, mut disagreement) = (1.0, None);
        if let Some((first, last)) = counter.span().filter(|_| sensor != word::ENERGY_J) {
            let (from, to) = (first.max(read.0), last.min(read.1));
            // Only where there are both can the two be compared.
            let both = |measure: &dyn Fn((f64, f64)) -> f64| {
                let cut = sample_gaps
                    .iter()
                    .map(|sample_gap| (sample_gap.step.0.max(from), sample_gap.step.1.min(to)));
                measure((from, to)) - cut.filter(|(from, to)| from < to).map(measure).sum::<f64>()
            };
            let (ratio, seconds) = (both(&rise) / both(&area), both(&|(from, to)| to - from));
            if seconds >= 1.0 && ratio.is_normal() {
                scale = ratio;
                let joules = (both(&rise), both(&area));
                disagreement = compare(word::ENERGY_J, (sensor, &power), (from, to), joules);
            }
        }
        let (mut unsampled, mut so_far) = (Series::default(), 0.0);
        for SampleGap { step, missing } in sample_gaps {
            unsampled.0.push((missing.0, so_far));
            so_far += (rise(step) - scale * area(step)).max(-scale * area(missing));
            unsampled.0.push((missing.1, so_far));
        }
        let gaps = power.0.windows(2).map(|pair| (pair[0].0, pair[1].0));
        let hole =
            |&(from, to): &(f64, f64)| counter.0.is_empty() && to - from > 3.0 + 10.0 * interval;
        let holes: Vec<_> = gaps.filter(hole).collect();
        if let Some(seconds) = holes.iter().map(|(from, to)| to - from).reduce(|a, b| a + b) {
            let message = format!("power has no readings for {seconds:.1} s, which were estimated");
            faults.push((word::WARNING, "sensor-gap", message));
        }
        let span = counter.span().unwrap_or(read);
        let source = if counter.0.is_empty() { sensor } else { word::ENERGY_J };
        let meter = Meter { sensor, power, interval, span, counter, scale, unsampled, holes };
        faults.extend(disagreement.or_else(|| {
            others.iter().find_map(|(other, series)| {
                let (first, last) = series.span()?;
                let (from, to) = (first.max(span.0), last.min(span.1));
                let joules = || (meter.joules(from, to), series.integral(from, to));
                let comparable = to - from >= 1.0 && meter.covers(from, to, 0.0);
                comparable.then(|| compare(source, (*other, series), (from, to), joules()))?
            })
        }));
        Some(meter)
    }

    /// The energy that the sensors show between two times, with no allowance for their lag.
    pub fn joules(&self, from: f64, to: f64) -> f64 {
        let under = |from, to| self.scale * self.power.integral(from, to);
        let (first, last) = (from.max(self.span.0), to.min(self.span.1));
        if !self.unsampled.0.is_empty() {
            return (under(from, to) + self.unsampled.at(to) - self.unsampled.at(from)).max(0.0);
        }
        // The samples place energy in time better than the counter.
        if self.sensor == word::POWER_SAMPLE_W || self.counter.0.is_empty() || first >= last {
            return under(from, to);
        }
        under(from, first) + self.counter.at(last) - self.counter.at(first) + under(last, to)
    }

    /// The lowest and highest reading between two times, and the mean power.
    pub fn spread(&self, from: f64, to: f64) -> MinMeanMax {
        let mean = match to - from {
            ..=0.0 => self.power.at(to),
            seconds if seconds < COUNTER_RESOLUTION_S && self.unsampled.0.is_empty() => {
                self.scale * self.power.integral(from, to) / seconds
            }
            seconds => self.joules(from, to) / seconds,
        };
        MinMeanMax::around(mean, self.power.between(from, to))
    }

    /// The first and last time that any of its sensors was read.
    pub fn reach(&self) -> (f64, f64) {
        let (first, last) = self.power.span().unwrap_or(self.span);
        (first.min(self.span.0), last.max(self.span.1))
    }

    /// Whether there are readings throughout, but for `slack` seconds at the ends.
    pub fn covers(&self, from: f64, to: f64, slack: f64) -> bool {
        let (first, last) = self.reach();
        first - slack <= from
            && to <= last + slack
            && !self.holes.iter().any(|hole| hole.0 < to && from < hole.1)
    }

    /// The new values between two times: a log repeats each until the sensor has the next.
    pub fn readings(&self, from: f64, to: f64) -> Vec<Reading> {
        let (polled, counted) =
            (self.sensor != word::POWER_SAMPLE_W, self.sensor == word::ENERGY_J);
        let mut readings: Vec<Reading> = Vec::new();
        for pair in self.power.between(from, to).windows(2) {
            let (time, watts) = pair[1];
            let since = time - readings.last().map_or(from, |last| last.time);
            if !polled || counted || watts != pair[0].1 || since > 0.25 {
                let covers = if counted { time - pair[0].0 } else { 0.0 };
                readings.push(Reading { time, covers, watts });
            }
        }
        readings
    }
}
