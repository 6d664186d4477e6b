//! Which of a trace's devices each GPU of a log is.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::RangeInclusive;

use gpuscope_format::schema::{copies, devices, kernels, memory_events, sensors};
use gpuscope_format::{NULL, StrId, word};

use super::Log;
use super::activity::{Activity, Busy, Grid};
use super::clock::{Clock, TraceTime};
use super::first_pass::Gpu;
use super::readings::Destination;
use super::stamp::PLAUSIBLE_NS;
use crate::{Result, Sink, Trace};

/// A GPU's activity follows a device's kernels if they correlate at least this well.
const FOLLOWS: f64 = 0.7;
/// It is taken for that device only if the next best GPU correlates this much less.
const LEAD: f64 = 0.2;

/// A device that one of the trace's processes used.
struct TraceDevice {
    rank: i64,
    device: Option<i64>,
    uuid: Option<String>,
    host: Option<String>,
    sm_count: Option<i64>,
    /// How many devices its process could see.
    visible: usize,
    busy: Busy,
    /// The Unix time at which the rank's clock shows 0.
    zero_ns: i64,
}

impl TraceDevice {
    fn destination(&self) -> Destination {
        Destination { rank: Some(self.rank), device: self.device, zero_ns: self.zero_ns }
    }
}

/// By rank, device and sensor, the spans of Unix time that have their readings already.
pub type ExistingReadings = BTreeMap<(Option<i64>, Option<i64>, StrId), Vec<RangeInclusive<i64>>>;

/// What logs need to know of the trace that they are loaded with.
#[derive(Default)]
pub struct TraceDevices {
    all: Vec<TraceDevice>,
    /// None if the trace's clock is not tied to the time of day.
    pub run: Option<TraceTime>,
    pub existing_readings: ExistingReadings,
}

impl TraceDevices {
    pub fn of(trace: &Trace) -> Result<TraceDevices> {
        let text = |id: Option<StrId>| id.map(|id| trace.strings().get(id).to_owned());
        let described = trace.records::<devices::Row>()?;
        let mut targets = TraceDevices::default();
        for rank in trace.ranks() {
            let fact = |key| trace.fact(rank, key);
            let spans = [kernels::TABLE, copies::TABLE, memory_events::TABLE]
                .map(|table| trace.scan(table, &[]).rank(rank).span());
            let Some((start, end)) = spans.into_iter().flatten().next() else { continue };
            let zero_ns = match fact("clock")? {
                Some("relative") => fact("unix_ns")?.and_then(|text| text.parse::<i64>().ok()),
                Some("index") => None,
                _ => Some(0),
            };
            let plausible = |zero_ns: &i64| PLAUSIBLE_NS.contains(&zero_ns.saturating_add(start));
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
                targets.all.push(TraceDevice {
                    rank,
                    device,
                    uuid,
                    host: fact("host")?.map(str::to_owned),
                    sm_count: row.and_then(|(_, row)| row.sm_count),
                    visible: described.iter().filter(|(owner, _)| *owner == rank).count(),
                    busy: Busy::default(),
                    zero_ns,
                });
            }
            for (device, sensor) in own_sensors(trace, rank)? {
                let always = vec![i64::MIN..=i64::MAX];
                targets.existing_readings.insert((Some(rank), device, sensor), always);
            }
        }
        let Some(grid) = targets.run.map(Grid::around) else { return Ok(targets) };
        for devices in targets.all.chunk_by_mut(|a, b| a.rank == b.rank) {
            let mut busy = Busy::of(trace, devices[0].rank, devices[0].zero_ns, grid)?;
            for target in devices {
                target.busy = busy.remove(&target.device).unwrap_or_default();
            }
        }
        Ok(targets)
    }

    /// The device of each GPU of a log, or none where it is not known to be one of the trace's.
    pub fn assign(
        &self,
        log: &Log,
        clock: &Clock,
        grid: Grid,
        sink: &mut Sink,
    ) -> io::Result<Vec<Option<Destination>>> {
        let (gpus, name) = (&log.summary.gpus, log.name());
        let path = log.source.name.to_string_lossy();
        let is_host =
            |it: &&TraceDevice| it.host.as_ref().is_some_and(|host| names_host(&path, host));
        let mut targets: Vec<&TraceDevice> = self.all.iter().filter(is_host).collect();
        if targets.is_empty() {
            targets = self.all.iter().collect();
        }
        let bare = |uuid: &Option<String>| {
            uuid.as_ref().map(|uuid| uuid.trim_start_matches("GPU-").to_ascii_lowercase())
        };
        let by_uuid = gpus.iter().all(|gpu| gpu.uuid.is_some())
            && targets.iter().all(|target| target.uuid.is_some());
        if by_uuid {
            let find =
                |gpu: &Gpu| targets.iter().find(|target| bare(&target.uuid) == bare(&gpu.uuid));
            return Ok(gpus
                .iter()
                .map(|gpu| find(gpu).map(|target| target.destination()))
                .collect());
        }
        let several = gpus.len() > 1 || targets.len() > 1;
        let assigned = by_activity(gpus, &Activity::read(log, clock, grid)?, targets);
        let pair = |(gpu, target): (&Gpu, &Option<Destination>)| {
            let (rank, device) = target.and_then(|it| Some((it.rank?, it.device)))?;
            Some(format!("GPU {} as device {} of rank {rank}", gpu.index, device.unwrap_or(0)))
        };
        let pairs: Vec<_> = gpus.iter().zip(&assigned).filter_map(pair).collect();
        let message = format!(
            "with no UUIDs to match, the GPUs of {name} were matched by activity and order: {}",
            pairs.join(", ")
        );
        sink.note(word::INFO, "device-assumed", (several && !pairs.is_empty()).into(), message);
        Ok(assigned)
    }
}

/// Matches devices to GPUs with no UUIDs. `CUDA_VISIBLE_DEVICES` renumbers a process's devices,
/// so a number alone decides nothing while the log has more busy GPUs than the process saw.
fn by_activity(
    gpus: &[Gpu],
    activity: &[Activity],
    mut targets: Vec<&TraceDevice>,
) -> Vec<Option<Destination>> {
    let mut in_order: Vec<usize> = (0..gpus.len()).collect();
    in_order.sort_by_key(|&gpu| gpus[gpu].index);
    targets.sort_by_key(|target| (target.device, target.rank));
    let mut open: Vec<(&TraceDevice, Vec<usize>)> = Vec::new();
    for target in targets {
        let possible =
            |&gpu: &usize| !activity[gpu].too_idle(&target.busy, target.sm_count, activity);
        open.push((target, in_order.iter().copied().filter(possible).collect()));
    }
    let mut assigned = vec![None; gpus.len()];
    // Devices with the same candidates are matched together, and those with the fewest first.
    while let Some(mut candidates) =
        open.iter().map(|open| &open.1).min_by_key(|of| of.len()).cloned()
    {
        let same = open.extract_if(.., |open| open.1 == candidates);
        let peers: Vec<_> = same.map(|open| open.0).collect();
        let saw_all = peers.iter().all(|peer| peer.visible == gpus.len());
        let numbered = |peer: &&TraceDevice| {
            let number = peer.device.unwrap_or(0);
            let is_it =
                |&(at, &gpu): &(i64, &usize)| number == if saw_all { at } else { gpus[gpu].index };
            let found = (0..).zip(&in_order).find(is_it);
            found.map(|(_, &gpu)| gpu).filter(|gpu| candidates.contains(gpu))
        };
        let mut chosen: Vec<_> = peers.iter().map(numbered).collect();
        let distinct = chosen.iter().flatten().collect::<BTreeSet<_>>().len() == peers.len();
        let one_host = peers.iter().all(|peer| peer.host == peers[0].host);
        if candidates.len() >= peers.len() && one_host && !(saw_all && distinct) {
            if candidates.len() > peers.len() {
                let score = |gpu: usize| activity[gpu].correlation(&peers[0].busy);
                let mut scores: Vec<f64> = candidates.iter().map(|&gpu| score(gpu)).collect();
                scores.sort_by(|a, b| b.total_cmp(a));
                let least = scores[peers.len() - 1];
                let clear = least >= FOLLOWS && least - scores[peers.len()] >= LEAD;
                candidates.retain(|&gpu| clear && score(gpu) >= least);
            }
            chosen = candidates.into_iter().map(Some).collect();
        }
        for (peer, gpu) in peers.into_iter().zip(chosen) {
            let Some(gpu) = gpu else { continue };
            assigned[gpu].get_or_insert(peer.destination());
            open.iter_mut().for_each(|open| open.1.retain(|&other| other != gpu));
        }
    }
    assigned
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
