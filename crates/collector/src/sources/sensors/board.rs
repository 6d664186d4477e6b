//! The readings of one GPU, held until it is known that the job uses it.

use std::collections::VecDeque;

use gpuscope_format::schema::sensors::Row;
use gpuscope_format::{StrId, word};

use crate::nvidia::nvml::{CLOCK_MEMORY, CLOCK_SM, GpmSample, Gpu};
use crate::runtime::between::is_near_window;
use crate::runtime::os::{self, SECOND_NS};
use crate::runtime::queue;

/// CUPTI tells of a GPU's first kernel only when that kernel has ended.
const BACKLOG_NS: i64 = 60 * SECOND_NS;
/// NVML asks for more than 100 ms between two samples of GPM.
const ACTIVITY_NS: i64 = 150 * SECOND_NS / 1000;

pub struct Board {
    pub gpu: Gpu,
    rows: VecDeque<Row>,
    sampled_ns: i64,
    /// The last sample of GPM, and its time.
    activity: Option<(GpmSample, i64)>,
}

impl Board {
    /// The driver's power samples from before `since_ns` are ignored.
    pub fn new(gpu: Gpu, since_ns: i64) -> Board {
        Board { gpu, rows: VecDeque::new(), sampled_ns: since_ns, activity: None }
    }

    fn add(&mut self, time_ns: i64, sensor: StrId, value: Option<f64>) {
        self.rows.extend(value.map(|value| Row { time_ns, sensor, value, device: None }));
    }

    /// Reads what changes ten times a second.
    pub fn read_fast(&mut self) {
        let (energy_j, now_ns) = (self.gpu.energy_j(), os::now_ns());
        self.add(now_ns, word::ENERGY_J, energy_j);
        self.add(now_ns, word::POWER_INSTANT_W, self.gpu.power_instant_w());
        self.add(now_ns, word::POWER_AVERAGE_W, self.gpu.power_average_w());
        self.add(now_ns, word::SM_CLOCK_MHZ, self.gpu.clock_mhz(CLOCK_SM));
    }

    /// Reads how active the GPU has been since the last such reading, unless that was too lately.
    pub fn read_activity(&mut self) {
        if self.activity.as_ref().is_some_and(|(_, then_ns)| os::now_ns() - then_ns < ACTIVITY_NS) {
            return;
        }
        let Some(sample) = self.gpu.gpm_sample() else { return };
        // The call can take long.
        let now_ns = os::now_ns();
        if let Some((earlier, _)) = self.activity.take() {
            let sensors = [word::SM_ACTIVE_PCT, word::TENSOR_ACTIVE_PCT, word::DRAM_ACTIVE_PCT];
            for (sensor, value) in sensors.into_iter().zip(sample.active_pct(&earlier)) {
                self.add(now_ns, sensor, value);
            }
        }
        self.activity = Some((sample, now_ns));
    }

    /// Reads what changes slowly, and the samples that the driver keeps for two seconds.
    pub fn read_slow(&mut self) {
        for (time_ns, watts) in self.gpu.power_samples(self.sampled_ns) {
            // The energy counter measures the gaps in these, which a few of them would hide.
            self.add(time_ns, word::POWER_SAMPLE_W, is_near_window(time_ns).then_some(watts));
            self.sampled_ns = self.sampled_ns.max(time_ns);
        }
        let (now_ns, busy) = (os::now_ns(), self.gpu.utilization_pct());
        self.add(now_ns, word::SM_UTILIZATION_PCT, busy.map(|[sm, _]| sm.into()));
        self.add(now_ns, word::MEMORY_UTILIZATION_PCT, busy.map(|[_, memory]| memory.into()));
        self.add(now_ns, word::MEMORY_CLOCK_MHZ, self.gpu.clock_mhz(CLOCK_MEMORY));
        self.add(now_ns, word::TEMPERATURE_C, self.gpu.temperature_c());
        self.add(
            now_ns,
            word::MEMORY_USED_BYTES,
            self.gpu.memory_bytes().map(|[_, _, used]| used as f64),
        );
        self.add(now_ns, word::THROTTLE_REASONS, self.gpu.throttle_reasons());
        self.add(now_ns, word::PROCESS_COUNT, self.gpu.process_count());
        while self.rows.front().is_some_and(|row| row.time_ns < now_ns - BACKLOG_NS) {
            self.rows.pop_front();
        }
    }

    /// The sensors that this card has.
    pub fn sensors(mut self) -> Vec<StrId> {
        self.read_fast();
        self.read_slow();
        self.rows.iter().map(|row| row.sensor).collect()
    }

    /// Sends the readings to the trace, as those of `device`.
    pub fn send(&mut self, device: i64) {
        let rows = std::mem::take(&mut self.rows);
        queue::submit(rows.len() * size_of::<Row>(), move |out| {
            rows.into_iter().for_each(|row| out.push(Row { device: Some(device), ..row }));
        });
    }
}
