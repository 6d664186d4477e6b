//! The rows of a log, whichever tool wrote it.

use std::io::{self, Read};

use super::fields::{self, Field};
use super::stamp::{self, DateOrder};
use crate::diagnostics::Diagnostics;
use crate::import::text::BAD_ROW;
use crate::import::text::lines::Lines;
use crate::import::text::number::Locale;
use crate::import::text::table::{Table, comma_cells};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// `nvidia-smi --query-gpu`.
    Query,
    /// The same with `noheader`: the cells' units name the columns.
    Headless,
    /// `nvidia-smi dmon` and `dcgmi dmon`.
    Dmon,
}

/// The cells of a row that mean something.
pub struct Row<'a> {
    columns: &'a [Option<Field>],
    cells: &'a [String],
}

impl<'a> Row<'a> {
    pub fn fields(&self) -> impl Iterator<Item = (Field, &'a str)> + use<'a> {
        self.columns
            .iter()
            .zip(self.cells)
            .filter_map(|(field, cell)| Some(((*field)?, cell.as_str())))
    }

    /// The first cell of a field that has a value, and not `[N/A]` or the like.
    pub fn get(&self, wanted: Field) -> Option<&'a str> {
        let found =
            self.fields().find(|&(field, cell)| field == wanted && !fields::is_absent(cell));
        found.map(|(_, cell)| cell)
    }

    pub fn number(&self, field: Field, locale: &Locale) -> Option<f64> {
        Some(fields::value(field, self.get(field)?, locale)?.value)
    }

    pub fn stamp(&self) -> Option<String> {
        let time = self.get(Field::Time);
        match self.get(Field::Date) {
            Some(date) => Some(format!("{date} {}", time.unwrap_or_default())),
            None => time.map(str::to_owned),
        }
    }
}

/// What a pass over the rows leaves.
#[derive(Default)]
pub struct Visited {
    pub notes: Diagnostics,
    pub unread_columns: Vec<String>,
}

pub fn sniff(text: &[u8]) -> io::Result<Option<Layout>> {
    if Table::find(text, query_score)?.is_some() {
        return Ok(Some(Layout::Query));
    }
    let mut lines = Lines::new(text);
    let mut first = None;
    while let Some(line) = lines.next()? {
        if dmon_header(&line).is_some() {
            return Ok(Some(Layout::Dmon));
        }
        first.get_or_insert(line);
    }
    let columns = headless_columns(&comma_cells(&first.unwrap_or_default()));
    Ok((columns.len() > 1 && columns.iter().any(Option::is_some)).then_some(Layout::Headless))
}

pub fn visit(layout: Layout, input: impl Read, mut each: impl FnMut(&Row)) -> io::Result<Visited> {
    let mut visited = Visited::default();
    let mut previous: Vec<String> = Vec::new();
    let mut on_row = |columns: &[Option<Field>], cells: Vec<String>, terminated: bool| {
        let filled = cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
        let fits = cells.len() >= columns.len() && filled <= columns.len();
        if fits && (terminated || !is_cut(cells.last(), previous.last())) {
            each(&Row { columns, cells: &cells });
            previous = cells;
        } else {
            visited.notes.count(BAD_ROW, 1);
        }
    };
    let (names, columns) = match layout {
        Layout::Query => query(input, &mut on_row)?,
        Layout::Headless => headless(input, &mut on_row)?,
        Layout::Dmon => dmon(input, &mut on_row)?,
    };
    let unread =
        names.into_iter().zip(columns).filter(|(name, field)| field.is_none() && !name.is_empty());
    visited.unread_columns = unread.map(|(name, _)| name).collect();
    Ok(visited)
}

/// Whether the last cell of a file has lost the decimals or the unit that the one above it has.
fn is_cut(cell: Option<&String>, above: Option<&String>) -> bool {
    let bare = |cell: &String| cell.bytes().all(|byte| byte.is_ascii_digit());
    cell.is_some_and(bare)
        && above
            .is_some_and(|above| above.starts_with(|c: char| c.is_ascii_digit()) && !bare(above))
}

type Header = (Vec<String>, Vec<Option<Field>>);
/// Takes the meaning of each column, a row's cells, and whether its line had an end.
type OnRow<'a> = &'a mut dyn FnMut(&[Option<Field>], Vec<String>, bool);

fn query_score(cells: &[String]) -> usize {
    let known: Vec<Field> = cells.iter().filter_map(|cell| fields::query(cell)).collect();
    if known.iter().any(|field| matches!(field, Field::Sensor(_))) { known.len() } else { 0 }
}

fn query(input: impl Read, on_row: OnRow) -> io::Result<Header> {
    let mut table =
        Table::find(input, query_score)?.ok_or_else(|| io::Error::other("it has no header"))?;
    let parse = |names: &[String]| {
        let named = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        names[..named].iter().map(|name| fields::query(name)).collect::<Vec<_>>()
    };
    let mut columns = parse(&table.header);
    while let Some(row) = table.next()? {
        // A later run that was appended to the log may have asked for other fields.
        if !row.cells.iter().any(|cell| cell.starts_with(|c: char| c.is_ascii_digit()))
            && query_score(&row.cells) > 0
        {
            columns = parse(&row.cells);
            table.header = row.cells;
        } else {
            on_row(&columns, row.cells, table.lines.terminated);
        }
    }
    Ok((table.header, columns))
}

fn headless_columns(cells: &[String]) -> Vec<Option<Field>> {
    let field = |cell: &String| match cell.strip_suffix(" W") {
        Some(number) if number.parse::<f64>().is_ok() => fields::query("power.draw"),
        _ => (cell.contains('/') && stamp::parse(cell, DateOrder::MonthFirst).is_some())
            .then_some(Field::Time),
    };
    cells.iter().map(field).collect()
}

fn headless(input: impl Read, on_row: OnRow) -> io::Result<Header> {
    let mut lines = Lines::new(input);
    let first = comma_cells(&lines.next()?.unwrap_or_default());
    let columns = headless_columns(&first);
    if columns.iter().filter(|field| matches!(field, Some(Field::Sensor(_)))).count() != 1 {
        return Err(io::Error::other(
            "it seems to be a log of nvidia-smi with no header, and nothing shows which column is the power; \
             add a first line with the fields given to --query-gpu, such as `timestamp, index, power.draw`",
        ));
    }
    on_row(&columns, first, true);
    while let Some(line) = lines.next()? {
        on_row(&columns, comma_cells(&line), lines.terminated);
    }
    Ok(((1..=columns.len()).map(|number| format!("column {number}")).collect(), columns))
}

/// The words of a line. `commas` says that they separate cells, as with `dmon --format csv`.
fn words(line: &str, commas: bool) -> Vec<String> {
    let separates =
        |c: char| c.is_whitespace() || matches!(c, ';' | '"' | '#') || (commas && c == ',');
    line.split(separates).filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

fn dmon_header(line: &str) -> Option<Header> {
    let names = words(line, true);
    let mut columns: Vec<_> = names.iter().map(|name| fields::dmon(name)).collect();
    // dcgmi prints no time, so people pipe it through something that stamps every line.
    for (at, name) in names.iter().enumerate().take(2) {
        if stamp::parse(name, DateOrder::MonthFirst).is_some() {
            columns[..at].fill(Some(Field::Date));
            columns[at] = Some(Field::Time);
        }
    }
    let index = columns.iter().position(|&field| field == Some(Field::Index))?;
    let sensors = columns.iter().filter(|field| matches!(field, Some(Field::Sensor(_)))).count();
    // A title such as "GPU power" has the words, but not the mark that both tools print.
    let marked =
        line.contains('#') && (names[index] == "Entity" || (names[index] == "gpu" && sensors > 0));
    (marked || sensors > 2).then_some((names, columns))
}

fn dmon(input: impl Read, on_row: OnRow) -> io::Result<Header> {
    let mut lines = Lines::new(input);
    let (mut header, mut commas) = (Header::default(), false);
    while let Some(line) = lines.next()? {
        let mut cells = words(&line, commas);
        let is_stamp = |field: &&_| matches!(field, Some(Field::Date | Field::Time));
        let stamps = header.1.iter().take_while(is_stamp).count();
        let has_numbers =
            cells.iter().skip(stamps).any(|cell| cell.starts_with(|c: char| c.is_ascii_digit()));
        if header.1.is_empty() || !has_numbers {
            if let Some(found) = dmon_header(&line) {
                (header, commas) = (found, line.contains(','));
            }
            continue;
        }
        if cells.get(stamps).is_some_and(|entity| entity == "GPU") {
            cells.remove(stamps);
        }
        on_row(&header.1, cells, lines.terminated);
    }
    Ok(header)
}
