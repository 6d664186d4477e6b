//! A SQLite file that nobody vouches for: opened read-only, with nothing in it allowed to run.
//!
//! SQLite itself is asked only for the columns of plain tables. Views, triggers, virtual tables and
//! generated columns are all programs that the file's author wrote.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gpuscope_format::NULL;
use rayon::prelude::*;
use rusqlite::config::DbConfig;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::limits::Limit;
use rusqlite::{Connection, OpenFlags};

use super::pages::{Pages, Rows, Slot};
use crate::Control;

const MAX_TABLES: usize = 4096;
const MAX_DEFINITION_BYTES: i32 = 1 << 20;
/// Listing the largest allowed schema takes far fewer of SQLite's instructions than this.
const MAX_INSTRUCTIONS: i32 = 10_000_000;
/// What one thread reads at a time.
const SLICE_BYTES: usize = 128 << 10;

pub struct Database {
    connection: Connection,
    pages: Pages,
    control: Control,
    /// For each name in lower case, its root page if it is a plain table and nothing else.
    roots: BTreeMap<String, Option<u32>>,
    /// How many pages or rows of each table could not be read.
    pub damage: RefCell<BTreeMap<&'static str, i64>>,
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

fn failed(error: rusqlite::Error) -> io::Error {
    io::Error::other(format!("its SQLite database is damaged ({error})"))
}

fn refuse<T>(table: &str, what: &str) -> io::Result<T> {
    Err(io::Error::other(format!(
        "its {table} {what}, which no export has, and gpuscope runs nothing that a file holds"
    )))
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let escape = |&byte: &u8| if byte == b'/' { "/".into() } else { format!("%{byte:02X}") };
    let path: String = path.as_os_str().as_bytes().iter().map(escape).collect();
    // As `immutable`, the file is never locked, and no journal beside it is read or written.
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
    let mut connection = Connection::open_with_flags(format!("file://{path}?immutable=1"), flags)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DEFENSIVE, true)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_TRUSTED_SCHEMA, false)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false)?;
    connection.set_limit(Limit::SQLITE_LIMIT_LENGTH, MAX_DEFINITION_BYTES)?;
    connection.progress_handler(MAX_INSTRUCTIONS, Some(|| true))?;
    connection.execute_batch("PRAGMA cell_size_check = ON")?;
    connection.authorizer(Some(|context: AuthContext| match context.action {
        AuthAction::Select
        | AuthAction::Read { table_name: "sqlite_master" | "sqlite_schema", .. }
        | AuthAction::Pragma { pragma_name: "table_xinfo", .. } => Authorization::Allow,
        _ => Authorization::Deny,
    }))?;
    Ok(connection)
}

fn roots(connection: &Connection) -> rusqlite::Result<BTreeMap<String, Option<u32>>> {
    let sql =
        "SELECT name, rootpage, sql FROM sqlite_schema WHERE type NOT IN ('index', 'trigger')";
    let mut roots = BTreeMap::new();
    for entry in connection.prepare(sql)?.query_map([], |row| row.try_into())?.take(MAX_TABLES) {
        let (name, root, sql): (String, Option<u32>, Option<String>) = entry?;
        let root = root.filter(|_| sql.is_some_and(|sql| sql.starts_with("CREATE TABLE ")));
        roots.entry(name.to_ascii_lowercase()).and_modify(|twice| *twice = None).or_insert(root);
    }
    Ok(roots)
}

impl Database {
    pub fn open(path: &Path, control: &Control) -> io::Result<Database> {
        let pages = Pages::new(File::open(path)?)?;
        let connection = connect(&std::path::absolute(path)?).map_err(failed)?;
        let roots = roots(&connection).map_err(failed)?;
        let (control, damage) = (control.clone(), RefCell::default());
        Ok(Database { connection, pages, control, roots, damage })
    }

    pub fn has(&self, table: &str) -> bool {
        self.roots.contains_key(&table.to_ascii_lowercase())
    }

    /// What to do with each stored column, up to the last that is wanted.
    fn slots(&self, table: &str, wanted: &[&str]) -> io::Result<Vec<Slot>> {
        let list = || -> rusqlite::Result<Vec<(String, String, i64, i64)>> {
            let mut statement = self.connection.prepare(&format!("PRAGMA table_xinfo({table})"))?;
            let columns = statement.query_map([], |row| {
                Ok((row.get("name")?, row.get("type")?, row.get("pk")?, row.get("hidden")?))
            });
            columns?.collect()
        };
        let columns = list().map_err(failed)?;
        if columns.iter().any(|&(.., hidden)| hidden != 0) {
            return refuse(table, "has computed columns");
        }
        let single_key = columns.iter().all(|&(_, _, key, _)| key <= 1);
        let slot = |(name, kind, key, _): &(String, String, i64, i64)| match wanted
            .iter()
            .position(|column| column.trim_start_matches('$').eq_ignore_ascii_case(name))
        {
            None => Slot::Skip,
            Some(at) if wanted[at].starts_with('$') => Slot::Text(at),
            Some(at) if *key == 1 && single_key && kind.eq_ignore_ascii_case("INTEGER") => {
                Slot::RowId(at)
            }
            Some(at) => Slot::Integer(at),
        };
        let mut slots: Vec<Slot> = columns.iter().map(slot).collect();
        while slots.pop_if(|slot| matches!(slot, Slot::Skip)).is_some() {}
        Ok(slots)
    }

    /// Calls `each` with the rows of a table in order, while other threads read ahead.
    ///
    /// A column whose name starts with `$` holds text, and any other holds integers.
    pub fn scan<const N: usize>(
        &self,
        table: &'static str,
        columns: [&str; N],
        mut each: impl FnMut(Row<N>) + Send,
    ) -> io::Result<()> {
        let root = match self.roots.get(&table.to_ascii_lowercase()) {
            None => return Ok(()),
            Some(None) => return refuse(table, "is a view or a virtual table"),
            Some(Some(root)) => *root,
        };
        let (pages, slots) = (&self.pages, self.slots(table, &columns)?);
        let (leaves, mut bad) = pages.leaves(root);
        let slice_pages = SLICE_BYTES / pages.page_bytes;
        let mut ready: Vec<Rows<N>> = Vec::new();
        for wave in leaves.chunks(8 * slice_pages * rayon::current_num_threads()).chain([&[][..]]) {
            let hand_over = || {
                for Rows { cells, texts, .. } in &ready {
                    for cells in cells {
                        each(Row {
                            cells: cells.map(|cell| (cell != NULL).then_some(cell)),
                            texts,
                        });
                    }
                }
            };
            let read = || {
                wave.par_chunks(slice_pages)
                    .with_max_len(1)
                    .map(|leaves| pages.rows(leaves, &slots))
                    .collect()
            };
            ready = rayon::join(hand_over, read).1;
            bad += ready.iter().map(|rows| rows.bad).sum::<i64>();
            self.control
                .advance((wave.len() * pages.page_bytes) as u64)
                .map_err(io::Error::other)?;
        }
        if bad > 0 {
            self.damage.borrow_mut().insert(table, bad);
        }
        Ok(())
    }
}
