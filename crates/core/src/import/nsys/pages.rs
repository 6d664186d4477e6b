//! The rows of a table, straight from the pages of a SQLite file (sqlite.org/fileformat.html).
//!
//! SQLite's own cursor takes several times as long for each row, on one thread, and gives up on a
//! whole table at its first bad page.

use std::borrow::Cow;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashSet;
use gpuscope_format::NULL;

const INTERIOR: u8 = 5;
const LEAF: u8 = 13;
const MAX_ROW_BYTES: usize = 16 << 20;

/// What becomes of a stored column: its position in a row of the result, and how it is read.
#[derive(Clone, Copy)]
pub enum Slot {
    Skip,
    Integer(usize),
    Text(usize),
    /// An `INTEGER PRIMARY KEY`, whose value is the row's key.
    RowId(usize),
}

/// Some rows of a table. A text cell holds its position in `texts`.
pub struct Rows<const N: usize> {
    pub cells: Vec<[i64; N]>,
    pub texts: Vec<String>,
    /// Pages and rows that could not be read.
    pub bad: i64,
}

pub struct Pages {
    file: File,
    pub page_bytes: usize,
    /// A page without the space that extensions reserve at its end.
    usable_bytes: usize,
    count: u64,
    /// Each overflow page belongs to one row, so a scan that needs more of them is going in circles.
    overflow_read: AtomicU64,
}

fn number(bytes: &[u8], at: usize, length: usize) -> Option<usize> {
    Some(bytes.get(at..at + length)?.iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
}

#[inline(always)]
fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for _ in 0..8 {
        let byte = *bytes.split_off_first()?;
        value = value << 7 | u64::from(byte & 0x7f);
        if byte < 0x80 {
            return Some(value);
        }
    }
    Some(value << 8 | u64::from(*bytes.split_off_first()?))
}

/// The cells of a page whose header has this length, each running on to the page's end.
fn cells(page: &[u8], header_bytes: usize) -> Option<impl Iterator<Item = &[u8]>> {
    let pointers = page.get(header_bytes..header_bytes + 2 * number(page, 3, 2)?)?;
    let cell = |&pointer| page.get(usize::from(u16::from_be_bytes(pointer))..).unwrap_or_default();
    Some(pointers.as_chunks().0.iter().map(cell))
}

impl Pages {
    pub fn new(file: File) -> io::Result<Pages> {
        let (size, mut header) = (file.metadata()?.len(), [0; 100]);
        file.read_exact_at(&mut header, 0)
            .map_err(|_| io::Error::other("it is a SQLite database that is cut short"))?;
        let field = |at, length| number(&header, at, length).unwrap_or_default();
        let page_bytes = if field(16, 2) == 1 { 1 << 16 } else { field(16, 2) };
        let usable_bytes = page_bytes.saturating_sub(field(20, 1));
        if !page_bytes.is_power_of_two() || usable_bytes < 480 || field(56, 4) > 1 {
            return Err(io::Error::other("its SQLite header is damaged, or its text is not UTF-8"));
        }
        // The page count holds only if the last change wrote it.
        let expected = (field(28, 4) * page_bytes) as u64;
        if field(24, 4) == field(92, 4) && expected > size {
            return Err(io::Error::other(format!(
                "it is a SQLite database that is cut short, at {size} of {expected} bytes; copy or export it again"
            )));
        }
        let count = size / page_bytes as u64;
        Ok(Pages { file, page_bytes, usable_bytes, count, overflow_read: AtomicU64::new(0) })
    }

    fn read<'a>(&self, page: u32, buffer: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        buffer.resize(self.usable_bytes, 0);
        let offset = u64::from(page.checked_sub(1)?) * self.page_bytes as u64;
        self.file.read_exact_at(buffer, offset).ok().map(|()| &buffer[..])
    }

    /// Starts a scan: the pages that hold a table's rows, in order, and how many others were bad.
    pub fn leaves(&self, root: u32) -> (Vec<u32>, i64) {
        self.overflow_read.store(0, Relaxed);
        let (mut level, mut bad, mut buffer) = (vec![root], 0, Vec::new());
        let mut seen = HashSet::from_iter([root]);
        // All leaves are equally deep, so the first sound page tells what a level holds.
        while level.iter().find_map(|&page| {
            self.read(page, &mut buffer)
                .map(|page| page[0])
                .filter(|kind| [INTERIOR, LEAF].contains(kind))
        }) == Some(INTERIOR)
        {
            for page in std::mem::take(&mut level) {
                let page = self.read(page, &mut buffer).filter(|page| page[0] == INTERIOR);
                let Some((page, cells)) = page.and_then(|page| Some((page, cells(page, 12)?)))
                else {
                    bad += 1;
                    continue;
                };
                for child in cells.chain([&page[8..]]).map(|cell| number(cell, 0, 4)) {
                    match child
                        .filter(|&child| child as u64 <= self.count && seen.insert(child as u32))
                    {
                        Some(child) => level.push(child as u32),
                        None => bad += 1,
                    }
                }
            }
        }
        (level, bad)
    }

    pub fn rows<const N: usize>(&self, leaves: &[u32], slots: &[Slot]) -> Rows<N> {
        let mut rows = Rows { cells: Vec::new(), texts: Vec::new(), bad: 0 };
        let mut buffer = Vec::new();
        for &leaf in leaves {
            let page = self.read(leaf, &mut buffer).filter(|page| page[0] == LEAF);
            let Some(cells) = page.and_then(|page| cells(page, 8)) else {
                rows.bad += 1;
                continue;
            };
            // Cells that overlap could otherwise make one page yield megabytes.
            let mut room = self.usable_bytes;
            for cell in cells {
                let record = self.record(cell, &mut room);
                match record.and_then(|(key, record)| decode(key, &record, slots, &mut rows.texts))
                {
                    Some(row) => rows.cells.push(row),
                    None => rows.bad += 1,
                }
            }
        }
        rows
    }

    /// A cell's key and its record, which may go on in a chain of overflow pages.
    #[inline]
    fn record<'a>(&self, mut cell: &'a [u8], room: &mut usize) -> Option<(i64, Cow<'a, [u8]>)> {
        let (length, key) = (varint(&mut cell)? as usize, varint(&mut cell)? as i64);
        let most_local = self.usable_bytes - 35;
        if length <= most_local {
            *room = room.checked_sub(length)?;
            return Some((key, Cow::Borrowed(cell.get(..length)?)));
        }
        let least_local = (self.usable_bytes - 12) * 32 / 255 - 23;
        let local = least_local + (length - least_local) % (self.usable_bytes - 4);
        let local = if local <= most_local { local } else { least_local };
        *room = room.checked_sub(local).filter(|_| length <= MAX_ROW_BYTES)?;
        let (mut record, mut buffer) = (cell.get(..local)?.to_vec(), Vec::new());
        let mut next = number(cell, local, 4)?;
        while record.len() < length {
            let within_budget = self.overflow_read.fetch_add(1, Relaxed) < self.count;
            let page = self.read(next as u32, &mut buffer).filter(|_| within_budget)?;
            next = number(page, 0, 4)?;
            record.extend(page[4..].iter().take(length - record.len()));
        }
        Some((key, Cow::Owned(record)))
    }
}

/// A record is a list of types and then a list of values. A value of the wrong type is null.
#[inline]
fn decode<const N: usize>(
    key: i64,
    record: &[u8],
    slots: &[Slot],
    texts: &mut Vec<String>,
) -> Option<[i64; N]> {
    const WIDTHS: [usize; 12] = [0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 0, 0];
    let mut rest = record;
    let header_bytes = varint(&mut rest)? as usize;
    let mut types = record.get(record.len() - rest.len()..header_bytes)?;
    let mut values = &record[header_bytes..];
    let mut row = [NULL; N];
    for slot in slots {
        // Rows that were written before a column was added end early.
        if types.is_empty() {
            break;
        }
        let kind = varint(&mut types)? as usize;
        let value =
            values.split_off(..WIDTHS.get(kind).copied().unwrap_or_else(|| (kind - 12) / 2))?;
        match (*slot, kind) {
            (Slot::Skip, _) => {}
            (Slot::Integer(at), 1..=6) => {
                let sign = i64::from(value[0] as i8);
                row[at] = value[1..].iter().fold(sign, |sum, &byte| sum << 8 | i64::from(byte));
            }
            (Slot::Integer(at), 7) => row[at] = f64::from_be_bytes(value.try_into().ok()?) as i64,
            (Slot::Integer(at), 8 | 9) => row[at] = kind as i64 - 8,
            (Slot::RowId(at), _) => row[at] = key,
            (Slot::Text(at), 13..) if kind % 2 == 1 => {
                row[at] = texts.len() as i64;
                texts.push(String::from_utf8_lossy(value).into());
            }
            _ => {}
        }
    }
    Some(row)
}
