//! The live allocations of the driver and of every pool, as spans of the address space.
//!
//! A span lies between two neighbouring edges of any objects. So a tensor is a span of its own
//! inside its segment, and so is the rest of the segment, where a tensor may yet come to light.

use std::collections::BTreeMap;
use std::sync::Arc;

/// The driver, or one of the pools above it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layer {
    Driver,
    Pool(u32),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct AddressSpan {
    pub start: u64,
    pub end: u64,
    /// `None` for pinned host memory.
    pub device: Option<i32>,
}

#[derive(Clone, Copy, Default)]
struct Edge {
    /// How many objects start or end here.
    uses: u32,
    /// How many objects hold the span that starts here.
    depth: u32,
    device: Option<i32>,
}

/// All spans at one instant, for the patch to search.
pub struct Snapshot {
    /// From 0 to `u64::MAX`.
    pub edges: Vec<u64>,
    /// For the span that starts at each edge, its device, if any object holds it.
    held: Vec<Option<Option<i32>>>,
}

impl Snapshot {
    /// The span below an edge, unless it is no object's.
    pub fn below(&self, edge: usize) -> Option<AddressSpan> {
        let device = (*self.held.get(edge.checked_sub(1)?)?)?;
        Some(AddressSpan { start: self.edges[edge - 1], end: self.edges[edge], device })
    }
}

#[derive(Default)]
pub struct Objects {
    live: BTreeMap<(Layer, u64), AddressSpan>,
    edges: BTreeMap<u64, Edge>,
    snapshot: Option<Arc<Snapshot>>,
}

impl Objects {
    /// It replaces any of its layer that started there, as after a reset of the device.
    pub fn add(&mut self, layer: Layer, object: AddressSpan) {
        self.remove(layer, object.start);
        if object.start == 0 || object.end <= object.start || object.end == u64::MAX {
            return;
        }
        self.live.insert((layer, object.start), object);
        for address in [object.start, object.end] {
            let below = self.edges.range(..=address).next_back().map(|(_, edge)| *edge);
            let fresh = Edge { uses: 0, ..below.unwrap_or_default() };
            self.edges.entry(address).or_insert(fresh).uses += 1;
        }
        for (_, edge) in self.edges.range_mut(object.start..object.end) {
            edge.device = if edge.depth == 0 { object.device } else { edge.device };
            edge.depth += 1;
        }
        self.snapshot = None;
    }

    pub fn remove(&mut self, layer: Layer, start: u64) -> Option<AddressSpan> {
        let object = self.live.remove(&(layer, start))?;
        self.edges.range_mut(object.start..object.end).for_each(|(_, edge)| edge.depth -= 1);
        for address in [object.start, object.end] {
            let edge = self.edges.get_mut(&address)?;
            edge.uses -= 1;
            if edge.uses == 0 {
                self.edges.remove(&address);
            }
        }
        self.snapshot = None;
        Some(object)
    }

    /// Removes the driver's objects that start in a range.
    pub fn release(&mut self, start: u64, end: u64) -> Vec<AddressSpan> {
        let within = self.live.range((Layer::Driver, start)..(Layer::Driver, end));
        let starts: Vec<_> = within.map(|(_, object)| object.start).collect();
        starts.into_iter().filter_map(|start| self.remove(Layer::Driver, start)).collect()
    }

    pub fn at(&self, address: u64) -> Option<AddressSpan> {
        let (&start, edge) = self.edges.range(..=address).next_back().filter(|e| e.1.depth > 0)?;
        let (&end, _) = self.edges.range(address + 1..).next()?;
        Some(AddressSpan { start, end, device: edge.device })
    }

    pub fn snapshot(&mut self) -> Arc<Snapshot> {
        let take = || {
            let held = self.edges.values().map(|edge| (edge.depth > 0).then_some(edge.device));
            Arc::new(Snapshot {
                edges: [0]
                    .into_iter()
                    .chain(self.edges.keys().copied())
                    .chain([u64::MAX])
                    .collect(),
                held: [None].into_iter().chain(held).collect(),
            })
        };
        Arc::clone(self.snapshot.get_or_insert_with(take))
    }
}
