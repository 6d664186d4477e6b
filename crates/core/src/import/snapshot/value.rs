//! The data in a pickle. Equal strings and containers are held once, and nothing recurses.

use std::cell::Cell;

use super::Problem;

pub type IndexSet<T> = indexmap::IndexSet<T, foldhash::fast::RandomState>;

/// Twelve bytes. All but numbers point into the [`Document`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    /// `None`, or a number that is out of range.
    Nothing,
    Int([u8; 8]),
    Float([u8; 8]),
    Text(u32),
    /// A list, tuple or set.
    List(u32),
    /// Its keys and values alternate.
    Dict(u32),
    /// A dictionary that was an entry of a history, and is now among the `Entries`.
    Entry(u32),
}

impl Value {
    pub fn of_int(number: impl Into<i64>) -> Value {
        Value::Int(number.into().to_ne_bytes())
    }

    pub fn int(self) -> Option<i64> {
        match self {
            Value::Int(bytes) => Some(i64::from_ne_bytes(bytes)),
            _ => None,
        }
    }

    pub fn float(self) -> Option<f64> {
        match self {
            Value::Float(bytes) => Some(f64::from_be_bytes(bytes)),
            _ => None,
        }
    }
}

#[derive(Debug, Default)]
pub struct Document {
    pub texts: IndexSet<Box<str>>,
    pub containers: IndexSet<Box<[Value]>>,
    /// How many more values may be visited. A pickle can name one huge list from a million
    /// places, so the work of reading it is tied to its own length.
    pub visits_left: Cell<u64>,
}

/// A dictionary whose keys are strings.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub document: &'a Document,
    pub items: &'a [Value],
}

impl Document {
    pub fn text(&self, value: Value) -> Option<&str> {
        match value {
            Value::Text(index) => Some(&self.texts[index as usize]),
            _ => None,
        }
    }

    /// What is not a list is taken as an empty one.
    pub fn list(&self, value: Value) -> Result<&[Value], Problem> {
        match value {
            Value::List(index) => self.visit(index),
            _ => Ok(&[]),
        }
    }

    /// What is not a dictionary is taken as an empty one.
    pub fn record(&self, value: Value) -> Result<Record<'_>, Problem> {
        let items = match value {
            Value::Dict(index) => self.visit(index)?,
            _ => &[],
        };
        Ok(Record { document: self, items })
    }

    fn visit(&self, index: u32) -> Result<&[Value], Problem> {
        let items = &self.containers[index as usize];
        let left = self.visits_left.get().checked_sub(items.len() as u64);
        self.visits_left.set(left.ok_or(Problem::Repetition)?);
        Ok(items)
    }
}

impl<'a> Record<'a> {
    pub fn get(self, key: &str) -> Value {
        let mut pairs = self.items.chunks_exact(2);
        let found = pairs.rfind(|pair| self.document.text(pair[0]) == Some(key));
        found.map_or(Value::Nothing, |pair| pair[1])
    }

    pub fn int(self, key: &str) -> Option<i64> {
        self.get(key).int()
    }

    /// A size, if it is one that a device could have.
    pub fn bytes(self, key: &str) -> Option<i64> {
        self.int(key).filter(|bytes| (0..=1 << 47).contains(bytes))
    }

    pub fn text(self, key: &str) -> Option<&'a str> {
        self.document.text(self.get(key))
    }

    pub fn list(self, key: &str) -> Result<&'a [Value], Problem> {
        self.document.list(self.get(key))
    }
}
