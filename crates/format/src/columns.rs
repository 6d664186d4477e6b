//! The body of a chunk of rows: a directory, then each column under its transform and codec.

use crate::batch::Batch;
use crate::cell::NULL;
use crate::chunk::{Content, Fields, Header};
use crate::codec::{self, Compression};
use crate::error::Corrupt;
use crate::limits;
use crate::table::{Column, Table, Timing};

/// Set in an entry's id when it holds a column's null mask, not its values.
const MASK: u16 = 0x8000;

/// The values as they are.
const PLAIN: u8 = 0;
/// Each value less the one before it.
const DELTA: u8 = 1;
/// `end_ns` less the row's `start_ns`.
const DURATION: u8 = 2;
/// `start_ns` less the `end_ns` of the row before.
const GAP: u8 = 3;

/// A chunk that is ready to be written. Making one needs no writer, so many can be made at once.
pub struct EncodedChunk(pub(crate) Vec<u8>);

impl EncodedChunk {
    /// Encodes at most [`limits::CHUNK_ROWS`] rows. Their times must not be null.
    pub fn new(batch: &Batch, compression: Compression) -> Self {
        assert!(batch.rows <= limits::CHUNK_ROWS);
        let span = batch.span().unwrap_or((0, 0));
        let mut body = Body { compression, directory: Vec::new(), payloads: Vec::new() };
        for (id, cells) in batch.columns.iter().enumerate() {
            match (batch.table.timing(), id) {
                (Timing::Interval, 0) => {
                    body.add(0, GAP, &differences(cells, span.0, &batch.columns[1]));
                }
                (Timing::Interval, 1) => {
                    let pairs = cells.iter().zip(&batch.columns[0]);
                    let durations: Vec<i64> = pairs.map(|(e, s)| e.wrapping_sub(*s)).collect();
                    body.add(1, DURATION, &durations);
                }
                (Timing::Instant, 0) => body.add(0, DELTA, &differences(cells, span.0, cells)),
                _ => {
                    let climbs = batch.table.columns[id].name == "correlation";
                    body.add_nullable(id as u16, cells, climbs);
                }
            }
        }
        let content = Content::Rows(batch.table);
        EncodedChunk(Header::frame(content, batch.rank, batch.rows, span, &body.finish()))
    }
}

/// Each value less the previous row of `before`, and the first less `origin`.
fn differences(values: &[i64], origin: i64, before: &[i64]) -> Vec<i64> {
    let before = std::iter::once(&origin).chain(before);
    values.iter().zip(before).map(|(value, before)| value.wrapping_sub(*before)).collect()
}

struct Body {
    compression: Compression,
    directory: Vec<[u8; 8]>,
    payloads: Vec<u8>,
}

impl Body {
    fn add(&mut self, id: u16, transform: u8, values: &[i64]) {
        let start = self.payloads.len();
        let codec = codec::encode(values, self.compression, &mut self.payloads);
        let [id_0, id_1] = id.to_le_bytes();
        let [a, b, c, d] = ((self.payloads.len() - start) as u32).to_le_bytes();
        self.directory.push([id_0, id_1, codec, transform, a, b, c, d]);
    }

    fn add_nullable(&mut self, id: u16, cells: &[i64], climbs: bool) {
        let nulls = cells.iter().filter(|&&cell| cell == NULL).count();
        if nulls == cells.len() {
            return;
        }
        let known: Vec<i64>;
        let mut values = cells;
        if nulls > 0 {
            let mask: Vec<i64> = cells.iter().map(|&cell| i64::from(cell != NULL)).collect();
            self.add(id | MASK, PLAIN, &mask);
            known = cells.iter().copied().filter(|&cell| cell != NULL).collect();
            values = &known;
        }
        match climbs {
            true => self.add(id, DELTA, &differences(values, 0, values)),
            false => self.add(id, PLAIN, values),
        }
    }

    fn finish(self) -> Vec<u8> {
        let count = (self.directory.len() as u16).to_le_bytes();
        [&count, self.directory.as_flattened(), &self.payloads].concat()
    }
}

/// Which columns to decode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Projection {
    columns: u64,
    durations: bool,
    sparse: bool,
}

impl Projection {
    pub const ALL: Projection = Projection { columns: u64::MAX, durations: false, sparse: false };

    pub fn of(columns: &[Column]) -> Self {
        let none = Projection { columns: 0, ..Projection::ALL };
        columns.iter().fold(none, |projection, &column| projection.with(column))
    }

    pub fn with(self, column: Column) -> Self {
        Projection { columns: self.columns | 1 << column, ..self }
    }

    /// Puts each interval's length in the place of `end_ns`, which spares decoding the starts.
    pub fn with_durations(self) -> Self {
        Projection { durations: true, ..self }
    }

    /// Leaves an optional column empty where the chunk lacks it, which spares filling it with nulls.
    pub fn sparse(self) -> Self {
        Projection { sparse: true, ..self }
    }

    pub fn contains(self, column: Column) -> bool {
        self.columns >> column & 1 == 1
    }

    pub fn wants_durations(self) -> bool {
        self.durations
    }
}

#[derive(Clone, Copy)]
struct Entry<'a> {
    id: u16,
    codec: u8,
    transform: u8,
    payload: &'a [u8],
}

struct Directory<'a> {
    entries: Vec<Entry<'a>>,
    rows: usize,
}

impl<'a> Directory<'a> {
    fn parse(body: &'a [u8], rows: usize) -> Result<Self, Corrupt> {
        let mut payloads = Fields(body);
        let count = usize::from(payloads.u16()?);
        let mut fields = Fields(payloads.bytes(count * 8)?);
        let entry = |_| {
            let (id, codec, transform) = (fields.u16()?, fields.u8()?, fields.u8()?);
            Ok(Entry { id, codec, transform, payload: payloads.bytes(fields.u32()? as usize)? })
        };
        Ok(Directory { entries: (0..count).map(entry).collect::<Result<_, Corrupt>>()?, rows })
    }

    fn find(&self, id: u16) -> Option<Entry<'a>> {
        self.entries.iter().copied().find(|entry| entry.id == id)
    }

    /// A time column, still under its transform.
    fn times(&self, id: u16, transform: u8) -> Result<Vec<i64>, Corrupt> {
        let entry = self.find(id).filter(|entry| entry.transform == transform);
        let entry = entry.ok_or(Corrupt::Layout("a time column is missing"))?;
        codec::decode(entry.codec, entry.payload, self.rows)
    }

    fn nullable(&self, id: u16) -> Result<Vec<i64>, Corrupt> {
        let Some(entry) = self.find(id) else { return Ok(vec![NULL; self.rows]) };
        let mask = self.find(id | MASK).map(|m| codec::decode(m.codec, m.payload, self.rows));
        let mask = mask.transpose()?;
        let known = |mask: &Vec<i64>| mask.iter().filter(|&&bit| bit != 0).count();
        let count = mask.as_ref().map_or(self.rows, known);
        let mut values = codec::decode(entry.codec, entry.payload, count)?;
        match entry.transform {
            PLAIN => {}
            DELTA => accumulate(&mut values, 0),
            _ => return Err(Corrupt::Layout("a column uses a transform that this gpuscope lacks")),
        }
        let Some(mut cells) = mask else { return Ok(values) };
        let mut values = values.into_iter();
        for cell in &mut cells {
            *cell = if *cell == 0 { NULL } else { values.next().unwrap_or(NULL) };
        }
        Ok(cells)
    }
}

fn accumulate(values: &mut [i64], mut total: i64) {
    for value in values {
        total = total.wrapping_add(*value);
        *value = total;
    }
}

/// Decodes the wanted columns of a verified body. Those that the chunk lacks come back as nulls.
///
/// Every time in the result lies within the header's span, and no interval runs backwards.
pub fn decode_rows(
    table: &'static Table,
    header: &Header,
    body: &[u8],
    wanted: Projection,
) -> Result<Batch, Corrupt> {
    let directory = Directory::parse(body, header.rows as usize)?;
    let mut batch = Batch { rows: directory.rows, ..Batch::new(table, header.rank) };
    let within = |values: &[i64], least: i64, most: i64| {
        // Signs and not comparisons, which plain x86-64 cannot do on vectors of 64 bits.
        let outside = |value: &i64| value.wrapping_sub(least) | most.wrapping_sub(*value);
        let inside =
            least <= most && values.iter().map(outside).fold(0, |any, signs| any | signs) >= 0;
        inside.then_some(()).ok_or(Corrupt::Layout("a time lies outside the chunk's span"))
    };
    let (earliest, latest) = (header.earliest_ns, header.latest_ns);
    match table.timing() {
        Timing::Interval if wanted.contains(0) || wanted.contains(1) => {
            let mut ends = directory.times(1, DURATION)?;
            within(&ends, 0, latest - earliest)?;
            if wanted.contains(0) || !wanted.durations {
                let mut starts = directory.times(0, GAP)?;
                let mut previous = earliest;
                for (start, end) in starts.iter_mut().zip(&mut ends) {
                    *start = start.wrapping_add(previous);
                    previous = start.wrapping_add(*end);
                    if !wanted.durations {
                        *end = previous;
                    }
                }
                within(&starts, earliest, latest)?;
                if !wanted.durations {
                    within(&ends, earliest, latest)?;
                }
                batch.columns[0] = starts;
            }
            batch.columns[1] = ends;
        }
        Timing::Instant if wanted.contains(0) => {
            batch.columns[0] = directory.times(0, DELTA)?;
            accumulate(&mut batch.columns[0], earliest);
            within(&batch.columns[0], earliest, latest)?;
        }
        _ => {}
    }
    let first = table.time_columns().map_or(0, |(_, end)| end + 1);
    for id in (first..table.columns.len()).filter(|&id| wanted.contains(id)) {
        if !wanted.sparse || table.columns[id].required || directory.find(id as u16).is_some() {
            batch.columns[id] = directory.nullable(id as u16)?;
        }
    }
    Ok(batch)
}
