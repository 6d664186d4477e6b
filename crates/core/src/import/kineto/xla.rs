//! The traces of JAX and TensorFlow, which XLA's profiler writes.
//!
//! Their events have no category. A process is the host or a GPU, and a GPU's threads are its
//! streams, beside others such as "XLA Ops" that show the same work again.

use gpuscope_format::schema::{api_calls, copies, kernels};
use gpuscope_format::word;

use super::rows::{Range, Row, direction};
use crate::import::with_dimensions;

/// XLA drops the events after this many when it writes JSON.
pub const MAX_EVENTS: u64 = 1_000_000;

pub struct Event<'a> {
    pub start_ns: i64,
    pub end_ns: i64,
    pub thread: Option<i64>,
    pub correlation: Option<i64>,
    pub graph: Option<i64>,
    /// Such as `regs:32 grid:1056,1,1` or `kind_src:pinned size:64`. Only GPU work has it.
    pub details: &'a str,
}

/// The number that follows `prefix` in `text`.
pub fn number_after(text: &str, prefix: &str) -> Option<i64> {
    text.split_once(prefix)?.1.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

impl Event<'_> {
    fn detail(&self, key: &str) -> Option<&str> {
        self.details.split_whitespace().find_map(|pair| pair.strip_prefix(key)?.strip_prefix(':'))
    }

    fn numbers(&self, key: &str) -> [Option<i64>; 3] {
        let mut numbers = self.detail(key).unwrap_or_default().split(',');
        [(); 3].map(|()| numbers.next()?.parse().ok())
    }

    pub fn on_host(&self, name: &str) -> Row<'static> {
        let &Event { start_ns, end_ns, thread, correlation, .. } = self;
        if correlation.is_some() {
            return Row::Call(api_calls::Row {
                start_ns,
                end_ns,
                thread,
                correlation,
                ..Default::default()
            });
        }
        let kind = if name.starts_with('$') { word::PYTHON } else { word::ANNOTATION };
        Row::Range(Range { start_ns, end_ns, thread, kind, ..Default::default() })
    }

    pub fn on_gpu(&self, name: &str, device: Option<i64>, stream: Option<i64>) -> Row<'static> {
        let &Event { start_ns, end_ns, correlation, graph, .. } = self;
        let number = |key| self.numbers(key)[0];
        let kind = match name.get(..6) {
            Some("Memset") => word::SET,
            Some("Memcpy") => direction(name.as_bytes()).unwrap_or(word::D2D),
            _ => {
                let shared = number("static_shared").zip(number("dynamic_shared"));
                return Row::Kernel(Box::new(kernels::Row {
                    start_ns,
                    end_ns,
                    device,
                    stream,
                    correlation,
                    registers: number("regs"),
                    shared_memory_bytes: shared
                        .and_then(|(fixed, dynamic)| fixed.checked_add(dynamic)),
                    graph,
                    ..with_dimensions(self.numbers("grid"), self.numbers("block"))
                }));
            }
        };
        let sides =
            ["kind_src", "kind_dst"].map(|key| self.detail(key).filter(|&kind| kind != "unknown"));
        let pageable = sides.contains(&Some("pageable"));
        Row::Copy(Box::new(copies::Row {
            start_ns,
            end_ns,
            kind,
            size_bytes: number("size").or(number("num_bytes")),
            device,
            stream,
            correlation,
            pageable: (pageable || !sides.contains(&None)).then_some(pageable),
            graph,
            node: None,
        }))
    }
}
