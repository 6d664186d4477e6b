//! Numbers a snapshot's call stacks, and writes each distinct one once.

use foldhash::HashMap;
use gpuscope_format::schema::stacks;
use gpuscope_format::{StrId, word};

use super::Problem;
use super::value::{Document, Value};
use crate::Sink;

const MAX_FRAMES: usize = 1 << 12;

/// Function, file and line.
type Frame = (Option<StrId>, Option<StrId>, Option<i64>);

/// A pickle shares strings, frames and lists of frames, so each is looked at once.
#[derive(Default)]
pub struct Stacks {
    texts: HashMap<Value, Option<StrId>>,
    frames: HashMap<Value, Frame>,
    lists: HashMap<Value, Option<i64>>,
    numbers: HashMap<Vec<Frame>, i64>,
}

impl Stacks {
    pub fn number(
        &mut self,
        document: &Document,
        list: Value,
        sink: &mut Sink,
    ) -> Result<Option<i64>, Problem> {
        if let Some(&known) = self.lists.get(&list) {
            return Ok(known);
        }
        let items = document.list(list)?;
        let message = "stacks over 4,096 frames deep lost their outermost frames";
        sink.note(word::INFO, "snapshot-deep-stack", (items.len() > MAX_FRAMES).into(), message);
        let frames = items.iter().take(MAX_FRAMES).map(|&item| self.frame(document, item, sink));
        let frames: Vec<_> = frames.collect::<Result<_, _>>()?;
        let stack = self.numbers.len() as i64;
        let number = (!frames.is_empty()).then(|| {
            *self.numbers.entry(frames).or_insert_with_key(|frames| {
                for (depth, &(function, file, line)) in (0..).zip(frames) {
                    let row = stacks::Row { stack, depth, ..Default::default() };
                    sink.push(stacks::Row { function, file, line, ..row });
                }
                stack
            })
        });
        self.lists.insert(list, number);
        Ok(number)
    }

    fn frame(
        &mut self,
        document: &Document,
        item: Value,
        sink: &mut Sink,
    ) -> Result<Frame, Problem> {
        if let Some(&known) = self.frames.get(&item) {
            return Ok(known);
        }
        let record = document.record(item)?;
        let mut text = |key| {
            *self.texts.entry(record.get(key)).or_insert_with(|| {
                let known = record.text(key).filter(|text| !matches!(*text, "" | "??"));
                known.map(|text| sink.intern(text))
            })
        };
        let frame = (text("name"), text("filename"), record.int("line").filter(|&line| line > 0));
        self.frames.insert(item, frame);
        Ok(frame)
    }
}
