//! Which launches are measured, and how their passes are put together.
//!
//! A sample is all the metrics of one kernel. Its passes are successive launches of one shape.

use foldhash::HashMap;
use gpuscope_format::schema::counters;

use super::launch::{Launch, Shape};
use super::metrics::{DURATION, HALF_ON_TENSOR, Kind, Name, SameWorkCheck, TENSOR_CYCLES};
use super::plan::Plan;
use crate::runtime::queue;

/// How many shapes of a kernel get a sample, and how many others are remembered in case they recur.
const SHAPES: usize = 3;
const REMEMBERED: usize = 32;
/// A longer kernel would take minutes once it is patched.
const LONGEST_PATCHED_NS: f64 = 250e6;

fn blocks(shape: Shape) -> f64 {
    shape[..3].iter().copied().map(f64::from).product()
}

fn threads(shape: Shape) -> f64 {
    shape[3..6].iter().copied().map(f64::from).product()
}

/// Why a launch gets the GPU to itself.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// To see that it ends by itself. A launch that is measured returns only when its kernel has
    /// ended, which would be never if the kernel waited for the job's next step.
    Trial,
    Pass {
        sample: usize,
        pass: usize,
    },
}

#[derive(Default)]
struct Sample {
    number: i64,
    shape: Shape,
    /// The next pass.
    pass: usize,
    ended: bool,
    lacking: bool,
    misses: u32,
    values: HashMap<Name, f64>,
}

#[derive(Default)]
struct Kernel {
    /// The outcome of its trial.
    ends: Option<bool>,
    seen: Vec<Shape>,
    samples: Vec<Sample>,
}

#[derive(Default)]
pub struct Samples {
    /// By context and name.
    kernels: HashMap<usize, HashMap<Box<[u8]>, Kernel>>,
    count: i64,
}

impl Kernel {
    fn wants(&mut self, shape: Shape) -> bool {
        let size = |shape| blocks(shape) * threads(shape);
        // A job's first launches are often its smallest, and its largest matter most.
        if self.samples.iter().all(|sample| size(shape) > 2.0 * size(sample.shape)) {
            return true;
        }
        if self.samples.len() >= SHAPES || self.samples.iter().any(|sample| sample.shape == shape) {
            return false;
        }
        let recurs = self.seen.contains(&shape);
        self.seen.insert(0, shape);
        self.seen.truncate(REMEMBERED);
        recurs
    }
}

impl Samples {
    fn kernel(&mut self, launch: &Launch) -> &mut Kernel {
        let kernels = self.kernels.entry(launch.context).or_default();
        if !kernels.contains_key(launch.symbol()) {
            kernels.insert(launch.symbol().into(), Kernel::default());
        }
        kernels.get_mut(launch.symbol()).expect("it was just added")
    }

    pub fn choose(&mut self, launch: &Launch, needs_trial: bool) -> Option<Purpose> {
        let (number, shape) = (self.count, launch.shape);
        let kernel = self.kernel(launch);
        match kernel.ends {
            None if needs_trial && kernel.samples.is_empty() => return Some(Purpose::Trial),
            Some(false) => return None,
            _ => {}
        }
        if let Some(sample) = kernel.samples.iter().position(|s| !s.ended && s.shape == shape) {
            return Some(Purpose::Pass { sample, pass: kernel.samples[sample].pass });
        }
        let sample = kernel.wants(shape).then_some(kernel.samples.len())?;
        kernel.samples.push(Sample { number, shape, ..Sample::default() });
        self.count += 1;
        Some(Purpose::Pass { sample, pass: 0 })
    }

    pub fn tried(&mut self, launch: &Launch, ended: bool) {
        self.kernel(launch).ends = Some(ended);
    }

    /// Takes what a pass has read, if anything, and writes the metrics that are now known.
    /// Returns how long the sample's first launch ran.
    pub fn add(
        &mut self,
        launch: &Launch,
        sample: usize,
        plan: &Plan,
        device: i32,
        read: Option<Vec<(Name, f64)>>,
    ) -> Option<f64> {
        let sample = &mut self.kernel(launch).samples[sample];
        let (is_first, group) = (sample.pass == 0, plan.passes[sample.pass].group);
        let is_same_work = |read: &Vec<(Name, f64)>| {
            let agrees = |check: &SameWorkCheck| {
                let now = read.iter().find(|(name, _)| *name == check.now).map(|read| read.1);
                let both = now.zip(sample.values.get(check.first));
                both.is_some_and(|(now, first)| (now - first).abs() <= check.tolerance * first)
            };
            is_first || group.checks.iter().all(agrees)
        };
        match read.filter(is_same_work) {
            Some(read) => {
                sample.write(launch, plan, device, read);
                (sample.pass, sample.misses) = (sample.pass + 1, 0);
            }
            None if sample.misses + 1 < group.tries => sample.misses += 1,
            None => {
                let rest = plan.passes[sample.pass..].iter();
                sample.pass += rest.take_while(|p| is_first || p.group.kind == group.kind).count();
                (sample.lacking, sample.misses) = (true, 0);
            }
        }
        sample.skip_needless(plan);
        sample.values.get(DURATION).copied()
    }

    /// How many kernels have no whole sample, for each reason.
    pub fn incomplete(&self) -> HashMap<&'static str, i64> {
        let mut counts = HashMap::default();
        for Kernel { ends, samples, .. } in self.kernels.values().flat_map(HashMap::values) {
            let why = if samples.iter().any(|sample| sample.ended && !sample.lacking) {
                continue;
            } else if *ends == Some(false) {
                "kernels have no counters: they run for seconds, or wait for the job's next step"
            } else if samples.iter().any(|sample| sample.lacking || sample.misses > 0) {
                "kernels lack some counters: their launches differ in work, or are too long"
            } else {
                "kernels lack some or all counters: they had too few launches of one shape"
            };
            *counts.entry(why).or_default() += 1;
        }
        counts
    }
}

impl Sample {
    fn skip_needless(&mut self, plan: &Plan) {
        let value = |name| self.values.get(name).copied().unwrap_or_default();
        // Ordinary kernels load constants with an instruction that takes the pipe for two cycles.
        let uses_tensor_cores = value(TENSOR_CYCLES) > 4.0 * value(HALF_ON_TENSOR);
        let is_long = value(DURATION) > LONGEST_PATCHED_NS;
        while let Some(pass) = plan.passes.get(self.pass) {
            match pass.group.kind {
                Kind::Tensor if !uses_tensor_cores => {}
                Kind::Patched if is_long => self.lacking = true,
                _ => return,
            }
            self.pass += 1;
        }
        self.ended = true;
    }

    fn write(&mut self, launch: &Launch, plan: &Plan, device: i32, mut read: Vec<(Name, f64)>) {
        let mut known = Vec::new();
        if self.values.is_empty() {
            known.push((c"launch__grid_size", "", blocks(self.shape)));
            known.push((c"launch__block_size", "", threads(self.shape)));
        }
        read.retain(|(name, _)| !self.values.contains_key(name));
        self.values.extend(read.iter().copied());
        for (metric, parts) in &plan.metrics {
            let sum: Option<f64> = parts.iter().map(|part| self.values.get(part)).sum();
            let is_fresh = read.iter().any(|(name, _)| parts.contains(name));
            known.extend(sum.filter(|_| is_fresh).map(|sum| (metric.name, metric.unit, sum)));
        }
        let (kernel, number, correlation) =
            (launch.name().into_owned(), self.number, launch.correlation);
        queue::submit(kernel.len(), move |out| {
            for (metric, unit, value) in known {
                let row = counters::Row {
                    launch: number,
                    name: out.intern(&kernel),
                    metric: out.intern(&metric.to_string_lossy()),
                    value: value.is_finite().then_some(value),
                    section: None,
                    unit: (!unit.is_empty()).then(|| out.intern(unit)),
                    text: None,
                    device: Some(device.into()),
                    correlation: Some(correlation.into()),
                };
                out.push(row);
            }
        });
    }
}
