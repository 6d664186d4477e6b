//! One pass over one launch. The counters are held only for that long, so that the job's other
//! kernels run as they would, and other processes on the GPU can have their turn.

use std::ffi::c_int;
use std::time::Duration;

use super::metrics::Name;
use super::plan::{self, Pass};
use crate::nvidia::cupti::Cupti;
use crate::nvidia::profiler::{self, Failure, Profiler};
use crate::nvidia::records::kind;

pub fn checked(function: &'static str, status: c_int) -> Result<(), Failure> {
    if status == 0 { Ok(()) } else { Err(Failure(function, status)) }
}

pub fn drain(profiler: &Profiler, context: usize, patience: Duration) -> Result<bool, Failure> {
    profiler.driver.wait_for(context, patience).map_err(|it| Failure("cuCtxRecordEvent", it))
}

/// CUPTI times kernels by adding code to them, which would be counted, and which the profiler's
/// own patch would break. So kernels are not traced for as long as this lives.
struct Untraced(&'static Cupti);

impl Untraced {
    fn new(cupti: &'static Cupti) -> Untraced {
        cupti.switch(false, &[kind::CONCURRENT_KERNEL]);
        Untraced(cupti)
    }
}

impl Drop for Untraced {
    fn drop(&mut self) {
        self.0.switch(true, &[kind::CONCURRENT_KERNEL]);
    }
}

pub struct Reading {
    profiler: &'static Profiler,
    pass: &'static Pass,
    object: usize,
    /// CUPTI writes here until it is disabled.
    data: Vec<u8>,
    started: bool,
    _untraced: Untraced,
}

impl Reading {
    /// Measures the next kernel that is launched in `context`, which is current and idle.
    pub fn start(
        profiler: &'static Profiler,
        context: usize,
        pass: &'static Pass,
    ) -> Result<Reading, Failure> {
        // A second range would show that some other kernel came between.
        const RANGES: usize = 2;
        let names = plan::pointers(&pass.names);
        let _untraced = Untraced::new(profiler.cupti);
        // SAFETY: each pointer comes with its length, and lives until the profiler is disabled.
        unsafe {
            let enable = profiler::Enable { ctx: context, ..Default::default() };
            let object = profiler.call(enable)?.pRangeProfilerObject;
            let mut reading =
                Reading { profiler, pass, object, data: Vec::new(), started: false, _untraced };
            let size = profiler.call(profiler::GetDataSize {
                pRangeProfilerObject: object,
                pMetricNames: names.as_ptr() as usize,
                numMetrics: names.len(),
                maxNumOfRanges: RANGES,
                maxNumRangeTreeNodes: RANGES as u32,
                ..Default::default()
            })?;
            reading.data = vec![0; size.counterDataSize];
            profiler.call(profiler::InitializeData {
                pRangeProfilerObject: object,
                counterDataSize: reading.data.len(),
                pCounterData: reading.data.as_mut_ptr() as usize,
                ..Default::default()
            })?;
            profiler.call(profiler::SetConfig {
                pRangeProfilerObject: object,
                configSize: pass.config.len(),
                pConfig: pass.config.as_ptr() as usize,
                counterDataImageSize: reading.data.len(),
                pCounterDataImage: reading.data.as_mut_ptr() as usize,
                range: profiler::AUTO_RANGE,
                replayMode: profiler::USER_REPLAY,
                maxRangesPerPass: RANGES,
                numNestingLevels: 1,
                minNestingLevel: 1,
                targetNestingLevel: 1,
                ..Default::default()
            })?;
            profiler
                .call(profiler::Start { pRangeProfilerObject: object, ..Default::default() })?;
            reading.started = true;
            Ok(reading)
        }
    }

    fn stop(&mut self) -> Result<(), Failure> {
        if std::mem::take(&mut self.started) {
            let params = profiler::Stop { pRangeProfilerObject: self.object, ..Default::default() };
            // SAFETY: the object is enabled.
            unsafe { self.profiler.call(params)? };
        }
        Ok(())
    }

    /// The values, once the kernel has ended. `None` unless there was just one kernel.
    pub fn finish(mut self) -> Result<Option<Vec<(Name, f64)>>, Failure> {
        self.stop()?;
        let decode = profiler::Decode { pRangeProfilerObject: self.object, ..Default::default() };
        // SAFETY: the object is enabled, and the image comes with its length.
        let ranges = unsafe {
            let dropped = self.profiler.call(decode)?.numOfRangeDropped;
            let info = self.profiler.call(profiler::GetDataInfo {
                pCounterDataImage: self.data.as_ptr() as usize,
                counterDataImageSize: self.data.len(),
                ..Default::default()
            })?;
            dropped + info.numTotalRanges
        };
        (ranges == 1).then(|| self.pass.evaluate(&self.data)).transpose()
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        self.stop().ok();
        let params = profiler::Disable { pRangeProfilerObject: self.object, ..Default::default() };
        // SAFETY: the object is enabled, and this is its last use.
        unsafe { self.profiler.call(params).ok() };
    }
}
