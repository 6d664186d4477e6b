//! Sums a rank's launches by their operator, and by their position in a step.

use std::collections::hash_map::Entry;
use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use gpuscope_format::StrId;

use crate::model::{Described, Describer, Launch, Operators, Phase, Work, sort_by_launch};
use crate::{Error, Result, Trace, Window};

/// Once this many rows have positions, further sequences get none. Up to 8 ranks share that.
const MOST_POSITIONS: usize = 1 << 18;
/// A longer step, or a job with no steps, is taken in pieces of this many launches.
const LONGEST_STEP: usize = 1 << 16;
/// The work of this many steps may interleave on a GPU.
const OPEN_STEPS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub device: Option<i64>,
    pub phase: Option<Phase>,
    /// Whether the step's shapes are known.
    pub complete: bool,
    pub name: StrId,
    pub is_kernel: bool,
    pub operator: Option<u32>,
    pub entered: Option<u32>,
}

pub(super) struct Row {
    pub key: Key,
    /// The number of a sequence of launches, and the position in it.
    pub place: Option<(usize, usize)>,
    pub launches: i64,
    /// The calls of its operator, and the steps, that began with one of its launches.
    pub calls: i64,
    pub steps: i64,
    pub total_ns: i64,
    pub seen_ns: i64,
    /// The part of its time that is within the selection.
    pub inside_ns: i64,
    /// A launch of about its mean length.
    pub typical: Work,
}

impl Row {
    fn new(key: Key, place: Option<(usize, usize)>, typical: Work) -> Row {
        let (launches, calls, steps, total_ns, seen_ns, inside_ns) = Default::default();
        Row { key, place, launches, calls, steps, total_ns, seen_ns, inside_ns, typical }
    }

    fn add(&mut self, &Described { work, seen, .. }: &Described, window: Window) {
        let ns = work.end_ns - work.start_ns;
        let inside_ns = work.end_ns.min(window.end_ns) - work.start_ns.max(window.start_ns);
        self.launches += 1;
        self.total_ns = self.total_ns.saturating_add(ns);
        self.seen_ns = self.seen_ns.saturating_add(if seen { ns } else { 0 });
        self.inside_ns = self.inside_ns.saturating_add(inside_ns);
        let error = |ns: i64| ns.saturating_mul(self.launches).abs_diff(self.total_ns);
        if error(ns) < error(self.typical.end_ns - self.typical.start_ns) {
            self.typical = work;
        }
    }
}

pub(in crate::analysis) struct OperatorWork {
    pub(super) operators: Operators,
    pub(super) rows: Vec<Row>,
}

#[derive(Default)]
struct Gpu {
    open: Vec<OpenStep>,
    last_counted: Option<usize>,
}

struct OpenStep {
    step: Option<usize>,
    phase: Option<Phase>,
    launches: Vec<Described>,
}

pub(in crate::analysis) struct OperatorScan<'a> {
    describer: Describer<'a>,
    window: Window,
    gpus: Vec<Gpu>,
    rows: Vec<Row>,
    /// The first row of each sequence, by its hash and length; and the rows with no position.
    sequences: HashMap<(u64, usize), usize>,
    unplaced: HashMap<Key, usize>,
    positions_left: usize,
    /// Each operator's last call.
    instances: Vec<Option<i64>>,
    error: Option<Error>,
}

impl<'a> OperatorScan<'a> {
    pub fn new(trace: &'a Trace, rank: i64) -> Result<Self> {
        let (gpus, rows, sequences, unplaced, instances, error) = Default::default();
        Ok(OperatorScan {
            describer: Describer::new(trace, rank)?,
            window: trace.window(),
            positions_left: MOST_POSITIONS / trace.ranks().len().clamp(1, 8),
            gpus,
            rows,
            sequences,
            unplaced,
            instances,
            error,
        })
    }

    pub fn add(&mut self, &Launch { work, gpu, step, phase, .. }: &Launch) {
        let described = match self.describer.see(work) {
            Ok(described) => described,
            Err(error) => return self.error = Some(error),
        };
        self.gpus.resize_with(self.gpus.len().max(gpu + 1), Gpu::default);
        let open = &mut self.gpus[gpu].open;
        let known = open.iter().rposition(|one| (one.step, one.phase) == (step, phase));
        let at = known.unwrap_or_else(|| {
            let room = open.last().map_or(0, |last| last.launches.len());
            open.push(OpenStep { step, phase, launches: Vec::with_capacity(room) });
            open.len() - 1
        });
        open[at].launches.push(described);
        if open[at].launches.len() == LONGEST_STEP {
            // Steps are closed in order.
            (0..=at).for_each(|_| self.close(gpu));
        } else if open.len() > OPEN_STEPS {
            self.close(gpu);
        }
    }

    /// Tallies the oldest open step of a GPU.
    fn close(&mut self, gpu: usize) {
        let OpenStep { step, phase, mut launches } = self.gpus[gpu].open.remove(0);
        let is_new_step = step > self.gpus[gpu].last_counted;
        self.gpus[gpu].last_counted = self.gpus[gpu].last_counted.max(step);
        sort_by_launch(&mut launches);
        let complete = self.describer.carry(&mut launches);
        let key = |&Described { work, call, .. }: &Described| Key {
            device: work.device,
            name: work.name,
            is_kernel: work.is_kernel,
            operator: call.map(|call| call.operator),
            entered: call.and_then(|call| call.entered),
            phase,
            complete,
        };
        let keys: Vec<Key> = launches.iter().map(key).collect();
        let first = phase.and_then(|_| self.sequence(&keys, &launches));
        for (position, (&key, launch)) in keys.iter().zip(&launches).enumerate() {
            let at = first.map(|first| first + position).unwrap_or_else(|| {
                *self.unplaced.entry(key).or_insert_with(|| {
                    self.rows.push(Row::new(key, None, launch.work));
                    self.rows.len() - 1
                })
            });
            let row = &mut self.rows[at];
            row.add(launch, self.window);
            row.steps += i64::from(is_new_step && position == 0);
            let is_new_call = launch.call.is_none_or(|call| {
                let at = call.operator as usize;
                self.instances.resize(self.instances.len().max(at + 1), None);
                self.instances[at].replace(call.instance) != Some(call.instance)
            });
            row.calls += i64::from(is_new_call);
        }
    }

    /// The first of the rows for this sequence of launches, if it has any or there is room.
    fn sequence(&mut self, keys: &[Key], launches: &[Described]) -> Option<usize> {
        let number = self.sequences.len();
        match self.sequences.entry((FixedState::default().hash_one(keys), keys.len())) {
            Entry::Occupied(known) => Some(*known.get()),
            Entry::Vacant(new) => {
                self.positions_left = self.positions_left.checked_sub(keys.len())?;
                let first = *new.insert(self.rows.len());
                let row = |at: usize| Row::new(keys[at], Some((number, at)), launches[at].work);
                self.rows.extend((0..keys.len()).map(row));
                Some(first)
            }
        }
    }

    pub fn finish(mut self) -> Result<OperatorWork> {
        for gpu in 0..self.gpus.len() {
            (0..self.gpus[gpu].open.len()).for_each(|_| self.close(gpu));
        }
        let work = OperatorWork { operators: self.describer.operators, rows: self.rows };
        self.error.map_or(Ok(work), Err)
    }
}
