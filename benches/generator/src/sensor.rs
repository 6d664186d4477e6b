//! A power sensor as measured on an H200: a first-order lag, read every 20 ms,
//! beside an energy counter that moves every 100 ms.

use std::io::Write;

use fastrand::Rng;
use gpuscope_format::schema::sensors;
use gpuscope_format::{Writer, word};

use crate::model::jitter;

pub const IDLE_W: f64 = 120.0;
const LAG_NS: f64 = 14e6;
const PERIOD_NS: i64 = 20_000_000;

pub struct Sensor {
    now_ns: i64,
    next_sample_ns: i64,
    samples: u64,
    lagged_w: f64,
    pub joules: f64,
    rng: Rng,
}

impl Sensor {
    pub fn new(now_ns: i64, rng: Rng) -> Self {
        Sensor { now_ns, next_sample_ns: now_ns, samples: 0, lagged_w: IDLE_W, joules: 0.0, rng }
    }

    /// The board draws `power_w` from now until `until_ns`.
    pub fn draw(&mut self, power_w: f64, until_ns: i64, writer: &mut Writer<impl Write>) {
        while self.next_sample_ns <= until_ns {
            self.advance(power_w, self.next_sample_ns);
            let time_ns = self.now_ns;
            let mut read = |sensor, value: f64| {
                let value = (value * 1e3).round() / 1e3;
                writer.push(sensors::Row { time_ns, sensor, value, device: Some(0) });
            };
            read(word::POWER_SAMPLE_W, self.lagged_w * jitter(&mut self.rng, 0.005));
            if self.samples.is_multiple_of(5) {
                read(word::ENERGY_J, self.joules);
            }
            self.samples += 1;
            self.next_sample_ns += PERIOD_NS + self.rng.i64(-50..50) * 1000;
        }
        self.advance(power_w, until_ns);
    }

    fn advance(&mut self, power_w: f64, to_ns: i64) {
        let elapsed_ns = (to_ns - self.now_ns) as f64;
        self.lagged_w = power_w + (self.lagged_w - power_w) * (-elapsed_ns / LAG_NS).exp();
        self.joules += power_w * elapsed_ns / 1e9;
        self.now_ns = to_ns;
    }
}
