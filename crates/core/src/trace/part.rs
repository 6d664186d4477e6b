//! One file of a trace, and the decoding of its chunks into the trace's own ids.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpuscope_format::schema::{
    counters, kernels, metadata, operations, stacks, unfinished_kernels,
};
use gpuscope_format::{
    Batch, Cell, Chunk, Column, Content, Corrupt, Index, Kind, MASKED, NULL, Projection, Source,
    StrId, Table, decode_rows, decode_strings, is_secret, limits, word,
};

use crate::cache::Key;
use crate::{Error, Result, Strings};

/// Columns that may hold mangled C++ names.
const SYMBOLS: [(&Table, Column); 5] = [
    (unfinished_kernels::TABLE, unfinished_kernels::col::name),
    (kernels::TABLE, kernels::col::name),
    (counters::TABLE, counters::col::name),
    (operations::TABLE, operations::col::name),
    (stacks::TABLE, stacks::col::function),
];

/// The rank that one of a file's processes has in the trace.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Assignment {
    pub rank: i64,
    /// Keeps stack ids apart when several files share a rank.
    pub stack_offset: i64,
}

/// A native file, or the result of an import. [`crate::Trace::new`] joins parts.
#[derive(Clone)]
pub struct Part {
    pub(super) path: PathBuf,
    pub(super) source: Arc<dyn Source>,
    pub(super) index: Index,
    /// By the rank in the file.
    pub(super) assignments: BTreeMap<Option<i64>, Assignment>,
    /// The ranks in the file whose rows another file holds too.
    pub(super) left_out: BTreeSet<Option<i64>>,
    pub(super) time_offset_ns: i64,
    /// Changes whenever the file does. Scratch storage, which nothing else can change, has none.
    pub(super) identity: Option<Key>,
    /// The trace's id for each id of this file.
    string_ids: Vec<StrId>,
    /// Names such as `HF_TOKEN`, whose values in `metadata` are read as `masked`.
    secret_names: BTreeSet<i64>,
    masked: i64,
}

impl Part {
    /// Opens a native trace file.
    pub fn open(path: &Path) -> Result<Part> {
        let file = File::open(path).map_err(|error| Error::read(path, error))?;
        let identity = Some(Key::of_file(&file).map_err(|error| Error::read(path, error))?);
        Ok(Part { identity, ..Part::new(path.into(), Arc::new(file))? })
    }

    /// Opens a native trace from any source. `path` names it in messages.
    pub fn new(path: PathBuf, source: Arc<dyn Source>) -> Result<Part> {
        let index = Index::read(&*source).map_err(|error| Error::read(&path, error))?;
        let string_ids = (0..word::ALL.len() as u32).map(StrId).collect();
        Ok(Part {
            path,
            source,
            index,
            assignments: BTreeMap::new(),
            left_out: BTreeSet::new(),
            time_offset_ns: 0,
            identity: None,
            string_ids,
            secret_names: BTreeSet::new(),
            masked: NULL,
        })
    }

    pub(crate) fn with_defaults(
        mut self,
        default_rank: Option<i64>,
        time_offset_ns: i64,
    ) -> Result<Part> {
        let default_rank = default_rank.filter(|rank| (0..=i32::MAX.into()).contains(rank));
        for Chunk { header, .. } in &mut self.index.chunks {
            header.rank = header.rank.or(default_rank);
            let fits = |time: i64| {
                time.saturating_add(time_offset_ns).unsigned_abs() <= limits::TIME_NS as u64
            };
            if !fits(header.earliest_ns) || !fits(header.latest_ns) {
                return Err(Error::read(&self.path, "its times are beyond the limit of 2^62 ns"));
            }
        }
        Ok(Part { time_offset_ns, ..self })
    }

    /// The chunks that hold rows, each with its position in the index.
    pub(super) fn row_chunks(&self) -> impl Iterator<Item = (usize, &'static Table, &Chunk)> {
        let chunks = self.index.chunks.iter().enumerate();
        chunks.filter_map(|(position, chunk)| match chunk.header.content {
            Content::Rows(table) if !self.left_out.contains(&chunk.header.rank) => {
                Some((position, table, chunk))
            }
            _ => None,
        })
    }

    /// A chunk's earliest start and latest end, on the trace's clock.
    pub(super) fn span(&self, chunk: &Chunk) -> (i64, i64) {
        let offset = self.time_offset_ns;
        (chunk.header.earliest_ns + offset, chunk.header.latest_ns + offset)
    }

    /// Adds this file's strings to `strings`, and returns the string chunks that were unreadable.
    pub(super) fn read_strings(&mut self, strings: &mut Strings) -> Result<Vec<(usize, Corrupt)>> {
        let mut bad = Vec::new();
        let mut full = false;
        let chunks = self.index.chunks.iter().enumerate();
        for (position, chunk) in chunks.filter(|(_, c)| c.header.content == Content::Strings) {
            let ids = &mut self.string_ids;
            let add = |StrId(id), text: &str| {
                ids.resize(ids.len().max(id as usize + 1), word::UNKNOWN);
                match strings.intern(text) {
                    Some(global) => ids[id as usize] = global,
                    None => full = true,
                }
                if text.len() < 64 && !text.contains(' ') && is_secret(text, "Any") {
                    self.secret_names.insert(ids[id as usize].to_cell());
                    self.masked = strings.intern(MASKED).map_or(NULL, Cell::to_cell);
                }
            };
            let body = chunk.body(&*self.source);
            if let Err(cause) = body.and_then(|body| decode_strings(&chunk.header, &body, add)) {
                bad.push((position, cause));
            }
            if full {
                return Err(Error::read(&self.path, "its names are over the limit of 1 GiB"));
            }
        }
        Ok(bad)
    }

    /// Decodes a chunk of rows. Given `strings`, it also demangles.
    pub(super) fn decode(
        &self,
        table: &'static Table,
        chunk: &Chunk,
        mut wanted: Projection,
        strings: Option<&Strings>,
    ) -> Result<Batch, Corrupt> {
        let raw_names = table == kernels::TABLE && wanted.contains(kernels::col::raw_name);
        if raw_names {
            wanted = wanted.with(kernels::col::name);
        }
        let secrets = table == metadata::TABLE && !self.secret_names.is_empty();
        if secrets {
            wanted = wanted.with(metadata::col::key);
        }
        let mut batch = decode_rows(table, &chunk.header, &chunk.body(&*self.source)?, wanted)?;
        let assigned = self.assignments.get(&batch.rank).copied().unwrap_or_default();
        batch.rank = Some(assigned.rank);
        let last_time = if wanted.wants_durations() { 0 } else { usize::MAX };
        let times = table.time_columns().map_or(0..0, |(_, end)| 0..end.min(last_time) + 1);
        for (column, (info, cells)) in table.columns.iter().zip(&mut batch.columns).enumerate() {
            match (info.kind, info.name) {
                (Kind::Str, _) => self.translate(cells, info.required),
                (_, "stack") => shift(cells, assigned.stack_offset),
                _ if times.contains(&column) => shift(cells, self.time_offset_ns),
                _ => {}
            }
        }
        if secrets {
            let keys = batch.columns[metadata::col::key].clone();
            let rows = batch.columns[metadata::col::value].iter_mut().zip(keys);
            rows.filter(|(_, key)| self.secret_names.contains(key))
                .for_each(|(value, _)| *value = self.masked);
        }
        if let Some(strings) = strings {
            demangle(&mut batch, strings, raw_names);
        }
        Ok(batch)
    }

    fn translate(&self, cells: &mut [i64], required: bool) {
        for cell in cells.iter_mut().filter(|cell| required || **cell != NULL) {
            *cell = self.string_ids.get(*cell as usize).unwrap_or(&word::UNKNOWN).to_cell();
        }
    }
}

fn shift(cells: &mut [i64], by: i64) {
    if by != 0 {
        cells.iter_mut().filter(|cell| **cell != NULL).for_each(|c| *c = c.wrapping_add(by));
    }
}

fn demangle(batch: &mut Batch, strings: &Strings, raw_names: bool) {
    if raw_names {
        let mut raw = std::mem::take(&mut batch.columns[kernels::col::raw_name]);
        let pairs = raw.iter_mut().zip(&batch.columns[kernels::col::name]);
        pairs.filter(|(raw, _)| **raw == NULL).for_each(|(raw, name)| *raw = *name);
        let names = || batch.columns[kernels::col::name].clone();
        batch.columns[kernels::col::raw_name] = if raw.is_empty() { names() } else { raw };
    }
    if let Some(&(_, column)) = SYMBOLS.iter().find(|(table, _)| *table == batch.table) {
        for cell in batch.columns[column].iter_mut().filter(|cell| **cell != NULL) {
            *cell = strings.demangled(StrId::from_cell(*cell)).to_cell();
        }
    }
}
