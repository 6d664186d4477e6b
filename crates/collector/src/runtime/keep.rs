//! `--keep`: a full trace is copied without its oldest detail, and the copy takes its name.
//!
//! So there is a whole trace at every moment, and a reader keeps the one that it opened.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use foldhash::HashMap;
use gpuscope_format::schema::*;
use gpuscope_format::{
    Batch, Chunk, Compression, Content, Index, Projection, Source, Table, Writer, decode_rows, word,
};

use super::between::LAG_NS;
use super::destination::{self, beside, identity};
use super::options::{self, Options};
use super::window::LiveBlocks;
use super::{log, traced};

/// For each process, unless `--keep` is given.
const DEFAULT_BYTES: u64 = 256 << 20;
/// In percent of the limit: the most for the trace, and for its detail just after a copy. The
/// rest of the limit is for the copy.
const FULL: u64 = 60;
const DETAIL: u64 = 28;
/// A copy also joins small chunks, which would make a long run slow to open.
const MOST_FLUSHES: u32 = 10_000;
const SMALL_ROWS: u32 = 4096;
/// How a copy fails that is too large. No file system gives this error.
const OVER_LIMIT: ErrorKind = ErrorKind::WriteZero;
/// The rows of these tables go with their age.
const AGING: [&Table; 10] = [
    kernels::TABLE,
    copies::TABLE,
    api_calls::TABLE,
    ranges::TABLE,
    host_samples::TABLE,
    collective_calls::TABLE,
    unfinished_kernels::TABLE,
    coverage::TABLE,
    memory_events::TABLE,
    sensors::TABLE,
];

pub struct Keep {
    job_bytes: Option<u64>,
    world_size: Option<u64>,
    flushes: u32,
    has_dropped: bool,
}

impl Keep {
    pub fn new(options: &Options) -> Option<Keep> {
        let world_size = options::rank().and_then(|(_, size)| size).map(|size| size.max(1) as u64);
        let job_bytes = options.get("keep");
        let keep = Keep { job_bytes, world_size, flushes: 0, has_dropped: false };
        traced::is_continuous().then_some(keep)
    }

    /// This process's equal share. `output` is the path that the job was given.
    fn limit(&self, output: &Path) -> u64 {
        let files = || {
            let mut folder = output.as_os_str().to_owned();
            folder.push(".parts");
            let parts = fs::read_dir(folder).into_iter().flatten();
            1 + parts.flatten().filter(|it| it.path().extension() == Some("bin".as_ref())).count()
        };
        let processes = || self.world_size.unwrap_or_else(|| files() as u64);
        self.job_bytes.map_or(DEFAULT_BYTES, |bytes| bytes / processes())
    }

    /// If `pending` does not fit in `file`, returns the file that has replaced both.
    pub fn make_room(
        &mut self,
        file: &File,
        pending: &[u8],
        output: &Path,
    ) -> io::Result<Option<File>> {
        let (status, limit) = (file.metadata()?, self.limit(output));
        self.flushes += 1;
        let fits = status.len() + pending.len() as u64 <= limit / 100 * FULL;
        let wanted = status.is_file() && !(fits && self.flushes < MOST_FLUSHES);
        let Some(path) = destination::claimed().filter(|_| wanted) else { return Ok(None) };
        let old = Joined { file: File::open(&path)?, size: status.len(), pending };
        if identity(&old.file)? != identity(file)? {
            return Err(io::Error::other("another file has taken its name"));
        }
        let (index, scratch) = (Index::read(&old).map_err(invalid)?, beside(&path, "keep"));
        let mut result = Err(OVER_LIMIT.into());
        // What does not age may need the room. The operators of graphs are the last to go.
        for (halvings, keeps_graphs) in [(0, true), (1, true), (3, true), (3, false), (9, false)] {
            let detail_bytes = (limit / 100 * DETAIL) >> halvings;
            result = destination::create_like(&scratch, &status).and_then(|new| {
                let room = &Cell::new(limit / 100 * (100 - FULL));
                let copy = Compaction { old: &old, index: &index, limit, keeps_graphs };
                let has_dropped = copy.write(detail_bytes, Capped { file: &new, room })?;
                new.sync_data()?;
                fs::rename(&scratch, &path).map(|()| (new, has_dropped))
            });
            if !result.as_ref().is_err_and(|error| error.kind() == OVER_LIMIT) {
                break;
            }
        }
        let (new, has_dropped) = result.map_err(|error| {
            fs::remove_file(&scratch).ok();
            let why = "its names, stacks and live blocks alone are more than --keep allows";
            if error.kind() == OVER_LIMIT { io::Error::other(why) } else { error }
        })?;
        if has_dropped && !std::mem::replace(&mut self.has_dropped, true) {
            let message = "the oldest windows were dropped to stay within --keep";
            log::note(word::INFO, "detail-dropped", 1, message.into());
        }
        self.flushes = 0;
        Ok(Some(new))
    }
}

fn invalid(error: impl std::fmt::Display) -> io::Error {
    io::Error::other(error.to_string())
}

/// A file, and the chunks that were to be added to it.
struct Joined<'a> {
    file: File,
    size: u64,
    pending: &'a [u8],
}

impl Source for Joined<'_> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.size + self.pending.len() as u64)
    }

    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let Some(at) = offset.checked_sub(self.size) else {
            return Source::read_at(&self.file, offset, into);
        };
        io::Read::read_exact(&mut self.pending.get(at as usize..).unwrap_or_default(), into)
    }
}

#[derive(Clone, Copy)]
struct Capped<'a> {
    file: &'a File,
    room: &'a Cell<u64>,
}

impl Write for Capped<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let left = self.room.get().checked_sub(bytes.len() as u64);
        self.room.set(left.ok_or(OVER_LIMIT)?);
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Compaction<'a> {
    old: &'a dyn Source,
    index: &'a Index,
    limit: u64,
    keeps_graphs: bool,
}

/// Whether a time lies in one of some spans, which are in order.
fn within(spans: &[(i64, i64)], time_ns: i64, margin_ns: i64) -> bool {
    let before = &spans[..spans.partition_point(|span| span.0 - margin_ns <= time_ns)];
    before.last().is_some_and(|span| time_ns <= span.1 + margin_ns)
}

impl Compaction<'_> {
    fn chunks(&self, tables: &[&Table]) -> impl Iterator<Item = &Chunk> {
        let is_wanted = |it| matches!(it, Content::Rows(table) if tables.contains(&table));
        self.index.chunks.iter().filter(move |chunk| is_wanted(chunk.header.content))
    }

    fn decode(&self, table: &'static Table, chunk: &Chunk) -> io::Result<Batch> {
        let body = chunk.body(self.old).map_err(invalid)?;
        decode_rows(table, &chunk.header, &body, Projection::ALL).map_err(invalid)
    }

    fn windows(&self) -> io::Result<Vec<(i64, i64)>> {
        let mut windows = Vec::new();
        for chunk in self.chunks(&[coverage::TABLE]) {
            let batch = self.decode(coverage::TABLE, chunk)?;
            windows.extend(batch.records().map(|row: coverage::Row| (row.start_ns, row.end_ns)));
        }
        windows.sort_unstable();
        windows.dedup_by(|next, kept| {
            (next.0 <= kept.1).then(|| kept.1 = kept.1.max(next.1)).is_some()
        });
        Ok(windows)
    }

    /// The earliest time after which the detail takes at most `bytes`.
    fn cutoff_ns(&self, bytes: u64, (mut early_ns, mut late_ns): (i64, i64)) -> i64 {
        let bytes_after = |time_ns: i64| {
            let part = |chunk: &Chunk| {
                let (first_ns, last_ns) = (chunk.header.earliest_ns, chunk.header.latest_ns + 1);
                let share = (last_ns - time_ns) as f64 / (last_ns - first_ns) as f64;
                share.clamp(0.0, 1.0) * (chunk.end() - chunk.offset) as f64
            };
            self.chunks(&AGING).map(part).sum::<f64>() as u64
        };
        while early_ns < late_ns {
            match early_ns.midpoint(late_ns) {
                middle_ns if bytes_after(middle_ns) <= bytes => late_ns = middle_ns,
                middle_ns => early_ns = middle_ns + 1,
            }
        }
        early_ns
    }

    /// Says whether it left out a window, or a part of one.
    fn write(&self, detail_bytes: u64, mut to: Capped) -> io::Result<bool> {
        let span = |chunk: &Chunk| (chunk.header.earliest_ns, chunk.header.latest_ns);
        let hull = |a: (i64, i64), b: (i64, i64)| (a.0.min(b.0), a.1.max(b.1));
        let run = self.chunks(&AGING).map(span).reduce(hull).unwrap_or_default();
        let (mut cutoff_ns, mut windows) = (self.cutoff_ns(detail_bytes, run), self.windows()?);
        // Only the latest window is ever cut in two.
        if let Some(cut) = windows.iter().rev().skip(1).find(|window| window.0 < cutoff_ns) {
            cutoff_ns = cutoff_ns.max(cut.1 + 1);
        }
        let has_dropped = windows.first().is_some_and(|first| first.0 < cutoff_ns);
        windows.retain(|window| window.1 > cutoff_ns);
        windows.iter_mut().for_each(|window| window.0 = window.0.max(cutoff_ns));
        let mut captures: Vec<_> = self.chunks(&[graph_nodes::TABLE]).map(span).collect();
        captures.retain(|_| self.keeps_graphs);
        captures.sort_unstable();

        // Powers of two, so that the spans of one copy lie within those of the next.
        let spacing_ns = |rows: u64| ((run.1 - run.0) as u64 / rows).next_power_of_two() as i64;
        let progress_ns = spacing_ns((self.limit >> 10).clamp(1 << 6, 1 << 17));
        let reading_ns = spacing_ns((self.limit >> 13).clamp(1 << 4, 1 << 13));
        let mut writer = Writer::new(to, Compression::Small).sorted();
        let (mut live, mut read, mut joined) = (LiveBlocks::default(), HashMap::default(), None);
        for chunk in &self.index.chunks {
            let (first_ns, last_ns) = span(chunk);
            let table = match chunk.header.content {
                Content::Rows(table) if table == coverage::TABLE => continue,
                Content::Rows(table) if table == graph_nodes::TABLE && !self.keeps_graphs => {
                    continue;
                }
                Content::Rows(table) if table != graph_nodes::TABLE => Some(table),
                _ => None,
            };
            let is_thinned = |table| [sensors::TABLE, progress::TABLE].contains(&table);
            let is_whole = chunk.header.rows >= SMALL_ROWS && first_ns >= cutoff_ns;
            let Some(table) = table.filter(|&table| is_thinned(table) || !is_whole) else {
                let mut bytes = vec![0; (chunk.end() - chunk.offset) as usize];
                self.old.read_at(chunk.offset, &mut bytes)?;
                to.write_all(&bytes)?;
                continue;
            };
            if last_ns < cutoff_ns && AGING[..3].contains(&table) {
                continue;
            }
            let mut batch = self.decode(table, chunk)?;
            writer.set_rank(batch.rank);
            if table == progress::TABLE {
                for row in batch.records() {
                    join(&mut joined, row, progress_ns)
                        .into_iter()
                        .for_each(|row| writer.push(row));
                }
            } else if table == sensors::TABLE {
                for row in batch.records::<sensors::Row>() {
                    let slot = row.time_ns / reading_ns;
                    let is_new = read.insert((row.sensor, row.device), slot) != Some(slot);
                    let is_spaced = is_new || row.time_ns > run.1 - 4 * LAG_NS;
                    let is_sample = row.sensor == word::POWER_SAMPLE_W;
                    if is_spaced && !is_sample || within(&windows, row.time_ns, LAG_NS) {
                        writer.push(row);
                    }
                }
            } else {
                if table == memory_events::TABLE {
                    let rows = batch.records::<memory_events::Row>();
                    rows.filter(|row| row.time_ns < cutoff_ns).for_each(|row| live.push(row));
                }
                let is_captured = |batch: &Batch, row: usize| {
                    let is_operator =
                        table == ranges::TABLE && batch.columns[ranges::col::sampled][row] == 1;
                    (is_operator || table == collective_calls::TABLE)
                        && within(&captures, batch.columns[0][row], LAG_NS)
                };
                if AGING.contains(&table) {
                    batch.retain(|it, row| it.columns[0][row] >= cutoff_ns || is_captured(it, row));
                }
                writer.push_batch(batch);
            }
            writer.status()?;
        }
        joined.into_iter().for_each(|row| writer.push(row));
        live.take().for_each(|row| writer.push(row));
        windows
            .iter()
            .for_each(|&(start_ns, end_ns)| writer.push(coverage::Row { start_ns, end_ns }));
        if self.index.finished { writer.finish().map(drop) } else { writer.flush() }?;
        Ok(has_dropped)
    }
}

/// Adds a row to the open one if they start in the same span, or else returns the open one.
fn join(
    open: &mut Option<progress::Row>,
    row: progress::Row,
    span_ns: i64,
) -> Option<progress::Row> {
    let Some(open) = open.as_mut().filter(|it| it.start_ns / span_ns == row.start_ns / span_ns)
    else {
        return open.replace(row);
    };
    *open = progress::Row {
        start_ns: open.start_ns,
        count: open.count + row.count,
        total_ns: open.total_ns + row.total_ns,
        max_ns: open.max_ns.max(row.max_ns),
        peak_allocated_bytes: open.peak_allocated_bytes.max(row.peak_allocated_bytes),
        peak_reserved_bytes: open.peak_reserved_bytes.max(row.peak_reserved_bytes),
        ..row
    };
    None
}
