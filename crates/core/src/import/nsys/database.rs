//! A SQLite file that nobody vouches for: opened read-only, with nothing in it allowed to run.
//!
//! Only stored columns of plain tables are read. Views, triggers, virtual tables and generated
//! columns are all programs that the file's author wrote.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use gpuscope_format::NULL;
use rayon::prelude::*;
use rusqlite::config::DbConfig;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::limits::Limit;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OpenFlags};

use crate::Control;

const MAX_CELL_BYTES: i32 = 16 << 20;
const MAX_TABLES: usize = 4096;
/// The rows that one thread reads at a time.
const SLICE_ROWS: u64 = 1 << 14;
/// No row is stored in less, so a table that gives more has pages that lead in circles.
const MIN_ROW_BYTES: u64 = 5;

pub struct Database {
    path: PathBuf,
    pub size: u64,
    control: Control,
    idle: Mutex<Vec<Connection>>,
    /// For each name in lower case, whether it is that of a plain table and of nothing else.
    objects: BTreeMap<String, bool>,
    /// The tables that could not be read to their end, and why.
    pub damage: Mutex<BTreeMap<&'static str, String>>,
}

/// Some rows of a table. A text cell holds its position in `texts`.
#[derive(Default)]
struct Slice {
    cells: Vec<i64>,
    texts: Vec<String>,
}

/// A row of the columns that were asked for. Those that the table lacks are null.
pub struct Row<'a, const N: usize> {
    pub cells: [Option<i64>; N],
    texts: &'a [String],
}

impl<const N: usize> Row<'_, N> {
    /// The text that a cell of a text column stands for.
    pub fn text(&self, cell: Option<i64>) -> Option<&str> {
        cell.map(|position| self.texts[position as usize].as_str())
    }
}

/// A column's name. One that starts with `$` holds text, and any other holds integers.
pub type Column = &'static str;

fn failed(error: rusqlite::Error) -> io::Error {
    io::Error::other(format!("its SQLite database is damaged ({error})"))
}

impl Database {
    pub fn open(path: &Path, control: &Control) -> io::Result<Database> {
        let (path, size) = (std::path::absolute(path)?, path.metadata()?.len());
        let (idle, objects, damage) = Default::default();
        let mut database = Database { path, size, control: control.clone(), idle, objects, damage };
        let sql = "SELECT name, type, sql FROM sqlite_schema WHERE type IS NOT 'index'";
        let listed: Vec<(String, String, Option<String>)> = database
            .with(|connection| {
                let mut statement = connection.prepare(sql)?;
                statement.query_map([], |row| row.try_into())?.take(MAX_TABLES).collect()
            })
            .map_err(failed)?;
        for (name, kind, sql) in listed {
            let plain = kind == "table" && sql.is_some_and(|sql| sql.starts_with("CREATE TABLE "));
            if kind != "trigger" {
                *database.objects.entry(name.to_ascii_lowercase()).or_insert(true) &= plain;
            }
        }
        Ok(database)
    }

    fn connect(&self) -> rusqlite::Result<Connection> {
        // As `immutable`, the file is never locked, and no journal beside it is read or written.
        let mut uri = String::from("file://");
        for &byte in self.path.as_os_str().as_bytes() {
            let _ = if byte == b'/' { write!(uri, "/") } else { write!(uri, "%{byte:02X}") };
        }
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY
            | OpenFlags::SQLITE_OPEN_URI
            | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let mut connection = Connection::open_with_flags(uri + "?immutable=1", flags)?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DEFENSIVE, true)?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_TRUSTED_SCHEMA, false)?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false)?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false)?;
        connection.set_limit(Limit::SQLITE_LIMIT_LENGTH, MAX_CELL_BYTES)?;
        connection.set_limit(Limit::SQLITE_LIMIT_ATTACHED, 0)?;
        // An honest file needs a few instructions for each of its bytes.
        let (control, mut budget) = (self.control.clone(), self.size / 1000 + 1000);
        connection.progress_handler(
            64_000,
            Some(move || {
                budget = budget.saturating_sub(1);
                budget == 0 || control.check().is_err()
            }),
        )?;
        connection.execute_batch("PRAGMA cell_size_check = ON; PRAGMA cache_size = 64")?;
        connection.authorizer(Some(|context: AuthContext| match context.action {
            AuthAction::Select
            | AuthAction::Read { .. }
            | AuthAction::Pragma { pragma_name: "table_xinfo", .. } => Authorization::Allow,
            _ => Authorization::Deny,
        }))?;
        Ok(connection)
    }

    fn with<T>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<T> {
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let spare = idle().pop();
        let connection = match spare {
            Some(connection) => connection,
            None => self.connect()?,
        };
        let result = work(&connection);
        idle().push(connection);
        result
    }

    pub fn has(&self, table: &str) -> bool {
        self.objects.contains_key(&table.to_ascii_lowercase())
    }

    /// The names of a table's columns in lower case, or none if there is no such table.
    pub fn columns(&self, table: &str) -> io::Result<Vec<String>> {
        let refuse = |what| {
            Err(io::Error::other(format!(
                "its {table} {what}, which no export has, and gpuscope runs nothing that a file holds"
            )))
        };
        match self.objects.get(&table.to_ascii_lowercase()) {
            None => return Ok(Vec::new()),
            Some(false) => return refuse("is a view or a virtual table"),
            Some(true) => {}
        }
        let columns: Vec<(String, i64)> = self
            .with(|connection| {
                let mut statement = connection.prepare(&format!("PRAGMA table_xinfo({table})"))?;
                statement.query_map([], |row| Ok((row.get("name")?, row.get("hidden")?)))?.collect()
            })
            .map_err(failed)?;
        if columns.iter().any(|(_, hidden)| *hidden != 0) {
            return refuse("has computed columns");
        }
        Ok(columns.into_iter().map(|(name, _)| name.to_ascii_lowercase()).collect())
    }

    /// The first and last rowid of a table that has rows, and rowids that can be trusted.
    fn rowids(&self, table: &str) -> io::Result<Option<(i64, i64)>> {
        let columns = self.columns(table)?;
        if columns.is_empty() || columns.iter().any(|name| name == "_rowid_") {
            return Ok(None);
        }
        let end = |order| {
            let sql =
                format!("SELECT _rowid_ FROM {table} NOT INDEXED ORDER BY _rowid_ {order} LIMIT 1");
            self.with(|connection| connection.query_row(&sql, [], |row| row.get::<_, i64>(0))).ok()
        };
        Ok(end("ASC")
            .zip(end("DESC"))
            .filter(|&(first, last)| first <= last && last.abs_diff(first) < self.size))
    }

    /// About how many rows a table has. It reads none of them.
    pub fn estimate(&self, table: &str) -> io::Result<u64> {
        Ok(self.rowids(table)?.map_or(0, |(first, last)| last.abs_diff(first) + 1))
    }

    /// Calls `each` with the rows of a table in order, while other threads read ahead.
    pub fn scan<const N: usize>(
        &self,
        table: &'static str,
        columns: [Column; N],
        mut each: impl FnMut(Row<N>) + Send,
    ) -> io::Result<()> {
        let present = self.columns(table)?;
        if present.is_empty() {
            return Ok(());
        }
        let name = |column: &Column| column.trim_start_matches('$');
        let wanted: Vec<(usize, Column)> = columns
            .into_iter()
            .enumerate()
            .filter(|(_, column)| present.contains(&name(column).to_ascii_lowercase()))
            .collect();
        let list: String =
            wanted.iter().map(|(_, column)| format!("[{}], ", name(column))).collect();
        let select = format!("SELECT {list}NULL FROM {table} NOT INDEXED");
        let queries: Vec<(String, u64)> = match self.rowids(table)? {
            Some((first, last)) => {
                let slice = |from: i64| {
                    format!(
                        "{select} WHERE _rowid_ BETWEEN {from} AND {}",
                        from.saturating_add(SLICE_ROWS as i64 - 1)
                    )
                };
                (first..=last)
                    .step_by(SLICE_ROWS as usize)
                    .map(|from| (slice(from), SLICE_ROWS))
                    .collect()
            }
            None => vec![(select, u64::MAX)],
        };

        let mut allowance = self.size / MIN_ROW_BYTES;
        let mut ready: Vec<Slice> = Vec::new();
        for wave in queries.chunks(4 * rayon::current_num_threads()).chain([&[][..]]) {
            let read = |(sql, most): &(String, u64)| {
                self.read::<N>(table, sql, &wanted, allowance.min(*most))
            };
            let hand_over = || {
                for Slice { cells, texts } in &ready {
                    for cells in cells.as_chunks::<N>().0 {
                        each(Row {
                            cells: cells.map(|cell| (cell != NULL).then_some(cell)),
                            texts,
                        });
                    }
                }
            };
            ready = rayon::join(hand_over, || wave.par_iter().map(read).collect()).1;
            allowance = allowance
                .saturating_sub(ready.iter().map(|slice| (slice.cells.len() / N) as u64).sum());
            self.control.check().map_err(io::Error::other)?;
        }
        Ok(())
    }

    fn read<const N: usize>(
        &self,
        table: &'static str,
        sql: &str,
        wanted: &[(usize, Column)],
        most_rows: u64,
    ) -> Slice {
        let mut slice = Slice::default();
        slice.cells.reserve(N * most_rows.min(SLICE_ROWS) as usize);
        let mut text_bytes = 0;
        let outcome = self.with(|connection| {
            let mut statement = connection.prepare(sql)?;
            let mut rows = statement.raw_query();
            while let Some(row) = rows.next()? {
                if (slice.cells.len() / N) as u64 == most_rows || text_bytes > 2 * self.size {
                    return Ok(Some("its pages lead in circles".to_owned()));
                }
                let mut cells = [NULL; N];
                for (position, &(slot, column)) in wanted.iter().enumerate() {
                    cells[slot] = match (row.get_ref_unwrap(position), column.starts_with('$')) {
                        (ValueRef::Integer(value), false) => value,
                        (ValueRef::Real(value), false) => value as i64,
                        (ValueRef::Text(text), true) => {
                            text_bytes += text.len() as u64;
                            slice.texts.push(String::from_utf8_lossy(text).into());
                            slice.texts.len() as i64 - 1
                        }
                        _ => NULL,
                    };
                }
                slice.cells.extend(cells);
            }
            Ok(None)
        });
        if let Some(cause) = outcome.unwrap_or_else(|error| Some(error.to_string())) {
            self.damage
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .entry(table)
                .or_insert(cause);
        }
        slice
    }
}
