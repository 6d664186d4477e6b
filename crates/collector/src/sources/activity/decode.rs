//! Turns activity records into rows, on the writer thread.

use std::cell::RefCell;
use std::ffi::c_char;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use foldhash::{HashMap, HashSet};
use gpuscope_format::schema::{api_calls, copies, kernels, memory_events, unfinished_kernels};
use gpuscope_format::{StrId, word};

use super::buffers::Filled;
use crate::nvidia::calls::{self, DRIVER, RUNTIME};
use crate::nvidia::cupti::{self, Cupti, Version};
use crate::nvidia::driver;
use crate::nvidia::records::{
    self, Any, Call, Kernel, Memory, PeerTransfer, Pool, Transfer, kind, memory_kind, prefer,
};
use crate::runtime::output::Output;
use crate::runtime::peek;
use crate::runtime::{dynamic, os};
use crate::sources::{accesses, counters, host, operators};
use crate::stacks;

/// How long after a driver call the runtime call around it may still be delivered.
const NESTING_NS: i64 = os::SECOND_NS / 2;

/// The kinds of launch that are remembered, to tell new work from old.
const MAX_LAUNCHES: usize = 1 << 16;

/// Whether the next kernel of a graph gets a warning about its correlation id.
pub static DOUBTFUL_GRAPHS: AtomicBool = AtomicBool::new(false);

thread_local! {
    // Each recording has a writer thread of its own, so this starts afresh with each file.
    static DECODER: RefCell<Decoder> = RefCell::default();
}

#[derive(Default)]
struct Decoder {
    /// By domain and id. `None` for a call that is not recorded.
    call_names: HashMap<(u32, u32), Option<StrId>>,
    threads: HashMap<u32, LastCall>,
    /// Small numbers for the driver's pools, by device and address.
    pools: HashMap<(u32, i64), i64>,
    /// The names and grids of the kernels outside graphs.
    launches: HashSet<(StrId, [i32; 3])>,
    unfinished: i64,
    /// For each buffer that was copied, the places of the records that were read from the copy,
    /// and whether their work had ended.
    copied: HashMap<u64, HashMap<usize, bool>>,
}

/// A runtime call shares its correlation id with the driver calls that it makes, and only the
/// outer call gets a row. The inner one ends first, so it waits here for what follows.
#[derive(Default)]
struct LastCall {
    correlation: Option<u32>,
    held: Option<api_calls::Row>,
}

pub fn buffer(filled: &Filled, out: &mut Output) {
    let Some(cupti) = Cupti::get() else { return };
    DECODER.with_borrow_mut(|decoder| {
        if filled.is_copy {
            return decoder.copy(cupti, filled, out);
        }
        let copied = decoder.copied.remove(&filled.order).unwrap_or_default();
        let unread = filled
            .records(cupti)
            .filter(|record| copied.get(&filled.place(record)) != Some(&true))
            .filter(|record| decoder.record(cupti, record, out).is_none())
            .count();
        if unread > 0 {
            out.diagnostic(
                word::WARNING,
                "cupti-unread",
                unread as i64,
                "CUPTI's records were cut short",
            );
        }
        if let count @ 1.. = std::mem::take(&mut decoder.unfinished) {
            let message =
                "kernels, copies or calls have no times, as they had not ended when recording did";
            out.diagnostic(word::WARNING, "untimed-work", count, message);
        }
    });
}

/// Writes the driver calls that are too old to be part of a runtime call.
pub fn release_calls(out: &mut Output, now_ns: i64) {
    DECODER.with_borrow_mut(|decoder| {
        for last in decoder.threads.values_mut() {
            if let Some(row) = last.held.take_if(|row| row.end_ns < now_ns - NESTING_NS) {
                out.push(row);
            }
        }
    });
}

fn nonzero(id: u32) -> Option<i64> {
    (id != 0).then_some(id.into())
}

/// # Safety
/// `address` is a string field of a record. CUPTI keeps those until it is finalised.
unsafe fn text<'a>(address: usize) -> Option<std::borrow::Cow<'a, str>> {
    // SAFETY: the caller's promise.
    let bytes = unsafe { dynamic::bytes(address as *const c_char) };
    // Validation alone is many times faster than the lossy conversion.
    let text = str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Into::into);
    (!text.is_empty()).then_some(text)
}

#[inline]
fn kernel_name(record: Kernel, out: &mut Output) -> Option<StrId> {
    // SAFETY: `name` is a string field.
    Some(unsafe { text(record.name()?) }.map_or(word::UNKNOWN, |name| out.intern(&name)))
}

fn unfinished_kernel(record: Kernel, out: &mut Output) -> Option<()> {
    let row = unfinished_kernels::Row {
        time_ns: os::now_ns(),
        name: kernel_name(record, out)?,
        device: Some(record.device()?.into()),
        stream: Some(record.stream()?.into()),
        correlation: cupti::correlation(record.correlation()?),
        node: (record.graph()? != 0).then_some(record.node()?),
    };
    if out.window().contains(row.time_ns) {
        out.want_file();
        driver::mark_used(record.device()?);
        out.push(row);
    }
    Some(())
}

impl Decoder {
    /// Returns `None` if the record is cut short.
    fn record(&mut self, cupti: &Cupti, record: &[u8], out: &mut Output) -> Option<()> {
        out.want_file();
        match Any(record).kind()? {
            kind::CONCURRENT_KERNEL => self.kernel(Kernel(record), out),
            kind::RUNTIME => self.call(cupti, RUNTIME, Call(record), out),
            kind::DRIVER => self.call(cupti, DRIVER, Call(record), out),
            kind @ (kind::MEMCPY | kind::MEMCPY_PEER | kind::MEMSET) => {
                self.transfer(kind, Transfer(record), out)
            }
            kind::MEMORY | kind::MEMORY_POOL if accesses::is_on() => Some(()),
            kind::MEMORY => self.memory(cupti, Memory(record), out),
            kind::MEMORY_POOL => self.pool(Pool(record), out),
            _ => Some(()),
        }
    }

    /// Takes the work that has ended from the copy of a buffer, and notes the kernels that have not.
    fn copy(&mut self, cupti: &Cupti, filled: &Filled, out: &mut Output) {
        let mut copied = self.copied.remove(&filled.order).unwrap_or_default();
        let (now_ns, memory) = (os::now_ns(), peek::Memory::open());
        let has_ended = |record| {
            let (start_ns, end_ns) = match Any(record).kind()? {
                kind::RUNTIME | kind::DRIVER => (Call(record).start()?, Call(record).end()?),
                kind::MEMCPY | kind::MEMCPY_PEER | kind::MEMSET => {
                    (Transfer(record).start()?, Transfer(record).end()?)
                }
                // CUPTI does not promise that a record is whole before it hands it over.
                kind::CONCURRENT_KERNEL if memory.array::<1>(Kernel(record).name()?).is_some() => {
                    (Kernel(record).start()?, Kernel(record).end()?)
                }
                _ => return None,
            };
            Some(0 < start_ns && start_ns <= end_ns && end_ns <= now_ns)
        };
        for record in filled.records(cupti) {
            let Some(has_ended) = has_ended(record) else { continue };
            match (copied.insert(filled.place(record), has_ended), has_ended) {
                (None | Some(false), true) => self.record(cupti, record, out),
                (None, false) if Any(record).kind() == Some(kind::CONCURRENT_KERNEL) => {
                    unfinished_kernel(Kernel(record), out)
                }
                _ => None,
            };
        }
        self.copied.insert(filled.order, copied);
    }

    /// Whether work with these times belongs in the trace.
    fn admits(&mut self, start_ns: i64, end_ns: i64, out: &Output) -> bool {
        if start_ns > 0 && end_ns > 0 {
            return out.window().contains(start_ns);
        }
        // Past `--duration` the job runs on, and what is unfinished then lies outside the window.
        self.unfinished += i64::from(os::now_ns() <= out.window().end_ns);
        false
    }

    fn kernel(&mut self, record: Kernel, out: &mut Output) -> Option<()> {
        let (start_ns, end_ns) = (record.start()?, record.end()?);
        if end_ns == 0 {
            unfinished_kernel(record, out)?;
        }
        if self.admits(start_ns, end_ns, out) {
            driver::mark_used(record.device()?);
            out.cover_work(end_ns);
            if record.graph()? != 0 && DOUBTFUL_GRAPHS.swap(false, Relaxed) {
                let message = "before 13.1 Update 1, CUPTI can link a graph's kernels to the wrong \
                               launch in any recording but the first of a process";
                out.diagnostic(word::WARNING, "graph-correlation", 1, message);
            }
            let name = kernel_name(record, out)?;
            let grid = [record.grid_x()?, record.grid_y()?, record.grid_z()?];
            if record.graph()? == 0 && self.launches.insert((name, grid)) {
                operators::note_new_work(start_ns);
                if self.launches.len() > MAX_LAUNCHES {
                    self.launches.clear();
                }
            }
            out.push(kernels::Row {
                start_ns,
                end_ns,
                name,
                raw_name: None,
                device: Some(record.device()?.into()),
                stream: Some(record.stream()?.into()),
                correlation: cupti::correlation(record.correlation()?),
                grid_x: Some(record.grid_x()?.into()),
                grid_y: Some(record.grid_y()?.into()),
                grid_z: Some(record.grid_z()?.into()),
                block_x: Some(record.block_x()?.into()),
                block_y: Some(record.block_y()?.into()),
                block_z: Some(record.block_z()?.into()),
                registers: Some(record.registers()?.into()),
                shared_memory_bytes: Some(
                    i64::from(record.static_shared()?) + i64::from(record.dynamic_shared()?),
                ),
                graph: nonzero(record.graph()?),
                node: (record.graph()? != 0).then_some(record.node()?),
                // The cache preference that was asked for is in the low bits.
                carveout_pct: match (record.has_carveout()?, record.cache_config()? & 0xf) {
                    (1.., _) => Some(record.carveout()?.into()).filter(|&share| share <= 100),
                    (_, prefer::SHARED) => Some(100),
                    (_, prefer::EQUAL) => Some(50),
                    (_, prefer::L1) => Some(0),
                    _ => None,
                },
            });
        }
        Some(())
    }

    fn transfer(&mut self, record_kind: u32, record: Transfer, out: &mut Output) -> Option<()> {
        let (start_ns, end_ns) = (record.start()?, record.end()?);
        if !self.admits(start_ns, end_ns, out) {
            return Some(());
        }
        let peer = PeerTransfer(record.0);
        let (correlation, graph, node) = match record_kind {
            kind::MEMCPY_PEER => (peer.correlation()?, peer.graph()?, peer.node()?),
            _ => (record.correlation()?, record.graph()?, record.node()?),
        };
        // A CUDA array is device memory.
        let kind = match (record_kind, record.direction()?) {
            (kind::MEMSET, _) => word::SET,
            (kind::MEMCPY_PEER, _) | (_, 10) => word::P2P,
            (_, 1 | 3) => word::H2D,
            (_, 2 | 4) => word::D2H,
            (_, 5..=8) => word::D2D,
            (_, 9) => word::H2H,
            _ => word::UNKNOWN,
        };
        let ends = [record.source_kind()?, record.target_kind()?].map(u32::from);
        let pageable = ends.contains(&memory_kind::PAGEABLE);
        let known = kind != word::SET && (pageable || !ends.contains(&memory_kind::UNKNOWN));
        driver::mark_used(record.device()?);
        out.cover_work(end_ns);
        out.push(copies::Row {
            start_ns,
            end_ns,
            kind,
            size_bytes: Some(record.bytes()?),
            device: Some(record.device()?.into()),
            stream: Some(record.stream()?.into()),
            correlation: cupti::correlation(correlation),
            pageable: known.then_some(pageable),
            graph: nonzero(graph),
            node: (graph != 0).then_some(node),
        });
        Some(())
    }

    fn call(&mut self, cupti: &Cupti, domain: u32, record: Call, out: &mut Output) -> Option<()> {
        let id = record.id()?;
        let name = *self.call_names.entry((domain, id)).or_insert_with(|| {
            cupti
                .calls
                .name(domain, id)
                .filter(|name| calls::is_recorded(name))
                .map(|name| out.intern(name))
        });
        let (start_ns, end_ns) = (record.start()?, record.end()?);
        let name = name.filter(|_| start_ns == 0 || out.is_traced(start_ns));
        let Some(name) = name.filter(|_| self.admits(start_ns, end_ns, out)) else {
            return Some(());
        };
        let (thread, correlation) = (record.thread()?, record.correlation()?);
        host::follow(thread);
        let mut row = api_calls::Row {
            start_ns,
            end_ns,
            name,
            thread: Some(thread.into()),
            correlation: cupti::correlation(correlation),
        };
        if let Some((from_ns, to_ns)) = counters::pause(correlation) {
            row.name = out.intern(&format!("{} (counters)", cupti.calls.name(domain, id)?));
            (row.start_ns, row.end_ns) = (start_ns.min(from_ns), end_ns.max(to_ns));
        }
        let last = self.threads.entry(thread).or_default();
        let nested = last.correlation.replace(correlation) == Some(correlation) && correlation != 0;
        match last.held.take() {
            Some(earlier) if !nested => out.push(earlier),
            None if nested => return Some(()),
            _ => {}
        }
        if domain == RUNTIME {
            out.push(row);
        } else {
            last.held = Some(row);
        }
        Some(())
    }

    fn pool_number(&mut self, device: u32, address: i64) -> i64 {
        let next = self.pools.len() as i64 + 1;
        *self.pools.entry((device, address)).or_insert(next)
    }

    fn memory(&mut self, cupti: &Cupti, record: Memory, out: &mut Output) -> Option<()> {
        let action = match record.operation()? {
            records::ALLOCATION => word::ALLOC,
            records::RELEASE => word::FREE,
            _ => return Some(()),
        };
        let (device, correlation) = (record.device()?, record.correlation()?);
        let on_host = match record.memory_kind()? {
            // A module's own variables come and go with its code; no call allocates them.
            memory_kind::DEVICE_STATIC | memory_kind::MANAGED_STATIC => return Some(()),
            kind => [memory_kind::PAGEABLE, memory_kind::PINNED].contains(&kind),
        };
        let mut row = memory_events::Row {
            time_ns: record.time()?,
            action,
            address: Some(record.address()?),
            size_bytes: Some(record.bytes()?),
            requested_bytes: Some(record.bytes()?),
            device: (!on_host).then_some(device.into()),
            layer: Some(if on_host { word::HOST } else { word::DRIVER }),
            stream: (record.is_async()? != 0).then_some(record.stream()?.into()),
            correlation: cupti::correlation(correlation),
            ..Default::default()
        };
        if record.pool_type()? == records::POOL_LOCAL {
            row.pool = Some(self.pool_number(device, record.pool_address()?));
            row.total_reserved_bytes = Some(record.pool_bytes()?);
        }
        if action == word::ALLOC {
            row.stack = stacks::take_call(correlation);
            if cupti.version >= Version(12, 6) {
                // SAFETY: `source` is a string field in this version.
                let path = unsafe { text(record.source()?) };
                row.library =
                    path.map(|path| out.intern(path.rsplit('/').next().unwrap_or_default()));
            }
        }
        if !on_host {
            driver::mark_used(device);
        }
        out.memory(row);
        Some(())
    }

    fn pool(&mut self, record: Pool, out: &mut Output) -> Option<()> {
        if record.pool_type()? == records::POOL_LOCAL {
            let destroyed = record.operation()? == records::POOL_DESTROYED;
            out.memory(memory_events::Row {
                time_ns: record.time()?,
                action: word::POOL_RESIZE,
                device: Some(record.device()?.into()),
                layer: Some(word::DRIVER),
                pool: Some(self.pool_number(record.device()?, record.address()?)),
                correlation: cupti::correlation(record.correlation()?),
                total_reserved_bytes: Some(if destroyed { 0 } else { record.bytes()? }),
                ..Default::default()
            });
        }
        Some(())
    }
}
