//! One rank of the job: its launches, ranges, tensors and collectives.

use std::io::{self, Write};

use fastrand::Rng;
use gpuscope_format::schema::{api_calls, copies, devices, kernels, memory_events, ranges};
use gpuscope_format::{StrId, Writer, word};

use crate::model::{self, LAYERS, LEAK_STACK, Op, SPIKE_STACK, VARIANTS, WIDTH, jitter};
use crate::sensor::{IDLE_W, Sensor};

const EPOCH_NS: i64 = 1_800_000_000_000_000_000;
const GAP_NS: f64 = 1500.0;
const TRANSFER_NS: i64 = 900_000;
const COMM_W: f64 = 200.0;
/// The straggler's kernels take this much longer.
const STRAGGLE: f64 = 1.08;
const SPIKE_BYTES: i64 = 12 << 30;
const LEAK_BYTES: i64 = 512;
const BASE_ADDRESS: i64 = 0x7f00_0000_0000;
const THREAD: Option<i64> = Some(4242);

#[derive(Clone, Copy)]
pub struct Plan {
    pub steps: i64,
    pub ranks: i64,
    pub kernels_only: bool,
}

impl Plan {
    /// The late rank changes two thirds of the way through.
    fn straggler(&self, step: i64) -> i64 {
        if 3 * step < 2 * self.steps { 17 % self.ranks } else { self.ranks - 1 }
    }
}

#[derive(Default)]
struct Truth {
    events: i64,
    kernel_count: i64,
    kernel_ns: i64,
    allocated_bytes: i64,
    peak_bytes: i64,
}

pub struct Job<W: Write> {
    out: Writer<W>,
    plan: Plan,
    rank: i64,
    rng: Rng,
    /// Gives every rank the same numbers.
    shared_rng: Rng,
    sensor: Sensor,
    /// How far this rank's clock is ahead of rank 0's.
    skew_ns: i64,
    host_ns: i64,
    gpu_ns: i64,
    correlation: i64,
    launch_call: StrId,
    truth: Truth,
}

impl<W: Write> Job<W> {
    pub fn new(mut out: Writer<W>, plan: Plan, rank: i64) -> Self {
        let mut rng = Rng::with_seed(100 + rank as u64);
        let skew_ns = if rank == 0 { 0 } else { rng.i64(-3_000_000..3_000_000) };
        let now_ns = EPOCH_NS + skew_ns;
        out.set_rank(Some(rank));
        out.metadata("source", "generator");
        out.metadata("clock", "unix");
        let (name, memory_bytes) = (Some(out.intern("Simulated GPU")), Some(80 << 30));
        out.push(devices::Row { name, memory_bytes, sm_count: Some(132), ..Default::default() });
        Job {
            launch_call: out.intern("cudaLaunchKernel"),
            sensor: Sensor::new(now_ns - 1_000_000_000, rng.fork()),
            shared_rng: Rng::with_seed(7),
            host_ns: now_ns,
            gpu_ns: now_ns,
            correlation: 0,
            truth: Truth::default(),
            out,
            plan,
            rank,
            rng,
            skew_ns,
        }
    }

    /// Writes the trace, and returns its answers as JSON.
    pub fn run(mut self) -> io::Result<String> {
        let ops = model::ops(&mut self.out);
        model::write_stacks(&mut self.out);
        let activations: i64 = ops[..WIDTH].iter().map(|op| op.tensor_bytes * LAYERS as i64).sum();
        let leaked = self.plan.steps * LEAK_BYTES;
        let reserved = (activations + SPIKE_BYTES + leaked + (1 << 21)) >> 21 << 21;
        self.memory(word::SEGMENT_ALLOC, 0, reserved, None);
        for step in 0..self.plan.steps {
            self.step(step, &ops, activations);
        }
        self.draw(IDLE_W, self.gpu_ns + 200_000_000);
        let Truth { events, kernel_count, kernel_ns, peak_bytes, .. } = self.truth;
        let (rank, skew_ns, joules) = (self.rank, self.skew_ns, self.sensor.joules);
        let stragglers = [0, self.plan.steps - 1].map(|step| self.plan.straggler(step));
        self.out.finish()?;
        Ok(format!(
            "{{\"rank\": {rank}, \"events\": {events}, \"kernel_count\": {kernel_count}, \
             \"kernel_ns\": {kernel_ns}, \"peak_bytes\": {peak_bytes}, \"joules\": {joules}, \
             \"skew_ns\": {skew_ns}, \"stragglers\": {stragglers:?}}}"
        ))
    }

    fn step(&mut self, step: i64, ops: &[Op], activations: i64) {
        let step_start = self.host_ns;
        let variant = self.shared_rng.usize(..VARIANTS);
        let scale = 0.9 + 0.1 * variant as f64 / VARIANTS as f64;
        let slow = if self.plan.straggler(step) == self.rank { STRAGGLE } else { 1.0 };
        let mut live = Vec::new();
        let mut offset = 0;
        let mut synced_ns = self.gpu_ns;
        self.upload();
        for (phase, ops) in ["forward", "backward", "optimizer"].into_iter().zip(ops.chunks(WIDTH))
        {
            let phase_start = self.host_ns;
            for (index, op) in (0..LAYERS).flat_map(|_| ops.iter().enumerate()) {
                let op_start = self.host_ns;
                if phase == "forward" {
                    let size = (op.tensor_bytes as f64 * scale) as i64 & !511;
                    self.memory(word::ALLOC, offset, size, Some(index as i64));
                    live.push((offset, size));
                    offset += op.tensor_bytes;
                }
                let duration_ns = op.duration_ns * scale * slow * jitter(&mut self.rng, 0.02);
                self.launch(op.names[variant], Some(op), |start_ns| start_ns + duration_ns as i64);
                if let Some((offset, size)) = live.pop_if(|_| phase == "backward") {
                    self.memory(word::FREE, offset, size, None);
                }
                if index % 2 == 0 {
                    self.range(op.operator, op_start, word::OPERATOR);
                }
            }
            if phase == "forward" && step == self.plan.steps / 2 {
                self.memory(word::ALLOC, activations, SPIKE_BYTES, Some(SPIKE_STACK));
                self.memory(word::FREE, activations, SPIKE_BYTES, None);
            }
            // Every rank leaves a collective at the same true time, late enough for the straggler.
            let nominal: f64 = ops.iter().map(|op| op.duration_ns * scale + GAP_NS).sum();
            let allowed =
                nominal * LAYERS as f64 * (STRAGGLE + 0.02 + 0.01 * self.shared_rng.f64());
            synced_ns += allowed as i64 + TRANSFER_NS;
            let end_ns = synced_ns + self.rng.i64(0..2000);
            let name =
                self.out.intern("ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgs)");
            self.launch(name, None, |_| end_ns);
            let name = self.out.intern(phase);
            self.range(name, phase_start, word::ANNOTATION);
        }
        let leak = activations + SPIKE_BYTES + step * LEAK_BYTES;
        self.memory(word::ALLOC, leak, LEAK_BYTES, Some(LEAK_STACK));
        let name = self.out.intern("cudaDeviceSynchronize");
        self.call(name, synced_ns + 5000 - self.host_ns);
        self.draw(IDLE_W, self.host_ns);
        self.gpu_ns = self.host_ns;
        let name = self.out.intern("step");
        self.range(name, step_start, word::ANNOTATION);
    }

    fn think(&mut self, typical_ns: f64) {
        self.host_ns += (typical_ns * jitter(&mut self.rng, 0.15)) as i64;
    }

    fn draw(&mut self, power_w: f64, until_ns: i64) {
        if !self.plan.kernels_only {
            self.sensor.draw(power_w, until_ns, &mut self.out);
        }
    }

    fn call(&mut self, name: StrId, duration_ns: i64) -> Option<i64> {
        self.correlation += self.rng.i64(12..26);
        let (start_ns, correlation) = (self.host_ns, Some(self.correlation));
        self.host_ns += duration_ns;
        if !self.plan.kernels_only {
            self.truth.events += 1;
            self.out.push(api_calls::Row {
                start_ns,
                end_ns: self.host_ns,
                name,
                thread: THREAD,
                correlation,
            });
        }
        correlation
    }

    fn launch(&mut self, name: StrId, op: Option<&Op>, end_of: impl FnOnce(i64) -> i64) {
        self.think(6000.0);
        let call_ns = (4500.0 * jitter(&mut self.rng, 0.15)) as i64;
        let correlation = self.call(self.launch_call, call_ns);
        let start_ns = self.gpu_ns.max(self.host_ns) + (GAP_NS * jitter(&mut self.rng, 0.1)) as i64;
        self.gpu_ns = end_of(start_ns);
        self.draw(IDLE_W, start_ns);
        self.draw(op.map_or(COMM_W, |op| op.power_w), self.gpu_ns);
        self.out.push(kernels::Row {
            start_ns,
            end_ns: self.gpu_ns,
            name,
            device: Some(0),
            stream: Some(7),
            correlation,
            grid_x: Some(op.map_or(16, |op| op.blocks)),
            grid_y: Some(1),
            grid_z: Some(1),
            block_x: Some(op.map_or(512, |op| op.threads)),
            block_y: Some(1),
            block_z: Some(1),
            registers: Some(op.map_or(96, |op| op.registers)),
            shared_memory_bytes: Some(0),
            ..Default::default()
        });
        self.truth.events += 1;
        self.truth.kernel_count += 1;
        self.truth.kernel_ns += self.gpu_ns - start_ns;
    }

    fn upload(&mut self) {
        let name = self.out.intern("cudaMemcpyAsync");
        let correlation = self.call(name, 9000);
        self.gpu_ns = self.host_ns + self.rng.i64(6000..7000);
        if !self.plan.kernels_only {
            self.truth.events += 1;
            self.out.push(copies::Row {
                start_ns: self.host_ns,
                end_ns: self.gpu_ns,
                kind: word::H2D,
                size_bytes: Some(65536),
                device: Some(0),
                stream: Some(7),
                correlation,
                pageable: Some(false),
                ..Default::default()
            });
        }
    }

    fn range(&mut self, name: StrId, start_ns: i64, kind: StrId) {
        self.think(500.0);
        if !self.plan.kernels_only {
            self.truth.events += 1;
            let (end_ns, kind) = (self.host_ns, Some(kind));
            self.out.push(ranges::Row {
                start_ns,
                end_ns,
                name,
                thread: THREAD,
                kind,
                ..Default::default()
            });
        }
    }

    fn memory(&mut self, action: StrId, offset: i64, size: i64, stack: Option<i64>) {
        self.think(800.0);
        if self.plan.kernels_only {
            return;
        }
        match action {
            word::ALLOC => self.truth.allocated_bytes += size,
            word::FREE => self.truth.allocated_bytes -= size,
            _ => {}
        }
        self.truth.peak_bytes = self.truth.peak_bytes.max(self.truth.allocated_bytes);
        self.truth.events += 1;
        self.out.push(memory_events::Row {
            time_ns: self.host_ns,
            action,
            address: Some(BASE_ADDRESS + offset),
            size_bytes: Some(size),
            requested_bytes: (action != word::SEGMENT_ALLOC).then_some(size - 24),
            device: Some(0),
            layer: Some(word::PYTORCH),
            stream: Some(0),
            stack,
            ..Default::default()
        });
    }
}
