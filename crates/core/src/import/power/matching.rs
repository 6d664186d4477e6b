//! Which of a trace's devices each GPU of a log is.

use std::collections::BTreeSet;

use gpuscope_format::schema::{copies, devices, kernels, memory_events, sensors};
use gpuscope_format::{NULL, StrId, word};

use super::Log;
use super::clock::TraceTime;
use crate::{Result, Sink, Trace};

/// A device that one of the trace's processes used.
#[derive(Clone, Debug)]
pub struct TraceDevice {
    pub rank: i64,
    pub device: Option<i64>,
    uuid: Option<String>,
    host: Option<String>,
    /// The Unix time at which the rank's clock shows 0.
    pub zero_ns: i64,
}

/// A stretch of Unix time for which a sensor of a device has its readings already.
pub struct ExistingReadings {
    pub rank: i64,
    pub device: Option<i64>,
    pub sensor: StrId,
    pub start_ns: i64,
    pub end_ns: i64,
}

/// What logs need to know of the trace that they are loaded with.
#[derive(Default)]
pub struct TraceDevices {
    all: Vec<TraceDevice>,
    /// None if the trace's clock is not tied to the time of day.
    pub run: Option<TraceTime>,
    pub existing_readings: Vec<ExistingReadings>,
}

impl TraceDevices {
    pub fn of(trace: &Trace) -> Result<TraceDevices> {
        let text = |id: Option<StrId>| id.map(|id| trace.strings().get(id).to_owned());
        let described = trace.records::<devices::Row>()?;
        let mut targets = TraceDevices::default();
        for rank in trace.ranks() {
            let fact = |key| {
                Ok(trace
                    .metadata(key)?
                    .into_iter()
                    .find(|row| row.0 == rank)
                    .and_then(|row| text(row.1.value)))
            };
            let spans = [kernels::TABLE, copies::TABLE, memory_events::TABLE]
                .map(|table| trace.scan(table, &[]).rank(rank).span());
            let Some((start, end)) = spans.into_iter().flatten().next() else { continue };
            let zero_ns = match fact("clock")?.as_deref() {
                Some("relative") => fact("unix_ns")?.and_then(|text| text.parse::<i64>().ok()),
                Some("index") => None,
                _ => Some(0),
            };
            let plausible = |zero_ns: &i64| {
                (1_000_000_000_000_000_000..4_000_000_000_000_000_000)
                    .contains(&zero_ns.saturating_add(start))
            };
            let Some(zero_ns) = zero_ns.filter(plausible) else { continue };
            let (start_ns, end_ns) = (start + zero_ns, end.saturating_add(zero_ns));
            let utc_offset_s = fact("utc_offset_s")?.and_then(|text| text.parse().ok());
            let run = targets.run.get_or_insert(TraceTime { start_ns, end_ns, utc_offset_s });
            (run.start_ns, run.end_ns) = (run.start_ns.min(start_ns), run.end_ns.max(end_ns));
            for device in used_devices(trace, rank)? {
                let row = described
                    .iter()
                    .find(|(owner, row)| *owner == rank && Some(row.device) == device);
                let uuid = row.and_then(|(_, row)| text(row.uuid));
                targets.all.push(TraceDevice { rank, device, uuid, host: fact("host")?, zero_ns });
            }
            for (device, sensor) in own_sensors(trace, rank)? {
                targets.existing_readings.push(ExistingReadings {
                    rank,
                    device,
                    sensor,
                    start_ns: i64::MIN,
                    end_ns: i64::MAX,
                });
            }
        }
        Ok(targets)
    }

    /// The device of each GPU of a log, or none where the trace did not use it.
    pub fn assign(&self, log: &Log, sink: &mut Sink) -> Vec<Option<TraceDevice>> {
        let (gpus, name) = (&log.summary.gpus, log.name());
        let is_host = |target: &&TraceDevice| {
            target
                .host
                .as_ref()
                .is_some_and(|host| names_host(&log.source.name.to_string_lossy(), host))
        };
        let mut targets: Vec<&TraceDevice> = self.all.iter().filter(is_host).collect();
        if targets.is_empty() {
            targets = self.all.iter().collect();
        }
        let bare = |uuid: &Option<String>| {
            uuid.as_ref().map(|uuid| uuid.trim_start_matches("GPU-").to_ascii_lowercase())
        };
        let by_uuid = gpus.iter().all(|gpu| gpu.uuid.is_some())
            && targets.iter().all(|target| target.uuid.is_some());
        let numbers: BTreeSet<_> = targets.iter().map(|target| target.device).collect();
        // A launcher that shows each process one GPU makes every rank's device 0.
        let in_order = !by_uuid && targets.len() == gpus.len() && numbers.len() == 1;
        let find = |position: usize| match &gpus[position] {
            gpu if by_uuid => targets.iter().find(|target| bare(&target.uuid) == bare(&gpu.uuid)),
            _ if in_order => targets.get(position),
            gpu => targets.iter().find(|target| target.device.unwrap_or(0) == gpu.index),
        };
        let assigned: Vec<_> =
            (0..gpus.len()).map(|position| find(position).map(|&target| target.clone())).collect();

        let covered = assigned.iter().flatten().count();
        if !by_uuid && covered > 0 && (gpus.len() > 1 || targets.len() > 1) {
            let certain = numbers.len() == gpus.len() && numbers.len() == targets.len();
            let how = if in_order { "in the order of the ranks" } else { "by number" };
            let message = format!(
                "the GPUs of {name} were matched to the trace's {how}, which is wrong if CUDA_VISIBLE_DEVICES \
                 renumbered them; log only the job's GPUs, with nvidia-smi -i"
            );
            sink.note(
                if certain { word::INFO } else { word::WARNING },
                "device-assumed",
                1,
                message,
            );
        }
        assigned
    }
}

/// Whether a path holds a host's short name as a word of its own: `node1` is not in `node12.csv`.
fn names_host(path: &str, host: &str) -> bool {
    let short = host.split('.').next().unwrap_or(host);
    let apart = |c: Option<char>| c.is_none_or(|c| !c.is_ascii_alphanumeric());
    !short.is_empty()
        && path.match_indices(short).any(|(at, _)| {
            apart(path[..at].chars().next_back()) && apart(path[at + short.len()..].chars().next())
        })
}

fn used_devices(trace: &Trace, rank: i64) -> Result<BTreeSet<Option<i64>>> {
    let columns = [
        (kernels::TABLE, kernels::col::device),
        (copies::TABLE, copies::col::device),
        (memory_events::TABLE, memory_events::col::device),
    ];
    for (table, column) in columns {
        let runs = |batch: &gpuscope_format::Batch| {
            batch.column(column).chunk_by(i64::eq).map(|run| run[0]).collect::<Vec<_>>()
        };
        let mut used = trace.scan(table, &[column]).rank(rank).fold(
            BTreeSet::new,
            |used, batch| used.extend(runs(batch)),
            BTreeSet::extend,
        )?;
        if used.len() > 1 {
            used.remove(&NULL);
        }
        if !used.is_empty() {
            return Ok(used.into_iter().map(|device| (device != NULL).then_some(device)).collect());
        }
    }
    Ok(BTreeSet::new())
}

fn own_sensors(trace: &Trace, rank: i64) -> Result<BTreeSet<(Option<i64>, StrId)>> {
    trace.scan(sensors::TABLE, &[sensors::col::device, sensors::col::sensor]).rank(rank).fold(
        BTreeSet::new,
        |found, batch| {
            found.extend(batch.records().map(|row: sensors::Row| (row.device, row.sensor)))
        },
        BTreeSet::extend,
    )
}
