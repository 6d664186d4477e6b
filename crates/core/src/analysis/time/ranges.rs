//! The GPU work that each range launched.

use std::rc::Rc;

use foldhash::HashMap;
use gpuscope_format::StrId;
use gpuscope_format::schema::{copies, kernels, ranges};

use super::summary;
use crate::analysis::pass;
use crate::model::{Launch, Names, Subscriber, Union, Work};
use crate::{ByName, Frame, Result, Trace, Window, grown};

/// A job that numbers its ranges has endless names. Once this many times by class are held,
/// over all ranks, further names get none.
const MOST_TIMES: usize = 1 << 22;

/// What the ranges of one name launched on one rank.
#[derive(Default)]
pub struct Launched {
    kernel_count: i64,
    kernel_ns: i64,
    copy_ns: i64,
    /// The time of the work that overlaps no other, and the union of the rest on each device.
    alone_ns: i64,
    busy: Vec<(Option<i64>, Union)>,
    /// The time within the window of each class of work, by its `Launch::class`.
    pub ns_by_class: Option<HashMap<u32, i64>>,
}

#[derive(Default)]
pub struct RangeWork {
    pub by_range: ByName<Launched>,
    /// An example of each class.
    pub classes: HashMap<u32, Work>,
}

impl Launched {
    fn add_overlapping(&mut self, work: &Work) {
        let known = self.busy.iter().position(|(device, _)| *device == work.device);
        let index = known.unwrap_or_else(|| {
            self.busy.push((work.device, Union::default()));
            self.busy.len() - 1
        });
        self.busy[index].1.add(work.start_ns, work.end_ns);
    }

    fn busy_ns(&self) -> i64 {
        self.busy.iter().map(|(_, busy)| busy.total_ns).fold(self.alone_ns, i64::saturating_add)
    }
}

/// Running totals of one class. They wrap, since only their differences are used.
#[derive(Clone, Copy, Default)]
struct Totals {
    count: i64,
    total_ns: i64,
    alone_ns: i64,
    inside_ns: i64,
}

/// A kernel nearly always runs inside the same ranges as it did the last time, or all but a few.
/// So a range is given a class's work only when the class leaves it.
#[derive(Default)]
struct Class {
    is_kernel: bool,
    index: u32,
    names: Names,
    totals: Totals,
    /// The ranges that it is in, with its totals when it entered each.
    entered: Vec<(StrId, Totals)>,
}

pub struct RangeScan {
    classes: Vec<Class>,
    tally: Tally,
    window: Window,
    /// Only energy needs the classes apart. Otherwise all kernels are one, and all copies another.
    by_class: bool,
}

#[derive(Default)]
struct Tally {
    found: RangeWork,
    /// How many more times by class may be held.
    room: usize,
}

impl Tally {
    fn launched(&mut self, name: StrId) -> &mut Launched {
        let ns_by_class = || (self.room > 0).then(HashMap::default);
        let new = || Launched { ns_by_class: ns_by_class(), ..Launched::default() };
        self.found.by_range.get_or(name, new)
    }

    fn leave(&mut self, class: &Class, name: StrId, entered: Totals) {
        let since = |get: fn(&Totals) -> i64| get(&class.totals).wrapping_sub(get(&entered));
        let (launched, is_kernel) = (self.launched(name), class.is_kernel);
        launched.kernel_count += since(|t| t.count) * i64::from(is_kernel);
        let total = if is_kernel { &mut launched.kernel_ns } else { &mut launched.copy_ns };
        *total = total.saturating_add(since(|t| t.total_ns));
        launched.alone_ns = launched.alone_ns.saturating_add(since(|t| t.alone_ns));
        if let Some(times) = &mut launched.ns_by_class {
            let before = times.len();
            let ns = times.entry(class.index).or_default();
            *ns = ns.saturating_add(since(|t| t.inside_ns));
            let added = times.len() - before;
            self.room = self.room.saturating_sub(added);
        }
    }

    /// Puts a class inside other ranges. One that changes places is left and entered again.
    fn enter(&mut self, class: &mut Class, names: &Names) {
        let (mut entered, mut new) = (std::mem::take(&mut class.entered), &names[..]);
        entered.retain(|&(name, totals)| {
            let stays = new.first() == Some(&name);
            match stays {
                true => new = &new[1..],
                false => self.leave(class, name, totals),
            }
            stays
        });
        entered.extend(new.iter().map(|&name| (name, class.totals)));
        (class.entered, class.names) = (entered, names.clone());
    }
}

impl RangeScan {
    pub fn new(trace: &Trace, by_class: bool) -> Self {
        let room = if by_class { MOST_TIMES / trace.ranks().len().max(1) } else { 0 };
        let tally = Tally { room, ..Tally::default() };
        RangeScan { classes: Vec::new(), tally, window: trace.window(), by_class }
    }

    pub fn finish(mut self) -> RangeWork {
        for mut class in self.classes {
            self.tally.enter(&mut class, &Names::default());
        }
        self.tally.found
    }
}

impl Subscriber for RangeScan {
    #[inline(always)]
    fn add(&mut self, &Launch { work, ranges: ref names, class, alone, .. }: &Launch) {
        if names.is_empty() {
            return;
        }
        let total_ns = work.end_ns - work.start_ns;
        let index = if self.by_class { class } else { work.is_kernel.into() };
        let class = grown(&mut self.classes, index as usize);
        if !Rc::ptr_eq(&class.names, names) {
            if class.entered.is_empty() {
                (class.is_kernel, class.index) = (work.is_kernel, index);
                self.tally.found.classes.insert(index, *work);
            }
            self.tally.enter(class, names);
        }
        let inside_ns =
            work.end_ns.min(self.window.end_ns) - work.start_ns.max(self.window.start_ns);
        let totals = &mut class.totals;
        totals.count += 1;
        totals.total_ns = totals.total_ns.wrapping_add(total_ns);
        totals.inside_ns = totals.inside_ns.wrapping_add(inside_ns);
        match alone {
            true => totals.alone_ns = totals.alone_ns.wrapping_add(total_ns),
            false => names.iter().for_each(|&name| self.tally.launched(name).add_overlapping(work)),
        }
    }
}

/// A row for each range name, with its statistics on the host.
pub fn range_times(trace: &Trace) -> Result<Frame> {
    let read = || summary::by_name(trace, ranges::TABLE, ranges::col::name);
    Ok(Frame::clone(&*trace.cached("range times", read)?))
}

/// A row for each range name: its statistics on the host, and the GPU work that it launched.
pub fn range_summary(trace: &Trace) -> Result<Frame> {
    let ranks = pass::ranks(trace)?;
    let mut frame = range_times(trace)?;
    // A trace with no GPU timeline does not show that a range launched nothing.
    let any_work = [kernels::TABLE, copies::TABLE]
        .iter()
        .any(|table| trace.scan(table, &[]).window(Window::ALL).most_rows() > 0);
    let total = |name: StrId, get: fn(&Launched) -> i64| {
        let each = ranks.iter().filter_map(|rank| rank.ranges.by_range.get(name));
        any_work.then(|| each.map(get).fold(0, i64::saturating_add))
    };
    let names = frame.column::<StrId>("name");
    let work = Frame::of(&names)
        .cells("gpu_ns", |&name| total(name, Launched::busy_ns))
        .cells("kernel_count", |&name| total(name, |launched| launched.kernel_count))
        .cells("kernel_ns", |&name| total(name, |launched| launched.kernel_ns))
        .cells("copy_ns", |&name| total(name, |launched| launched.copy_ns));
    frame.columns.extend(work.done().columns);
    Ok(frame)
}
