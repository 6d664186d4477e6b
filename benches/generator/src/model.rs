//! The made-up network. Its proportions follow a recording of GPT-2 training on an H100:
//! about a thousand launches a step, most of them short, and a few long matrix products.

use std::io::Write;

use fastrand::Rng;
use gpuscope_format::schema::stacks;
use gpuscope_format::{StrId, Writer};

pub const LAYERS: usize = 12;
/// Launches in each layer of each of the three phases.
pub const WIDTH: usize = 28;
/// Ragged batches make libraries pick among this many builds of each kernel.
pub const VARIANTS: usize = 36;
/// The call site that holds the planted peak, and the one that leaks.
pub const SPIKE_STACK: i64 = 1000;
pub const LEAK_STACK: i64 = 1001;

pub struct Op {
    pub operator: StrId,
    pub names: Vec<StrId>,
    pub duration_ns: f64,
    pub power_w: f64,
    pub blocks: i64,
    pub threads: i64,
    pub registers: i64,
    pub tensor_bytes: i64,
}

fn log_uniform(rng: &mut Rng, low: f64, high: f64) -> f64 {
    low * (high / low).powf(rng.f64())
}

/// A bell curve around 1, with this standard deviation.
pub fn jitter(rng: &mut Rng, deviation: f64) -> f64 {
    let sum: f64 = rng.u64(..).to_le_bytes().iter().map(|&byte| f64::from(byte) - 127.5).sum();
    1.0 + deviation * (sum + rng.f64() - 0.5) / 209.0
}

/// The operations of one layer, for each phase in turn. Op `n` allocates from stack `n`.
pub fn ops(writer: &mut Writer<impl Write>) -> Vec<Op> {
    let mut rng = Rng::with_seed(1);
    let mut op = |index| {
        let name =
            |variant| format!("void net::kernel_{index}<float, {variant}>(float const*, int)");
        Op {
            operator: writer.intern(&format!("aten::op_{index}")),
            names: (0..VARIANTS).map(|variant| writer.intern(&name(variant))).collect(),
            duration_ns: log_uniform(&mut rng, 2e3, 4e5),
            power_w: 180.0 + 470.0 * rng.f64(),
            blocks: log_uniform(&mut rng, 8.0, 5e4) as i64,
            threads: 128 << rng.u32(..3),
            registers: rng.i64(16..200),
            tensor_bytes: (log_uniform(&mut rng, 1e6, 1e8) as i64) >> 20 << 20 | 1 << 21,
        }
    };
    (0..3 * WIDTH).map(&mut op).collect()
}

pub fn write_stacks(writer: &mut Writer<impl Write>) {
    let (model, train) = (writer.intern("model.py"), writer.intern("train.py"));
    for stack in (0..3 * WIDTH as i64).chain([SPIKE_STACK, LEAK_STACK]) {
        let inner = match stack {
            SPIKE_STACK => "planted_spike",
            LEAK_STACK => "planted_leak",
            _ => "forward",
        };
        for (depth, file, function, line) in [(0, model, inner, 10 + stack), (1, train, "main", 42)]
        {
            let (file, function, line) = (Some(file), Some(writer.intern(function)), Some(line));
            writer.push(stacks::Row { stack, depth, function, file, line, ..Default::default() });
        }
    }
}
