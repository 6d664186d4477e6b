//! Which GPU began the waits, step by step.
//!
//! A GPU's own time is all but its exposed communication. One that comes late only because it
//! waited in another group took no more own time than its peers. So a GPU is late by the own time
//! that it took beyond its group's median in a step, as far as others really waited for it.
//! That excess shows in each of its groups, and only the greatest counts.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpuscope_format::StrId;

use super::matching::Group;
use super::{Job, job, pipeline};
use crate::analysis::pass;
use crate::model::Collective;
use crate::{Frame, Result, Trace};

/// How much more a GPU took than the median of a group.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Excess {
    own_ns: i64,
    compute_ns: i64,
    /// The median GPU.
    peer: usize,
}

/// One GPU's part in a step.
#[derive(Clone, Copy, Default)]
struct Share {
    count: i64,
    wait_ns: i64,
    /// How much longer than it the others waited.
    kept_ns: i64,
    /// The most of that at one collective, and that one's name.
    worst: Option<(i64, StrId)>,
    excess: Excess,
}

impl Share {
    fn late_ns(&self) -> i64 {
        self.excess.own_ns.min(self.kept_ns)
    }
}

#[derive(Clone, Copy)]
struct Step {
    start_ns: i64,
    end_ns: i64,
    warmup: bool,
}

struct Lateness {
    steps: Vec<Step>,
    /// By step and GPU. The time between steps has negative numbers.
    shares: BTreeMap<(i64, usize), Share>,
}

impl Job {
    /// When a collective of this GPU ended, on the reference's clock.
    fn end_ns(&self, gpu: usize, one: &Collective) -> i64 {
        one.end_ns.saturating_sub(self.offset_ns(gpu))
    }
}

impl Lateness {
    /// The steps are the reference's. If it has none, or with `by_collective`, each of its
    /// collectives ends one.
    fn of(trace: &Trace, job: &Job, by_collective: bool) -> Result<Lateness> {
        let mut steps = Vec::new();
        if let Some(member) = job.gpus.get(job.reference) {
            let found = pass::of_rank(trace, member.rank)?;
            let gpu = found.gpus.iter().find(|gpu| gpu.device == member.device && !by_collective);
            let rows = gpu.map_or_else(Vec::new, |gpu| gpu.steps.rows(&found.steps));
            steps.extend(rows.iter().map(|row| Step {
                start_ns: row.start_ns,
                end_ns: row.end_ns,
                warmup: !row.step.is_steady(),
            }));
            if steps.is_empty() {
                let matched = member.all().iter().zip(&job.waits_ns[job.reference]);
                let mut ends: Vec<_> =
                    matched.filter(|pair| pair.1.is_some()).map(|pair| pair.0).collect();
                ends.sort_by_key(|one| one.end_ns);
                let mut start_ns = member.all()[0].start_ns;
                for &Collective { end_ns, steady, .. } in ends {
                    steps.push(Step { start_ns, end_ns, warmup: !steady });
                    start_ns = end_ns;
                }
            }
        }
        let mut found = Lateness { steps, shares: BTreeMap::new() };
        let mut has_peers = vec![false; job.gpus.len()];
        let stages = pipeline::pipelines(job);
        let mut pipeline_of = vec![None; job.gpus.len()];
        for (index, gpus) in stages.iter().enumerate() {
            gpus.iter().for_each(|&gpu| pipeline_of[gpu] = Some(index));
        }
        for group in job.groups.iter().filter(|group| !group.is_point_to_point()) {
            if group.gpus.iter().any(|&gpu| pipeline_of[gpu] != pipeline_of[group.gpus[0]]) {
                group.gpus.iter().for_each(|&gpu| has_peers[gpu] = true);
            }
        }
        for (group, &noise_ns) in job.groups.iter().zip(&job.clocks.noise_ns) {
            // Stages wait for each other by design, so they are compared only for want of peers.
            let counts =
                !group.is_point_to_point() || !group.gpus.iter().any(|&gpu| has_peers[gpu]);
            found.add_group(job, group, counts.then_some(noise_ns));
        }
        for gpus in stages.iter().filter(|gpus| !gpus.iter().any(|&gpu| has_peers[gpu])) {
            found.add_pipeline(job, gpus);
        }
        // A GPU's times are no finer than those of the roughest of its groups.
        let mut floors_ns = vec![0; job.gpus.len()];
        let noisy = job.groups.iter().zip(&job.clocks.noise_ns);
        for (group, &noise_ns) in noisy.filter(|pair| !pair.0.is_point_to_point()) {
            group.gpus.iter().for_each(|&gpu| floors_ns[gpu] = noise_ns.max(floors_ns[gpu]));
        }
        for (&(_, gpu), share) in &mut found.shares {
            if share.late_ns() <= floors_ns[gpu] {
                share.excess = Excess::default();
            }
        }
        Ok(found)
    }

    fn step_at(&self, end_ns: i64) -> i64 {
        let at = self.steps.partition_point(|step| step.end_ns < end_ns);
        let inside = self.steps.get(at).is_some_and(|step| step.start_ns < end_ns);
        if inside { at as i64 } else { -1 - at as i64 }
    }

    /// Waits are held against a member only with a `noise_ns`, and beyond it.
    fn add_group(&mut self, job: &Job, group: &Group, noise_ns: Option<i64>) {
        let first = group.gpus[0];
        let step = |at: u32| self.step_at(job.end_ns(first, job.gpus[first].get(at)));
        let rows: Vec<_> = group.rows().map(|row| (step(row[0]), row)).collect();
        // Before the first collective, own time counts from a common moment: that one's end.
        let origin = |one: &Collective| (one.end_ns, 0);
        let mut before: Vec<(i64, i64)> = group.parts(&job.gpus, rows[0].1).map(origin).collect();
        for run in rows.chunk_by(|a, b| a.0 == b.0) {
            let (step, last) = run[run.len() - 1];
            let mut shares = vec![Share::default(); group.gpus.len()];
            for &(_, row) in run {
                let members = job.members(group, row);
                let most_ns = members.clone().map(|(.., wait_ns)| wait_ns).max().unwrap_or(0);
                for (share, (_, one, wait_ns)) in shares.iter_mut().zip(members) {
                    share.wait_ns += wait_ns;
                    let kept_ns = most_ns - wait_ns;
                    if noise_ns.is_some_and(|noise_ns| kept_ns > noise_ns) {
                        share.kept_ns += kept_ns;
                        share.worst = share.worst.max(Some((kept_ns, one.name)));
                    }
                }
            }
            let mut taken = Vec::new();
            let members = job.members(group, last).zip(&mut before);
            for (((gpu, one, _), before), new) in members.zip(&shares) {
                let share = self.shares.entry((step, gpu)).or_default();
                share.count += run.len() as i64;
                share.wait_ns += new.wait_ns;
                share.kept_ns += new.kept_ns;
                share.worst = share.worst.max(new.worst);
                let compute_ns = one.compute_before_ns - before.1;
                let own_ns = one.own_ns().saturating_sub(before.0);
                taken.push((own_ns, compute_ns, gpu, new.kept_ns > 0));
                *before = (one.own_ns(), one.compute_before_ns);
            }
            if !group.is_point_to_point() {
                self.compare(step, taken);
            }
        }
    }

    /// Compares a pipeline's stages, each from its last transfer of one step to that of the next.
    fn add_pipeline(&mut self, job: &Job, gpus: &[usize]) {
        let mut by_step: BTreeMap<i64, Vec<_>> = BTreeMap::new();
        for &gpu in gpus {
            let step = |one: &Collective| self.step_at(job.end_ns(gpu, one));
            let runs = job.gpus[gpu].all().chunk_by(|a, b| step(a) == step(b));
            let lasts: Vec<&Collective> = runs.filter_map(|run| run.last()).collect();
            for pair in lasts.windows(2) {
                let own_ns = pair[1].own_ns().saturating_sub(pair[0].own_ns());
                let compute_ns = pair[1].compute_before_ns - pair[0].compute_before_ns;
                by_step.entry(step(pair[1])).or_default().push((own_ns, compute_ns, gpu, true));
            }
        }
        for (step, taken) in by_step.into_iter().filter(|(_, taken)| taken.len() == gpus.len()) {
            self.compare(step, taken);
        }
    }

    /// Takes each GPU's own time and compute, and whether anyone waited for it.
    fn compare(&mut self, step: i64, mut taken: Vec<(i64, i64, usize, bool)>) {
        taken.sort_unstable();
        let (usual_ns, usual_compute_ns, peer, _) = taken[(taken.len() - 1) / 2];
        if let Some(&(own_ns, compute_ns, gpu, _)) = taken.iter().rfind(|one| one.3)
            && let Some(share) = self.shares.get_mut(&(step, gpu))
        {
            let (own_ns, compute_ns) =
                (own_ns.saturating_sub(usual_ns), compute_ns - usual_compute_ns);
            share.excess = share.excess.max(Excess { own_ns, compute_ns, peer });
        }
    }

    /// Each step that has collectives, with its GPUs' shares.
    fn by_step(&self) -> impl Iterator<Item = (i64, Step, Vec<(usize, Share)>)> {
        (0..).zip(&self.steps).filter_map(|(index, &step)| {
            let shares = self.shares.range((index, 0)..(index + 1, 0));
            let shares: Vec<_> = shares.map(|(key, &share)| (key.1, share)).collect();
            (!shares.is_empty()).then_some((index, step, shares))
        })
    }
}

fn lateness(trace: &Trace, job: &Job, by_collective: bool) -> Result<Arc<Lateness>> {
    if job.groups.is_empty() {
        let how = "Record two or more ranks of a job that uses NCCL, and load them together.";
        return Err(trace.missing("collectives that several GPUs share", how));
    }
    trace.memo(&format!("lateness {by_collective}"), || Lateness::of(trace, job, by_collective))
}

/// A row for each step, with the GPU that was latest in it, if any was late.
pub fn stragglers(trace: &Trace, by_collective: bool) -> Result<Frame> {
    let job = job(trace)?;
    let mut rows = Vec::new();
    for (index, step, shares) in lateness(trace, &job, by_collective)?.by_step() {
        let waited: f64 = shares.iter().map(|(_, share)| share.wait_ns as f64).sum();
        let count = shares.iter().map(|(_, share)| share.count).max();
        let late = shares.iter().filter(|(_, share)| share.late_ns() > 0);
        let latest = late.max_by_key(|(_, share)| share.late_ns()).copied();
        rows.push((index, step, latest, waited / shares.len() as f64, count));
    }
    Ok(Frame::of(&rows)
        .cells("step", |row| row.0)
        .cells("start_ns", |row| row.1.start_ns)
        .cells("end_ns", |row| row.1.end_ns)
        .cells("late_rank", |row| row.2.map(|(gpu, _)| job.gpus[gpu].rank))
        .cells("late_device", |row| row.2.and_then(|(gpu, _)| job.gpus[gpu].device))
        .cells("late_ns", |row| row.2.map_or(0, |(_, share)| share.late_ns()))
        .cells("late_compute_ns", |row| {
            row.2.map_or(0, |(_, share)| share.excess.compute_ns.clamp(0, share.late_ns()))
        })
        .cells("peer_rank", |row| row.2.map(|(_, share)| job.gpus[share.excess.peer].rank))
        .cells("peer_device", |row| row.2.and_then(|(_, share)| job.gpus[share.excess.peer].device))
        .cells("mean_wait_ns", |row| row.3)
        .cells("collective_count", |row| row.4)
        .cells("name", |row| row.2.and_then(|(_, share)| share.worst).map(|worst| worst.1))
        .cells("warmup", |row| row.1.warmup)
        .done())
}

/// A row for each step and rank.
pub fn rank_steps(trace: &Trace) -> Result<Frame> {
    let job = job(trace)?;
    let mut rows = Vec::new();
    for (index, step, shares) in lateness(trace, &job, false)?.by_step() {
        for own in shares.chunk_by(|a, b| job.gpus[a.0].rank == job.gpus[b.0].rank) {
            let sum = |get: fn(&Share) -> i64| own.iter().map(|(_, share)| get(share)).sum::<i64>();
            let rank = job.gpus[own[0].0].rank;
            rows.push((index, step, rank, sum(|share| share.wait_ns), sum(Share::late_ns)));
        }
    }
    Ok(Frame::of(&rows)
        .cells("step", |row| row.0)
        .cells("start_ns", |row| row.1.start_ns)
        .cells("end_ns", |row| row.1.end_ns)
        .cells("rank", |row| row.2)
        .cells("wait_ns", |row| row.3)
        .cells("late_ns", |row| row.4)
        .done())
}

#[derive(Default)]
struct Totals {
    gpu: usize,
    count: i64,
    wait_ns: i64,
    transfer_ns: i64,
    late_count: i64,
    late_ns: i64,
}

/// A row for each rank that shares collectives with others.
pub fn waits(trace: &Trace) -> Result<Frame> {
    let job = job(trace)?;
    let mut totals: BTreeMap<i64, Totals> = BTreeMap::new();
    for group in &job.groups {
        for row in group.rows() {
            let members = job.members(group, row);
            let last = members.clone().position(|(.., wait_ns)| wait_ns == 0);
            for (at, (gpu, one, wait_ns)) in members.enumerate() {
                let total = totals.entry(job.gpus[gpu].rank).or_default();
                total.gpu = gpu;
                total.count += 1;
                total.wait_ns = total.wait_ns.saturating_add(wait_ns);
                total.transfer_ns = total.transfer_ns.saturating_add(one.length_ns() - wait_ns);
                total.late_count += i64::from(Some(at) == last);
            }
        }
    }
    if !totals.is_empty() {
        for (&(_, gpu), share) in &lateness(trace, &job, false)?.shares {
            totals.entry(job.gpus[gpu].rank).or_default().late_ns += share.late_ns();
        }
    }
    let rows: Vec<_> = totals.into_iter().collect();
    let clock = |totals: &Totals| job.clocks.offsets[totals.gpu];
    Ok(Frame::of(&rows)
        .cells("rank", |row| row.0)
        .cells("collective_count", |row| row.1.count)
        .cells("wait_ns", |row| row.1.wait_ns)
        .cells("transfer_ns", |row| row.1.transfer_ns)
        .cells("late_count", |row| row.1.late_count)
        .cells("late_ns", |row| row.1.late_ns)
        .cells("clock_offset_ns", |row| clock(&row.1).map(|clock| clock.offset_ns))
        .cells("clock_error_ns", |row| clock(&row.1).map(|clock| clock.error_ns))
        .done())
}
