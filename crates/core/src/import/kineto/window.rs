//! A sliding window over a stream, which grows only while one item does not fit it.

use std::io::{self, Read};

pub const MAX_ITEM_BYTES: usize = 64 << 20;

pub struct Window<R> {
    input: R,
    buffer: Vec<u8>,
    start: usize,
    step: usize,
    /// Nothing follows the bytes that the window holds.
    pub last: bool,
}

impl<R: Read> Window<R> {
    pub fn new(input: R, step: usize) -> Self {
        Window { input, buffer: Vec::new(), start: 0, step, last: false }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    pub fn consume(&mut self, count: usize) {
        self.start += count;
    }

    /// Reads on: a step, or as much again as is held if that is more, so that retries stay linear.
    pub fn extend(&mut self) -> io::Result<()> {
        self.buffer.drain(..std::mem::take(&mut self.start));
        let held = self.buffer.len();
        if held > MAX_ITEM_BYTES {
            let limit = MAX_ITEM_BYTES >> 20;
            return Err(io::Error::other(format!(
                "one event or field is larger than the limit of {limit} MiB"
            )));
        }
        let wanted = self.step.max(held).min(MAX_ITEM_BYTES + 1 - held);
        self.buffer.reserve_exact(wanted);
        self.last = self.input.by_ref().take(wanted as u64).read_to_end(&mut self.buffer)? < wanted;
        Ok(())
    }
}
