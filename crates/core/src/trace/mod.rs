//! An open trace: the chunks of one or more files, and a selection of them.

mod batches;
mod damage;
mod duplicates;
mod file_name;
mod memo;
mod ordered;
mod part;
mod process;
mod ranks;
mod runs;
mod save;
mod scan;
mod selection;

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use gpuscope_format::schema::{self, metadata};
use gpuscope_format::{Projection, Record, StrId, Table, word};

pub use self::batches::Batches;
use self::duplicates::Duplicates;
pub(crate) use self::file_name::FileName;
pub use self::ordered::{Ordered, Rows};
pub use self::part::Part;
pub(crate) use self::process::UNIX_TIMES_NS;
pub use self::scan::Scan;
pub use self::selection::{Selection, Window};
use crate::cache::Key;
use crate::diagnostics::{Diagnostic, Diagnostics};
use crate::{Control, Error, Frame, Result, Strings};

/// Cheap to clone. Nothing but chunk headers and strings is held in memory.
#[derive(Clone)]
pub struct Trace {
    files: Arc<Files>,
    view: Arc<View>,
    /// The view that selects everything.
    whole: Arc<View>,
    control: Control,
}

#[derive(Default)]
struct Files {
    parts: Vec<Part>,
    /// The parts that hold each rank, so that a scan of one rank does not visit them all.
    by_rank: BTreeMap<i64, Vec<usize>>,
    strings: Strings,
    read_ahead: batches::ReadAhead,
    /// What opening showed.
    opening: Diagnostics,
    /// Chunks that turned out to be bad when read, by part and position, with their row counts.
    bad_chunks: Mutex<BTreeMap<(usize, usize), (Diagnostic, i64)>>,
}

/// A selection, and what analyses have found out about it.
struct View {
    selection: Selection,
    notes: Mutex<Diagnostics>,
    /// The oldest first.
    memos: Mutex<Vec<(String, Arc<dyn Any + Send + Sync>)>>,
    /// The time that its cached results took to compute.
    spent: Mutex<Duration>,
    fingerprint: OnceLock<Key>,
}

impl View {
    fn new(selection: Selection) -> Arc<View> {
        let (notes, memos, spent, fingerprint) = Default::default();
        Arc::new(View { selection, notes, memos, spent, fingerprint })
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Files {
    fn add(&mut self, parts: Vec<Part>) -> Result<()> {
        let first = self.parts.len();
        let mut bad_strings = Vec::new();
        for mut part in parts {
            bad_strings.push(part.read_strings(&mut self.strings)?);
            self.parts.push(part);
        }
        self.strings.demangle_new();
        let folder = file_name::common_folder(self.parts.iter().map(|part| part.path.as_path()));
        let all = process::list(&mut self.parts, &folder, &self.strings);
        let mut kept: Vec<_> = all.iter().collect();
        if first == 0 {
            let duplicates = Duplicates { parts: &self.parts, strings: &self.strings };
            duplicates.keep_last_snapshots(&mut kept, &mut self.opening);
            duplicates.drop_copies(&mut kept, &mut self.opening);
            runs::keep_one_run(&mut kept, &self.parts, &folder, &mut self.opening)?;
            runs::note_missing_ranks(&kept, &self.strings, &mut self.opening);
        }
        ranks::assign(kept, &mut self.parts, &mut self.opening);
        for process in &all {
            let part = &mut self.parts[process.part];
            if !part.assignments.contains_key(&process.declared) {
                part.left_out.insert(process.declared);
            }
        }
        for (part, bad) in self.parts.split_off(first).into_iter().zip(bad_strings) {
            if part.assignments.is_empty() && !part.left_out.is_empty() {
                continue;
            }
            part.add_damage(&mut self.opening);
            for (position, cause) in bad {
                let found = part.bad_chunk(&part.index.chunks[position], &cause);
                lock(&self.bad_chunks).insert((self.parts.len(), position), (found, 1));
            }
            self.parts.push(part);
        }
        for (index, part) in self.parts.iter().enumerate() {
            let ranks: BTreeSet<i64> = part.assignments.values().map(|own| own.rank).collect();
            ranks.into_iter().for_each(|rank| self.by_rank.entry(rank).or_default().push(index));
        }
        Ok(())
    }
}

impl Trace {
    pub fn new(parts: Vec<Part>) -> Result<Trace> {
        Trace::of(Files::default(), parts)
    }

    /// This trace with more parts. The ranks that it has already given stay as they are.
    pub fn with(self, parts: Vec<Part>) -> Result<Trace> {
        let Files { parts: known, strings, opening, bad_chunks, .. } = &*self.files;
        let (strings, opening) = (strings.clone(), opening.clone());
        let (known, bad_chunks) = (known.clone(), Mutex::new(lock(bad_chunks).clone()));
        Trace::of(Files { parts: known, strings, opening, bad_chunks, ..Files::default() }, parts)
    }

    fn of(mut files: Files, parts: Vec<Part>) -> Result<Trace> {
        files.add(parts)?;
        let (files, view) = (Arc::new(files), View::new(Selection::ALL));
        Ok(Trace { files, whole: view.clone(), view, control: Control::default() })
    }

    /// The part of this trace that is also in `selection`.
    pub fn select(&self, selection: Selection) -> Trace {
        match self.view.selection.intersect(selection) {
            same if same == self.view.selection => self.clone(),
            narrower => Trace { view: View::new(narrower), ..self.clone() },
        }
    }

    /// This trace with nothing left out. What is remembered on it serves every selection.
    pub fn whole(&self) -> Trace {
        Trace { view: self.whole.clone(), ..self.clone() }
    }

    /// This trace with the rows of every device, whichever it selects.
    pub fn with_all_devices(&self) -> Trace {
        match &self.view.selection {
            Selection { devices: None, .. } => self.clone(),
            some => self.whole().select(Selection { devices: None, ..some.clone() }),
        }
    }

    /// This trace, with its scans reporting to `control`.
    pub fn with_control(&self, control: &Control) -> Trace {
        Trace { control: control.clone(), ..self.clone() }
    }

    pub fn control(&self) -> &Control {
        &self.control
    }

    pub fn selection(&self) -> &Selection {
        &self.view.selection
    }

    pub fn window(&self) -> Window {
        self.view.selection.window
    }

    pub fn strings(&self) -> &Strings {
        &self.files.strings
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.parts.iter().map(|part| part.path.as_path())
    }

    /// How messages name this trace.
    pub fn label(&self) -> String {
        let first = self.paths().next().map_or("the trace".into(), Path::to_string_lossy);
        match self.files.parts.len() {
            0 | 1 => first.into(),
            count => format!("{first} (and {} more)", count - 1),
        }
    }

    /// The error for an analysis that lacks its input, as in `missing("power readings", "...")`.
    pub fn missing(&self, what: &str, how_to_record: &str) -> Error {
        let scope = if self.view.selection == Selection::ALL { "" } else { " in this selection" };
        Error::MissingData(format!("{} has no {what}{scope}. {how_to_record}", self.label()))
    }

    /// The selected ranks, in order.
    pub fn ranks(&self) -> Vec<i64> {
        self.files
            .by_rank
            .keys()
            .copied()
            .filter(|&rank| self.view.selection.has_rank(rank))
            .collect()
    }

    /// The first and last time of any event, cut to the window. It reads no rows.
    pub fn span(&self) -> Option<(i64, i64)> {
        let events = schema::ALL.iter().filter(|&&table| table != schema::coverage::TABLE);
        let spans = events.filter_map(|table| self.scan(table, &[]).span());
        spans.reduce(process::hull)
    }

    /// Starts a pass over some columns of a table's selected rows.
    pub fn scan(&self, table: &'static Table, columns: &[gpuscope_format::Column]) -> Scan {
        Scan::new(self.clone(), table, Projection::of(columns))
    }

    /// Starts a pass over all the columns of a table's selected rows.
    pub fn scan_all(&self, table: &'static Table) -> Scan {
        Scan::new(self.clone(), table, Projection::ALL)
    }

    /// Every selected row of a small table such as `devices`, each with its rank.
    pub fn records<R: Record>(&self) -> Result<Vec<(i64, R)>> {
        let mut rows = Vec::new();
        for batch in self.scan_all(R::TABLE).batches() {
            let batch = batch?;
            rows.extend(batch.records().map(|row| (batch.rank.unwrap_or_default(), row)));
        }
        Ok(rows)
    }

    /// The rows of `metadata` with this key, each with its rank.
    pub fn metadata(&self, key: &str) -> Result<Vec<(i64, metadata::Row)>> {
        let all = self.memo("metadata", || self.records::<metadata::Row>())?;
        Ok(all.iter().filter(|(_, row)| self.strings().get(row.key) == key).copied().collect())
    }

    /// The first value that a rank's `metadata` has for this key.
    pub fn fact(&self, rank: i64, key: &str) -> Result<Option<&str>> {
        let found = self.whole().metadata(key)?.into_iter().find(|(of, _)| *of == rank);
        Ok(found.and_then(|(_, row)| row.value).map(|value| self.strings().get(value)))
    }

    /// Records what an analysis skipped or assumed. Saying the same again replaces the count.
    pub fn note(&self, severity: StrId, rank: i64, code: &str, count: i64, message: &str) {
        if count > 0 {
            lock(&self.view.notes).set(Diagnostic::new(severity, Some(rank), code, message), count);
        }
    }

    /// What is known so far to be wrong with the files themselves.
    fn file_diagnostics(&self) -> Diagnostics {
        let mut all = self.files.opening.clone();
        for (found, count) in lock(&self.files.bad_chunks).values() {
            all.add(found.clone(), *count);
        }
        all
    }

    /// The messages about damaged files, as far as reading has found them.
    pub fn damage(&self) -> Vec<String> {
        let all = self.file_diagnostics();
        let grave = all
            .iter()
            .filter(|(found, _)| found.severity != word::INFO && found.code != runs::RANKS_MISSING);
        grave.map(|(found, _)| found.message.to_string()).collect()
    }

    /// The diagnostics stored in the files, and those that reading and analysis have added so far.
    /// [`crate::analysis::diagnostics`] makes them complete first.
    pub fn diagnostics_so_far(&self) -> Result<Frame> {
        let stored = self.records::<schema::diagnostics::Row>()?;
        let mut all = self.file_diagnostics();
        for (rank, row) in stored {
            let (code, message) = (self.strings().get(row.code), self.strings().get(row.message));
            if code != runs::RANKS_MISSING {
                all.add(Diagnostic::new(row.severity, Some(rank), code, message), row.count);
            }
        }
        // An exported trace already holds the notes that analysing it will add.
        lock(&self.view.notes).iter().for_each(|(found, count)| all.set(found.clone(), count));
        Ok(all.select(self.selection()).frame())
    }
}
