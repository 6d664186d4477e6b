//! One entry of `traceEvents`, with the fields that any table needs.

use super::collectives;
use super::inputs::Inputs;
use super::json::{Scan, Scanner, Stop};
use super::scalar::Scalar;
use crate::import::decimal::scaled;

#[derive(Debug, Default)]
pub struct Event<'a> {
    pub phase: Option<u8>,
    pub category: &'a [u8],
    pub name: Option<Scalar<'a>>,
    pub pid: Scalar<'a>,
    pub tid: Scalar<'a>,
    pub ts: Scalar<'a>,
    pub dur: Scalar<'a>,
    pub args: Args<'a>,
}

#[derive(Debug, Default)]
pub struct Args<'a> {
    /// What a metadata event calls its process or thread.
    pub label: Scalar<'a>,
    /// XLA's description of a kernel or a copy.
    pub details: &'a [u8],
    pub device: Option<i64>,
    pub stream: Option<i64>,
    pub correlation: Option<i64>,
    pub grid: [Option<i64>; 3],
    pub block: [Option<i64>; 3],
    pub registers: Option<i64>,
    pub shared_memory: Option<i64>,
    pub graph: Option<i64>,
    pub bytes: Option<i64>,
    pub address: Option<i64>,
    pub device_type: Option<i64>,
    pub total_allocated: Option<i64>,
    pub total_reserved: Option<i64>,
    pub sequence: Option<i64>,
    pub node: Option<i64>,
    pub inputs: Inputs<'a>,
    pub collective: Option<Box<collectives::Args<'a>>>,
}

impl<'a> Event<'a> {
    pub fn scan(scanner: &mut Scanner<'a>) -> Scan<Self> {
        let mut event = Event::default();
        scanner.object(|scanner, key| {
            match key {
                // A key that comes twice shows a torn event that has run into the next.
                b"ph" if event.phase.is_some() => return Err(Stop::Malformed),
                b"name" if event.name.is_some() => return Err(Stop::Malformed),
                b"ph" => event.phase = scanner.scalar()?.raw.first().copied(),
                b"cat" => event.category = scanner.scalar()?.raw,
                b"name" => event.name = Some(scanner.scalar()?),
                b"pid" => event.pid = scanner.scalar()?,
                b"tid" => event.tid = scanner.scalar()?,
                b"ts" => event.ts = scanner.scalar()?,
                b"dur" => event.dur = scanner.scalar()?,
                b"args" => event.args.scan(scanner)?,
                _ => scanner.skip()?,
            }
            Ok(())
        })?;
        Ok(event)
    }
}

impl<'a> Args<'a> {
    fn scan(&mut self, scanner: &mut Scanner<'a>) -> Scan<()> {
        scanner.object(|scanner, key| {
            let field = match key {
                b"device" | b"Device Id" => &mut self.device,
                b"stream" => &mut self.stream,
                b"correlation" | b"correlation_id" => &mut self.correlation,
                b"registers per thread" => &mut self.registers,
                b"shared memory" => &mut self.shared_memory,
                b"graph id" | b"cuda_graph_id" => &mut self.graph,
                b"bytes" | b"Bytes" => &mut self.bytes,
                b"Addr" => &mut self.address,
                b"Device Type" => &mut self.device_type,
                b"Total Allocated" => &mut self.total_allocated,
                b"Total Reserved" => &mut self.total_reserved,
                b"Sequence number" => &mut self.sequence,
                b"graph node id" => &mut self.node,
                b"Input Dims" | b"Input dims" => return scanner.raw().map(|j| self.inputs[0] = j),
                b"Input type" => return scanner.raw().map(|json| self.inputs[1] = json),
                b"Concrete Inputs" => return scanner.raw().map(|json| self.inputs[2] = json),
                b"name" => return scanner.scalar().map(|label| self.label = label),
                b"kernel_details" | b"memcpy_details" | b"memset_details" => {
                    return scanner.scalar().map(|details| self.details = details.raw);
                }
                b"grid" => return dimensions(scanner, &mut self.grid),
                b"block" => return dimensions(scanner, &mut self.block),
                _ => return collectives::Args::scan(&mut self.collective, scanner, key),
            };
            *field = integer(scanner)?;
            Ok(())
        })
    }
}

#[inline(always)]
pub fn integer(scanner: &mut Scanner) -> Scan<Option<i64>> {
    Ok(scaled(scanner.scalar()?.raw, 0))
}

fn dimensions(scanner: &mut Scanner, sizes: &mut [Option<i64>; 3]) -> Scan<()> {
    let mut sizes = sizes.iter_mut();
    scanner.array(|scanner| {
        let size = integer(scanner)?;
        if let Some(slot) = sizes.next() {
            *slot = size;
        }
        Ok(())
    })
}
