//! A launch that has the GPU to itself.

use gpuscope_format::schema::kernels;
use gpuscope_format::word;

use super::launch::Launch;
use super::metrics::DURATION;
use super::plan::Plan;
use super::reading::{self, Reading};
use super::samples::Purpose;
use super::{PATIENCE, state};
use crate::nvidia::cupti::Cupti;
use crate::nvidia::driver;
use crate::nvidia::profiler::{Failure, Profiler};
use crate::runtime::dynamic::fetch;
use crate::runtime::{log, os, queue};

/// CUPTI reports no fewer for the kernel's other launches.
const LEAST_REGISTERS: i64 = 16;
const OWN_STREAM: usize = 2;
const SHARED_SIZE_BYTES: i32 = 1;
const NUM_REGS: i32 = 4;
const PREFERRED_SHARED_MEMORY_CARVEOUT: i32 = 9;

pub struct ExclusiveLaunch {
    profiler: &'static Profiler,
    launch: Launch,
    plan: &'static Plan,
    device: i32,
    start_ns: i64,
    /// `None` in a trial.
    measuring: Option<(usize, Reading)>,
}

fn plan_for(profiler: &'static Profiler, context: usize) -> Result<(i32, &'static Plan), Failure> {
    let mut device = 0;
    // SAFETY: the pointer is writable.
    reading::checked("cuCtxGetDevice", unsafe { profiler.driver.cuCtxGetDevice(&mut device) })?;
    let known = state().plans.get(&device).copied();
    let plan = match known {
        Some(plan) => plan,
        None => Box::leak(Box::new(Plan::new(profiler, context, device)?)),
    };
    state().plans.insert(device, plan);
    Ok((device, plan))
}

impl ExclusiveLaunch {
    /// `None` if the GPU is not free.
    pub fn begin(
        profiler: &'static Profiler,
        launch: Launch,
        purpose: Purpose,
    ) -> Result<Option<ExclusiveLaunch>, Failure> {
        // A capture that began before the recording did has not been counted.
        let stream =
            if launch.per_thread && launch.stream == 0 { OWN_STREAM } else { launch.stream };
        // SAFETY: the pointer is writable, and the driver checks the stream.
        if fetch(|status| unsafe { profiler.driver.cuStreamIsCapturing(stream, status) }) != Some(0)
        {
            return Ok(None);
        }
        let (device, plan) = plan_for(profiler, launch.context)?;
        if !reading::drain(profiler, launch.context, PATIENCE)? {
            return Ok(None);
        }
        let measuring = match purpose {
            Purpose::Trial => None,
            Purpose::Pass { sample, pass } => {
                let reading = Reading::start(profiler, launch.context, plan.pass(pass)?)?;
                state().refusals = 0;
                Some((sample, reading))
            }
        };
        Ok(Some(ExclusiveLaunch {
            profiler,
            launch,
            plan,
            device,
            start_ns: os::now_ns(),
            measuring,
        }))
    }

    pub fn end(mut self, launched: bool) {
        let ended = reading::drain(self.profiler, self.launch.context, PATIENCE);
        let Some((sample, reading)) = self.measuring.take() else {
            return match ended {
                Ok(_) if !launched => {}
                Ok(ended) => state().samples.tried(&self.launch, ended),
                Err(failure) => state().fail(failure),
            };
        };
        let read = ended.and_then(|_| reading.finish()).unwrap_or_else(|failure| {
            state().fail(failure);
            None
        });
        let read = read.filter(|_| launched);
        let own_ns = read.iter().flatten().find(|(name, _)| *name == DURATION).map(|read| read.1);
        let first_ns = state().samples.add(&self.launch, sample, self.plan, self.device, read);
        match own_ns.or(first_ns).filter(|ns| ns.is_finite()) {
            _ if !launched => {}
            Some(duration_ns) => self.write_kernel(duration_ns as i64),
            None => {
                let message = "kernels have no times, as their counters could not be read";
                log::note(word::WARNING, "untimed-work", 1, message.into());
            }
        }
    }

    /// Writes the row that CUPTI would have, had it been tracing.
    fn write_kernel(&self, duration_ns: i64) {
        let ExclusiveLaunch { profiler, launch, device, start_ns, .. } = self;
        let (driver, function) = (profiler.driver, launch.function);
        // SAFETY: the pointers are writable. The driver takes either kind of handle in a launch,
        // and refuses the wrong kind here.
        let attribute = |which| unsafe {
            fetch(|value| driver.cuFuncGetAttribute(value, which, function))
                .or_else(|| {
                    fetch(|value| driver.cuKernelGetAttribute(value, which, function, *device))
                })
                .map(i64::from)
        };
        // SAFETY: the pointer is writable, and the job has just used the stream.
        let stream = fetch(|id| unsafe {
            let per_thread = launch.per_thread.into();
            profiler.cupti.api.cuptiGetStreamIdEx(launch.context, launch.stream, per_thread, id)
        });
        let [grid_x, grid_y, grid_z, block_x, block_y, block_z, dynamic_bytes] =
            launch.shape.map(|size| Some(i64::from(size)));
        let row = kernels::Row {
            start_ns: *start_ns,
            end_ns: start_ns + duration_ns,
            device: Some((*device).into()),
            stream: stream.map(i64::from),
            correlation: Some(launch.correlation.into()),
            grid_x,
            grid_y,
            grid_z,
            block_x,
            block_y,
            block_z,
            registers: attribute(NUM_REGS).map(|count| count.max(LEAST_REGISTERS)),
            shared_memory_bytes: attribute(SHARED_SIZE_BYTES)
                .zip(dynamic_bytes)
                .map(|(a, b)| a + b),
            carveout_pct: attribute(PREFERRED_SHARED_MEMORY_CARVEOUT).filter(|&share| share >= 0),
            ..Default::default()
        };
        driver::mark_used(*device as u32);
        let name = launch.name().into_owned();
        queue::submit(name.len(), move |out| {
            let name = out.intern(&name);
            out.push(kernels::Row { name, ..row });
        });
    }
}

/// Whether counters can be read here. It makes a context, so it needs a process of its own.
pub fn probe(cupti: &'static Cupti) -> Result<String, String> {
    let profiler = Profiler::load(cupti)?;
    let attempt = || {
        let (driver, mut context) = (profiler.driver, 0);
        // SAFETY: the pointer is writable.
        unsafe {
            let status = driver.cuDevicePrimaryCtxRetain(&mut context, 0);
            reading::checked("cuDevicePrimaryCtxRetain", status)?;
            driver.cuCtxSetCurrent(context);
        }
        let (_, plan) = plan_for(profiler, context)?;
        Reading::start(profiler, context, plan.pass(0)?)?;
        Ok(format!("{} metrics in {} passes", plan.metrics.len(), plan.passes.len()))
    };
    attempt().map_err(|failure| profiler.explain(failure))
}
