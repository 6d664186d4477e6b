//! Shares the metrics that a chip has among passes, each of which one launch can measure.

use std::ffi::c_char;
use std::slice;

use super::metrics::{GROUPS, Group, Metric, Name};
use crate::nvidia::profiler::{self, Failure, INSUFFICIENT_PRIVILEGES, Params, Profiler};

/// CUPTI's knowledge of one chip, with the metrics that have been added to it.
struct Host {
    profiler: &'static Profiler,
    object: usize,
}

impl Drop for Host {
    fn drop(&mut self) {
        let params = profiler::HostDeinitialize { pHostObject: self.object, ..Default::default() };
        // SAFETY: the object is CUPTI's, and this is its last use.
        unsafe { self.profiler.call(params).ok() };
    }
}

pub struct Pass {
    pub group: &'static Group,
    pub names: Vec<Name>,
    pub config: Vec<u8>,
    host: Host,
}

pub fn pointers(names: &[Name]) -> Vec<*const c_char> {
    names.iter().map(|name| name.as_ptr()).collect()
}

impl Pass {
    /// The value of each of `names` in the first range of a counter data image.
    pub fn evaluate(&self, data: &[u8]) -> Result<Vec<(Name, f64)>, Failure> {
        let (names, mut values) = (pointers(&self.names), vec![f64::NAN; self.names.len()]);
        // SAFETY: each pointer comes with its length, and outlives the call.
        unsafe {
            self.host.profiler.call(profiler::Evaluate {
                pHostObject: self.host.object,
                pCounterDataImage: data.as_ptr() as usize,
                counterDataImageSize: data.len(),
                ppMetricNames: names.as_ptr() as usize,
                numMetrics: names.len(),
                pMetricValues: values.as_mut_ptr() as usize,
                ..Default::default()
            })?;
        }
        Ok(self.names.iter().copied().zip(values).collect())
    }
}

pub struct Plan {
    pub passes: Vec<Pass>,
    /// The metrics that this chip can give, each with what is read to add up to it.
    pub metrics: Vec<(&'static Metric, &'static [Name])>,
}

impl Plan {
    pub fn new(profiler: &'static Profiler, context: usize, device: i32) -> Result<Plan, Failure> {
        let chip = Chip::new(profiler, context, device)?;
        let mut plan = Plan { passes: Vec::new(), metrics: Vec::new() };
        for group in &GROUPS {
            for metric in group.metrics {
                for parts in [slice::from_ref(&metric.name), metric.parts] {
                    if plan.place(&chip, group, parts)? {
                        plan.metrics.push((metric, parts));
                        break;
                    }
                }
            }
        }
        Ok(plan)
    }

    /// It fails if this CUPTI knows none of the chip's metrics.
    pub fn pass(&self, index: usize) -> Result<&Pass, Failure> {
        self.passes
            .get(index)
            .ok_or(Failure(profiler::AddMetrics::FUNCTION, profiler::NOT_SUPPORTED))
    }

    /// Puts each part in the first pass that has room for it, or else none of them anywhere.
    fn place(
        &mut self,
        chip: &Chip,
        group: &'static Group,
        parts: &[Name],
    ) -> Result<bool, Failure> {
        let always: Vec<_> = group.checks.iter().map(|check| check.now).collect();
        let mut alone = Vec::new();
        for &part in parts {
            match chip.pass(group, &always, part)? {
                Some(pass) => alone.push((part, pass)),
                None => return Ok(false),
            }
        }
        'parts: for (part, own) in alone {
            for pass in self.passes.iter_mut().filter(|pass| pass.group.kind == group.kind) {
                if let Some(fuller) = chip.pass(group, &pass.names, part)? {
                    *pass = fuller;
                    continue 'parts;
                }
            }
            self.passes.push(own);
        }
        Ok(!parts.is_empty())
    }
}

struct Chip {
    profiler: &'static Profiler,
    /// A static string of CUPTI's.
    name: usize,
    /// Which counters this GPU lets us use, if it says.
    available: Option<Vec<u8>>,
}

impl Chip {
    fn new(profiler: &'static Profiler, context: usize, device: i32) -> Result<Chip, Failure> {
        let ask = |size, image| {
            let params = profiler::GetCounterAvailability {
                ctx: context,
                counterAvailabilityImageSize: size,
                pCounterAvailabilityImage: image,
                ..Default::default()
            };
            // SAFETY: the image is null, or has that size.
            unsafe { profiler.call(params) }
        };
        let index = profiler::GetChipName { deviceIndex: device as usize, ..Default::default() };
        // SAFETY: neither takes a pointer.
        let name = unsafe {
            profiler.call(profiler::Initialize::default())?;
            profiler.call(index)?.pChipName
        };
        let available = ask(0, 0).and_then(|asked| {
            let mut image = vec![0; asked.counterAvailabilityImageSize];
            ask(image.len(), image.as_mut_ptr() as usize).map(|_| image)
        });
        match available {
            Err(refusal @ Failure(_, INSUFFICIENT_PRIVILEGES)) => Err(refusal),
            _ => Ok(Chip { profiler, name, available: available.ok() }),
        }
    }

    /// `None` if the chip lacks one of the metrics, or needs more than one launch for them.
    fn pass(
        &self,
        group: &'static Group,
        names: &[Name],
        more: Name,
    ) -> Result<Option<Pass>, Failure> {
        let mut names = names.to_vec();
        if !names.contains(&more) {
            names.push(more);
        }
        let (profiler, listed) = (self.profiler, pointers(&names));
        // SAFETY: each pointer comes with its length, and outlives the call.
        unsafe {
            let made = profiler.call(profiler::HostInitialize {
                pChipName: self.name,
                pCounterAvailabilityImage: self
                    .available
                    .as_ref()
                    .map_or(0, |a| a.as_ptr() as usize),
                ..Default::default()
            })?;
            let host = Host { profiler, object: made.pHostObject };
            let configured = || -> Result<_, Failure> {
                profiler.call(profiler::AddMetrics {
                    pHostObject: host.object,
                    ppMetricNames: listed.as_ptr() as usize,
                    numMetrics: listed.len(),
                    ..Default::default()
                })?;
                let size =
                    profiler::GetConfigSize { pHostObject: host.object, ..Default::default() };
                let mut config = vec![0; profiler.call(size)?.configImageSize];
                profiler.call(profiler::GetConfig {
                    pHostObject: host.object,
                    configImageSize: config.len(),
                    pConfigImage: config.as_mut_ptr() as usize,
                    ..Default::default()
                })?;
                let needs = profiler.call(profiler::GetPasses {
                    configImageSize: config.len(),
                    pConfigImage: config.as_mut_ptr() as usize,
                    ..Default::default()
                })?;
                Ok((needs.numOfPasses == 1).then_some(config))
            };
            Ok(configured().ok().flatten().map(|config| Pass { group, names, config, host }))
        }
    }
}
