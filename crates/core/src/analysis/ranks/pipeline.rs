//! Pipelines, which are GPUs that sends and receives join, and the time that each stage stands.

use super::{Job, job};
use crate::model::Collective;
use crate::{Frame, Result, Trace};

/// Each pipeline's GPUs, in the order of their ranks, which is taken as that of the stages.
pub(super) fn pipelines(job: &Job) -> Vec<Vec<usize>> {
    let mut neighbours = vec![Vec::new(); job.gpus.len()];
    for group in job.groups.iter().filter(|group| group.is_point_to_point()) {
        neighbours[group.gpus[0]].push(group.gpus[1]);
        neighbours[group.gpus[1]].push(group.gpus[0]);
    }
    let mut all = Vec::new();
    for first in 0..neighbours.len() {
        let (mut gpus, mut next) = (Vec::new(), vec![first]);
        while let Some(gpu) = next.pop() {
            gpus.extend((!neighbours[gpu].is_empty()).then_some(gpu));
            next.append(&mut neighbours[gpu]);
        }
        gpus.sort_unstable();
        all.extend((!gpus.is_empty()).then_some(gpus));
    }
    all
}

/// A row for each GPU of a pipeline, over its steady state.
pub fn pipeline_stages(trace: &Trace) -> Result<Frame> {
    let job = job(trace)?;
    let mut rows = Vec::new();
    for (stage, &gpu) in pipelines(&job).iter().flat_map(|gpus| (0i64..).zip(gpus)) {
        let member = &job.gpus[gpu];
        let any_steady = member.all().iter().any(|one| one.steady);
        let steady = |one: &&Collective| one.steady || !any_steady;
        // From each collective's start to the next's.
        let (mut span_ns, mut compute_ns) = (0i64, 0i64);
        for pair in member.all().windows(2).filter(|pair| pair.iter().all(|one| steady(&one))) {
            span_ns += pair[1].start_ns - pair[0].start_ns;
            compute_ns += pair[1].compute_before_ns - pair[0].compute_before_ns;
        }
        span_ns += member.all().iter().rfind(steady).map_or(0, Collective::length_ns);
        let transfers =
            member.all().iter().filter(steady).filter(|one| one.kind.is_point_to_point());
        let bubble_ns: i64 = transfers.map(|one| one.exposed_ns).sum();
        rows.push((stage, member.rank, span_ns, compute_ns, bubble_ns));
    }
    Ok(Frame::of(&rows)
        .cells("stage", |row| row.0)
        .cells("rank", |row| row.1)
        .cells("span_ns", |row| row.2)
        .cells("compute_ns", |row| row.3)
        .cells("bubble_ns", |row| row.4)
        .done())
}
