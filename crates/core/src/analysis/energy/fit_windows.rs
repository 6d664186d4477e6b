//! Reads a few windows of a board's work run by run, for the fit.
//!
//! Beyond a minute or so of readings the model's own error outweighs the noise, so the windows
//! have a fixed size. The rest of a trace enters the fit through its bins.

use foldhash::HashMap;
use gpuscope_format::StrId;
use gpuscope_format::schema::kernels::{self, col};
use rayon::prelude::*;

use super::boards::Board;
use super::overlap::{self, WorkClass};
use super::series::TimeOrigin;
use super::usage::{BoardUsage, most_rows};
use crate::model::{size_class, unpaced_until};
use crate::{Result, Trace, Window};

/// A run of up to this length is kept whole.
const WHOLE_S: f64 = 80.0;
const WINDOW_S: f64 = 16.0;
const MOST_WINDOWS: usize = 4;
const MOST_RUNS: usize = 2_400_000;
/// How many chunks of a window are looked at for launch shapes.
const SHAPE_CHUNKS: usize = 2;
/// Stands in where the trace does not say how large the GPU is.
const USUAL_SM_COUNT: i64 = 100;
/// An SM needs about this many threads to keep its pipelines busy.
const BUSY_THREADS: f64 = 128.0;
/// What an SM of a data-centre GPU holds at once.
const SM_THREADS: f64 = 2048.0;
const SM_REGISTERS: f64 = 65536.0;

/// One run of a kernel or copy. `class` is a position in the board's list.
#[derive(Clone, Copy, Debug)]
pub(super) struct ClassRun {
    pub start: f64,
    pub seconds: f32,
    pub class: u32,
}

/// All the work between two times.
#[derive(Debug)]
pub(super) struct FitWindow {
    pub start: f64,
    pub end: f64,
    pub runs: Vec<ClassRun>,
}

/// How much of the GPU a launch can fill, from 0 to 1: of its SMs, and of the threads they hold.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct GridFill {
    pub sms: f64,
    pub occupancy: f64,
}

pub(super) type GridFills = HashMap<(StrId, u32), GridFill>;

/// Spreads the windows evenly over the busy time. `known` is the time whose work is all known.
pub(super) fn choose(trace: &Trace, usage: &BoardUsage, known: Window) -> Result<Vec<Window>> {
    let BoardUsage { users, bins, classes } = usage;
    let ranks: Vec<_> = users.iter().map(|user| user.0).collect();
    let seconds = known.end_ns.saturating_sub(known.start_ns) as f64 / 1e9;
    if seconds <= WHOLE_S && most_rows(trace, &ranks) <= MOST_RUNS as u64 {
        return Ok(vec![known]);
    }
    let mut busy = vec![0.0; bins.count];
    for in_bin in classes.iter().flat_map(|(_, usage)| &usage.by_bin) {
        busy[in_bin.bin as usize] += f64::from(in_bin.share);
    }
    let total: f64 = busy.iter().sum();
    // The idle time before the first work is the best view of the baseline.
    let first = busy.iter().position(|&seconds| seconds > 0.0).filter(|&bin| bin > 0);
    let mut starts = vec![first.map_or(known.start_ns, |bin| bins.edge_ns(bin))];
    for part in 1..MOST_WINDOWS {
        let mut left = total * part as f64 / MOST_WINDOWS as f64;
        let reached = busy.iter().position(|seconds| {
            left -= seconds;
            left < 0.0
        });
        starts.extend(reached.map(|bin| bins.edge_ns(bin)));
    }
    let length_ns = (WINDOW_S * 1e9) as i64;
    let paced = unpaced_until(trace, &ranks)?;
    if known.overlaps(paced, paced) {
        starts.retain(|start| start.abs_diff(paced) >= length_ns as u64);
        starts.push(paced);
    }
    starts.sort_unstable();
    starts.dedup();
    let ends = starts[1..].iter().chain([&known.end_ns]);
    let window = |(&start_ns, &next): (&i64, &i64)| Window {
        start_ns,
        end_ns: next.min(start_ns.saturating_add(length_ns)),
    };
    Ok(starts.iter().zip(ends).map(window).collect())
}

/// The work of one board in each window. A window ends early if it has too much.
pub(super) fn read(
    trace: &Trace,
    BoardUsage { users, classes, .. }: &BoardUsage,
    windows: &[Window],
    origin: TimeOrigin,
) -> Result<Vec<FitWindow>> {
    let numbered = || classes.iter().zip(0..).map(|((class, _), position)| (*class, position));
    // Cutting work at a window's edge can change its overlap to one that no whole run had.
    let mut positions: HashMap<WorkClass, u32> =
        numbered().map(|(c, at)| (c.alone(), at)).collect();
    positions.extend(numbered());
    let room = MOST_RUNS / windows.len().max(1);
    let fit_window = |&window: &Window| {
        let mut runs = Vec::new();
        let end_ns = overlap::scan(trace, users, window, room, |piece| {
            if let Some(&class) =
                positions.get(&piece.class).or_else(|| positions.get(&piece.class.alone()))
            {
                let seconds = ((piece.end_ns - piece.start_ns) as f64 / 1e9) as f32;
                runs.push(ClassRun { start: origin.seconds(piece.start_ns), seconds, class });
            }
        })?;
        Ok(FitWindow { start: origin.seconds(window.start_ns), end: origin.seconds(end_ns), runs })
    };
    windows.par_iter().map(fit_window).collect()
}

/// The mean fill of the launches at the start of each window.
pub(super) fn fills(trace: &Trace, board: &Board, windows: &[Window]) -> Result<GridFills> {
    use col::{block_x, block_y, block_z, end_ns, grid_x, grid_y, grid_z, name, start_ns};
    let shape = [grid_x, grid_y, grid_z, block_x, block_y, block_z, col::registers];
    let columns = [&[start_ns, end_ns, name][..], &shape].concat();

    let sms = board.facts.and_then(|row| row.sm_count).unwrap_or(USUAL_SM_COUNT).max(1) as f64;
    let volume = |x: Option<i64>, y: Option<i64>, z: Option<i64>| {
        Some(x? as f64 * y.unwrap_or(1) as f64 * z.unwrap_or(1) as f64).filter(|&size| size > 0.0)
    };
    let mut sums = HashMap::<_, (GridFill, f64)>::default();
    for (&(rank, _), &window) in
        board.users.iter().flat_map(|u| windows.iter().map(move |w| (u, w)))
    {
        let scan = trace.scan(kernels::TABLE, &columns).rank(rank).window(window);
        for batch in scan.batches().take(SHAPE_CHUNKS) {
            for row in batch?.records::<kernels::Row>() {
                let Some(blocks) = volume(row.grid_x, row.grid_y, row.grid_z) else { continue };
                let threads = volume(row.block_x, row.block_y, row.block_z).unwrap_or(BUSY_THREADS);
                let room = SM_REGISTERS / row.registers.unwrap_or(1).max(1) as f64;
                let key = (row.name, size_class(row.end_ns - row.start_ns));
                let (sum, count) = sums.entry(key).or_default();
                sum.sms += (blocks / sms * (threads / BUSY_THREADS).min(1.0)).min(1.0);
                sum.occupancy += ((blocks / sms * threads).min(room) / SM_THREADS).min(1.0);
                *count += 1.0;
            }
        }
    }
    let mean = |sum: GridFill, n| GridFill { sms: sum.sms / n, occupancy: sum.occupancy / n };
    Ok(sums.into_iter().map(|(key, (sum, count))| (key, mean(sum, count))).collect())
}
