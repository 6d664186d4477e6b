//! Rows of a delimited table, wherever in a file it starts and whatever separates its cells.
//!
//! These tables sit among a program's own output, and put spaces before quotes, so a line is split
//! by itself: under RFC 4180, one stray quote would swallow the rest of the file.

use std::io::{self, Read};

use super::lines::{Lines, MAX_LINE_BYTES};

const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];
const MAX_COLUMNS: usize = 1 << 16;
const MAX_LINES_IN_CELL: usize = 32;

pub struct Table<R> {
    pub lines: Lines<R>,
    pub header: Vec<String>,
    /// How many times the header has come again, as it does when runs are appended to one file.
    pub repeats: u64,
    delimiter: char,
    /// The header has a space after each comma, so a comma with none is a decimal mark.
    spaced: bool,
    pending: Option<String>,
}

impl<R: Read> Table<R> {
    /// Starts at the line that `score` finds most like a header: the first with a score above zero.
    pub fn find(input: R, score: impl Fn(&[String]) -> usize) -> io::Result<Option<Self>> {
        let mut lines = Lines::new(input);
        while let Some(line) = lines.next()? {
            let candidates =
                DELIMITERS.iter().rev().map(|&delimiter| (delimiter, split(&line, delimiter).0));
            let scored = candidates.map(|(delimiter, cells)| (score(&cells), delimiter, cells));
            if let Some((1.., delimiter, header)) = scored.max_by_key(|(score, ..)| *score) {
                let spaced = delimiter == ',' && line.contains(", ");
                let (repeats, pending) = Default::default();
                return Ok(Some(Self { lines, header, repeats, delimiter, spaced, pending }));
            }
        }
        Ok(None)
    }

    /// The next row that has anything in it.
    pub fn next(&mut self) -> io::Result<Option<Row>> {
        loop {
            let Some(mut line) = self.next_line()? else { return Ok(None) };
            let (mut cells, mut open) = split(&line, self.delimiter);
            for _ in 0..MAX_LINES_IN_CELL {
                if !open || line.len() > MAX_LINE_BYTES {
                    break;
                }
                let Some(more) = self.lines.next()? else { break };
                if more
                    .strip_prefix('"')
                    .is_some_and(|rest| !rest.is_empty() && !rest.starts_with(self.delimiter))
                {
                    self.pending = Some(more);
                    break;
                }
                line.extend(["\n", &more]);
                (cells, open) = split(&line, self.delimiter);
            }
            if self.spaced
                && cells.len() > self.header.len()
                && line.split(", ").count() == self.header.len()
            {
                cells = comma_cells(&line);
            }
            if cells == self.header {
                self.repeats += 1;
            } else if cells.iter().any(|cell| !cell.is_empty()) && !line.starts_with("```") {
                return Ok(Some(Row { cells, torn: open }));
            }
        }
    }

    fn next_line(&mut self) -> io::Result<Option<String>> {
        self.pending.take().map_or_else(|| self.lines.next(), |line| Ok(Some(line)))
    }
}

pub struct Row {
    pub cells: Vec<String>,
    /// The last cell's quote never closes.
    pub torn: bool,
}

impl Row {
    pub fn cell(&self, column: Option<usize>) -> &str {
        column.and_then(|column| self.cells.get(column)).map_or("", String::as_str)
    }
}

/// The trimmed cells of a line, and whether it ends inside quotes.
fn split(line: &str, delimiter: char) -> (Vec<String>, bool) {
    let is_padding = |c: char| c != delimiter && c.is_whitespace();
    let mut cells = Vec::new();
    let mut rest = line;
    loop {
        let cell;
        (cell, rest) = match rest.trim_start_matches(is_padding).strip_prefix('"') {
            Some(quoted) => {
                let ends_cell = |&at: &usize| {
                    let after = quoted[at + 1..].trim_start_matches(is_padding);
                    after.is_empty() || after.starts_with(delimiter)
                };
                // A doubled quote is text, so only an odd one can close the cell.
                let Some(end) =
                    memchr::memchr_iter(b'"', quoted.as_bytes()).step_by(2).find(ends_cell)
                else {
                    cells.push(quoted.to_owned());
                    return (cells, true);
                };
                (
                    quoted[..end].trim().replace("\"\"", "\""),
                    quoted[end + 1..].trim_start_matches(is_padding),
                )
            }
            None => {
                let (cell, rest) = rest.split_at(rest.find(delimiter).unwrap_or(rest.len()));
                (cell.trim().to_owned(), rest)
            }
        };
        cells.push(cell);
        match rest.strip_prefix(delimiter) {
            Some(after) if cells.len() < MAX_COLUMNS => rest = after,
            _ => return (cells, false),
        }
    }
}

/// The cells of a line as nvidia-smi writes it, in which a comma with no space is a decimal mark.
pub fn comma_cells(line: &str) -> Vec<String> {
    line.split(", ").map(|cell| cell.trim().to_owned()).collect()
}

/// A column's name without what retyping changes: case, spaces and punctuation.
pub fn simplified(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(text: &str) -> Vec<Vec<String>> {
        let score = |cells: &[String]| {
            cells.iter().filter(|cell| ["a", "b"].contains(&cell.as_str())).count()
        };
        let mut table = Table::find(text.as_bytes(), score).unwrap().unwrap();
        std::iter::from_fn(|| table.next().unwrap())
            .filter(|row| !row.torn)
            .map(|row| row.cells)
            .collect()
    }

    #[test]
    fn the_layout_does_not_matter() {
        for text in [
            "a,b\n\"1,5\",x",
            "My \"title\n\na;b\n1,5;x\n;\n",
            "a\tb\na\tb\n1,5\tx",
            "a, b\n1,5, x",
            "\"a\", \"b\"\n\"1,5\", \"x\"",
        ] {
            assert_eq!(rows(text), [["1,5", "x"]], "{text}");
        }
    }

    #[test]
    fn quoted_cells_hold_quotes_and_line_breaks() {
        assert_eq!(
            rows("a,b\n\"say \"\"x\"\", y\",\"two\nlines\""),
            [["say \"x\", y", "two\nlines"]]
        );
    }

    #[test]
    fn a_torn_row_does_not_take_the_next_with_it() {
        assert_eq!(rows("a,b\n\"1\",\"cu\n\"2\",\"whole\""), [["2", "whole"]]);
    }
}
