//! Works out which processes used which physical GPU, and whose readings to use for it.

use std::collections::BTreeMap;

use gpuscope_format::schema::devices;
use gpuscope_format::{StrId, word};

use super::meter::{Fault, Meter};
use super::sensors::{self, POWER, Sensors};
use super::series::TimeOrigin;
use crate::{Result, Trace};

/// Modules that join a GPU to a Grace CPU.
const SUPERCHIPS: [&str; 3] = ["GH200", "GB200", "GB300"];

/// A rank, and a device as that rank numbers it.
pub(crate) type RankDevice = (i64, Option<i64>);

/// One physical GPU.
#[derive(Debug, Default)]
pub(crate) struct Board {
    pub users: Vec<RankDevice>,
    pub facts: Option<devices::Row>,
    pub meter: Option<Meter>,
    pub sensors: Sensors,
    pub faults: Vec<Fault>,
}

/// The GPUs of ranks that share them, directly or through one another.
pub(crate) struct BoardGroup {
    pub boards: Vec<Board>,
}

/// The selected ranks, in groups such that no GPU is used by two groups.
pub(crate) fn sharing(trace: &Trace) -> Result<Vec<Vec<i64>>> {
    let mut group_of: BTreeMap<i64, i64> = trace.ranks().iter().map(|&rank| (rank, rank)).collect();
    let mut first_user = BTreeMap::new();
    for (rank, row) in trace.records::<devices::Row>()? {
        let Some(uuid) = row.uuid else { continue };
        let (mine, theirs) = (group_of[&rank], group_of[first_user.entry(uuid).or_insert(rank)]);
        if mine != theirs {
            let joined = group_of.values_mut().filter(|group| **group == mine.max(theirs));
            joined.for_each(|group| *group = mine.min(theirs));
        }
    }
    let mut groups = BTreeMap::<i64, Vec<i64>>::new();
    group_of.into_iter().for_each(|(rank, group)| groups.entry(group).or_default().push(rank));
    Ok(groups.into_values().collect())
}

impl BoardGroup {
    /// Reads the power sensors and the `further` ones. Boards with no power readings are left out.
    pub fn read(
        trace: &Trace,
        ranks: &[i64],
        origin: TimeOrigin,
        further: &[StrId],
    ) -> Result<BoardGroup> {
        let all = trace.memo("energy devices", || trace.records::<devices::Row>())?;
        let facts: BTreeMap<RankDevice, devices::Row> = (all.iter())
            .filter(|(rank, _)| ranks.contains(rank))
            .map(|&(rank, row)| ((rank, Some(row.device)), row))
            .collect();
        let identity = |place: RankDevice| facts.get(&place).and_then(|row| row.uuid).ok_or(place);
        let mut boards = BTreeMap::<_, Board>::new();
        for &rank in ranks {
            for (device, found) in sensors::read(trace, rank, origin, further)? {
                if found.has_power() {
                    let board = boards.entry(identity((rank, device))).or_default();
                    board.users.push((rank, device));
                    if board.users.len() == 1 || found.seconds() > board.sensors.seconds() {
                        board.sensors = found;
                    }
                }
            }
        }
        let mig = trace.metadata("mig")?;
        for (&place, &row) in &facts {
            if let Some(board) = boards.get_mut(&identity(place)) {
                board.facts = Some(row);
                let in_mig_mode = mig.iter().any(|(rank, fact)| (*rank, fact.device) == place);
                board.drop_foreign_sensors(trace, row, in_mig_mode);
                if !board.users.contains(&place) {
                    board.users.push(place);
                }
            }
        }
        let mut boards: Vec<Board> = boards.into_values().collect();
        for board in &mut boards {
            board.meter = Meter::new(&mut board.sensors, &mut board.faults);
        }
        boards.sort_by_key(|board| board.users[0]);
        Ok(BoardGroup { boards })
    }

    /// The board on which work ran. An unknown device matches only if there is no choice.
    pub fn board_of(&self, (rank, device): RankDevice) -> Option<usize> {
        let used = |index: &usize| self.boards[*index].users.iter().any(|user| user.0 == rank);
        let own: Vec<usize> = (0..self.boards.len()).filter(used).collect();
        let has = |index: usize, device| self.boards[index].users.contains(&(rank, device));
        match own[..] {
            [only] if device.is_none() || has(only, None) => Some(only),
            _ => own.into_iter().find(|&index| has(index, device)),
        }
    }
}

impl Board {
    /// Drops the power sensors that measure more than this device.
    fn drop_foreign_sensors(&mut self, trace: &Trace, device: devices::Row, in_mig_mode: bool) {
        let [name, uuid] =
            [device.name, device.uuid].map(|id| id.map_or("", |id| trace.strings().get(id)));
        // CUDA names an instance "NVIDIA A100-SXM4-40GB MIG 1g.5gb". One of 7g is the whole GPU.
        let is_instance = in_mig_mode || name.contains("MIG") || uuid.starts_with("MIG-");
        let (sensors, fault) = if is_instance && !name.contains(" 7g.") {
            let message = "it is a MIG instance, and the sensors measure the whole board with \
                           its other instances, so its energy is unknown";
            (&POWER[..], (word::WARNING, "mig-instance", message.into()))
        } else if SUPERCHIPS.iter().any(|chip| name.contains(chip)) {
            let message = "energy_j covers the whole module with its CPU, so it was not used, \
                           and totals follow the GPU's power readings";
            (&[word::ENERGY_J][..], (word::INFO, "module-counter", message.into()))
        } else {
            return;
        };
        if sensors.iter().map(|&sensor| self.sensors.take(sensor).0.len()).sum::<usize>() > 0 {
            self.faults.push(fault);
        }
    }

    /// Puts what is wrong with this board among the trace's diagnostics.
    pub fn note_faults(&self, trace: &Trace) {
        for (severity, code, message) in &self.faults {
            note(trace, *severity, self.users[0], code, message);
        }
    }
}

/// Adds a diagnostic about one device.
pub(crate) fn note(trace: &Trace, severity: StrId, place: RankDevice, code: &str, message: &str) {
    let device = place.1.map_or("GPU".into(), |device| format!("GPU {device}"));
    trace.note(severity, place.0, code, 1, &format!("{device}: {message}"));
}
