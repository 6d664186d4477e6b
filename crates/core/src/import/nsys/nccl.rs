//! NCCL's calls, from the payloads of its NVTX ranges, where the export has them as JSON.

use gpuscope_format::schema::{collective_calls, communicators};

use super::output::{Output, tid};
use crate::import::decimal::scaled;
use crate::import::kineto::json::{Quotes, Scanner};
use crate::model::Pattern;

pub fn read_call(out: &mut Output, global: Option<i64>, time_ns: i64, name: &str, payload: &str) {
    let (mut hash, mut size_bytes, mut peer_position, mut size, mut position) = Default::default();
    let scanned = Scanner::new(payload.as_bytes(), 0, Quotes::Strict).object(|scanner, key| {
        let value = scanner.scalar()?;
        let field: &mut Option<i64> = match key {
            b"Message size [bytes]" => &mut size_bytes,
            b"Peer rank" => &mut peer_position,
            b"No. of ranks" => &mut size,
            b"Rank" => &mut position,
            _ => {
                hash = (key == b"NCCL communicator ID").then_some(value).or(hash);
                return Ok(());
            }
        };
        *field = scaled(value.raw, 0);
        Ok(())
    });
    let Some(hash) = hash.filter(|_| scanned.is_ok()) else { return };
    let communicator = Some(out.sink.intern(&hash.text().0));
    // The size and the rank in a split's payload are those of its parent.
    if name.starts_with("ncclCommInitRank") {
        out.push(global, communicators::Row { communicator, size, position, ..Default::default() });
    } else if size_bytes.is_some() {
        let (kind, thread) = (out.sink.intern(Pattern::of(name).name()), global.map(tid));
        let row = collective_calls::Row { time_ns, kind, communicator, ..Default::default() };
        out.push(global, collective_calls::Row { size_bytes, peer_position, thread, ..row });
    }
}
