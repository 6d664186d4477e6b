//! Tells the files of one run from those of another, and notices the ranks that are absent.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gpuscope_format::word;

use super::file_name::{HOST_WORDS, PROCESS_WORDS};
use super::part::Part;
use super::process::{Process, agree, differ, gap_ns};
use crate::diagnostics::{Diagnostic, Diagnostics};
use crate::{Error, Result, Strings};

/// Processes that ran together overlap in time, to within the error of their hosts' clocks.
const CLOCK_ERROR_NS: i64 = 1_000_000_000;
/// Files that state different ranks are one job, unless they lie further apart than this.
const UNSET_CLOCK_ERROR_NS: i64 = 600 * CLOCK_ERROR_NS;
const MOST_LISTED: usize = 16;

/// It depends on the files that are opened together, so a stored one does not count.
pub const RANKS_MISSING: &str = "ranks-missing";

/// The path that a file was recorded to: `trace.bin` for `trace.bin.parts/host-7.bin`.
fn recording(path: &Path) -> PathBuf {
    let folder = path.parent().filter(|folder| folder.extension() == Some("parts".as_ref()));
    folder.map_or(path.into(), |folder| folder.with_extension(""))
}

/// Whether something shows that two processes did not run as one job.
fn from_different_runs(a: &Process, b: &Process, parts: &[Part]) -> bool {
    let (path_a, path_b) = (&parts[a.part].path, &parts[b.part].path);
    // A timeline, a snapshot and a sensors-only recording are views that may be taken apart.
    let same_kind = match (a.has_gpu_work(), b.has_gpu_work()) {
        (false, false) => a.native && b.native || a.snapshot && b.snapshot,
        (true, true) => true,
        _ => a.native && b.native && recording(path_a) == recording(path_b),
    };
    if !same_kind || a.part == b.part || agree(a.run_id, b.run_id) {
        return false;
    }
    if differ(a.world_size, b.world_size) {
        return true;
    }
    let gap = gap_ns(a.lifetime, b.lifetime);
    let apart = |by_ns| gap.is_some_and(|gap| gap > by_ns);
    let other_rank = differ(a.stated(), b.stated());
    if a.native && b.native {
        return if a.has_pid_of(b) && !differ(a.command, b.command) {
            false
        } else if other_rank {
            let error_ns =
                if agree(a.host, b.host) { CLOCK_ERROR_NS } else { UNSET_CLOCK_ERROR_NS };
            apart(if differ(a.run_id, b.run_id) && agree(a.host, b.host) { 0 } else { error_ns })
        } else if a.run_id != b.run_id || agree(a.declared, b.declared) && differ(a.host, b.host) {
            true
        } else if recording(path_a) == recording(path_b) {
            // A job's processes may follow each other, but its first one takes the path.
            let later = if a.lifetime < b.lifetime { path_b } else { path_a };
            apart(0) && recording(later) == *later
        } else {
            // On one host, only `%p` in the path gives the processes of a job files of their own.
            let has_pid = |process: &Process| {
                process.name.numbers.iter().any(|&(_, number)| Some(number) == process.pid)
            };
            let alike = agree(a.host, b.host) && a.declared == b.declared;
            apart(0) || alike && !(has_pid(a) && has_pid(b))
        };
    }
    let local_ranks = a.declared.is_none() && a.name.differs_in(&b.name, HOST_WORDS);
    if other_rank || a.name.differs_in(&b.name, PROCESS_WORDS) {
        apart(UNSET_CLOCK_ERROR_NS) && !differ(a.host, b.host)
    } else if agree(a.stated(), b.stated()) && !local_ranks {
        differ(a.pid, b.pid) || differ(a.host, b.host) || a.snapshot
    } else if gap.is_some() {
        apart(CLOCK_ERROR_NS) && !a.has_pid_of(b)
    } else {
        // JAX gives no time of day. It names each file after its host, in a folder for each capture.
        let is_capture =
            |path: &Path| path.ancestors().nth(2).is_some_and(|up| up.ends_with("plugins/profile"));
        is_capture(path_a) && is_capture(path_b) && path_a.parent() != path_b.parent()
    }
}

/// Leaves out the `.parts` of other runs. Any other mixture of runs is an error.
pub fn keep_one_run(
    processes: &mut Vec<&Process>,
    parts: &[Part],
    folder: &Path,
    notes: &mut Diagnostics,
) -> Result<()> {
    let mut by_file = processes.clone();
    by_file.retain(|process| process.events > 0);
    by_file.sort_by_key(|process| process.part);
    let mut files: Vec<_> = by_file.chunk_by(|a, b| a.part == b.part).collect();
    files.sort_by_key(|file| (file[0].stated(), file[0].lifetime));
    let mut runs: Vec<Vec<&Process>> = Vec::new();
    for file in files {
        let fits = |run: &&mut Vec<&Process>| {
            !run.iter().any(|a| file.iter().any(|b| from_different_runs(a, b, parts)))
        };
        let likeness = |run: &&mut Vec<&Process>| {
            let (a, b) = (run[0], file[0]);
            let gap = gap_ns(a.lifetime, b.lifetime).map(|gap| -gap.max(0));
            let same_folder =
                recording(&parts[a.part].path).parent() == recording(&parts[b.part].path).parent();
            (agree(a.run_id, b.run_id), gap, a.command == b.command, same_folder, a.host == b.host)
        };
        match runs.iter_mut().filter(fits).max_by_key(likeness) {
            Some(run) => run.extend(file),
            None => runs.push(file.to_vec()),
        }
    }
    if runs.len() < 2 {
        return Ok(());
    }

    runs.sort_by_key(|run| run[0].lifetime);
    let is_extra = |process: &&Process| {
        let (path, first) = (&parts[process.part].path, recording(&parts[process.part].path));
        first != *path && parts.iter().any(|part| part.path == first)
    };
    let (others, own): (Vec<_>, Vec<_>) = runs.iter().partition(|run| run.iter().all(is_extra));
    let [own] = own[..] else {
        let list = runs.iter().zip(1..).map(|(run, n)| format!("Run {n}{}", describe(run)));
        let cause = format!(
            "the files are from {} different runs. {}. Name the files of one run, or compare two with `gpuscope diff`",
            runs.len(),
            list.take(MOST_LISTED).collect::<Vec<_>>().join(". ")
        );
        return Err(Error::read(if folder == "" { Path::new(".") } else { folder }, cause));
    };
    for run in others {
        let message = format!(
            "the files of another run were left out{}. This run{}",
            describe(run),
            describe(own)
        );
        notes.add(Diagnostic::new(word::WARNING, None, "other-run", message), 1);
        processes.retain(|process| run.iter().all(|other| other.part != process.part));
    }
    Ok(())
}

/// When a run began, and its files.
fn describe(run: &[&Process]) -> String {
    let began = run.iter().filter_map(|process| process.lifetime).min();
    let began = began.and_then(|span| jiff::Timestamp::from_nanosecond(span.0.into()).ok());
    let began = began.map(|time| time.strftime(" (%Y-%m-%d %H:%M:%S UTC)").to_string());
    let mut names: Vec<_> = run.iter().map(|process| process.name.text.clone()).collect();
    names.dedup();
    if names.len() > MOST_LISTED {
        let more = names.split_off(MOST_LISTED).len();
        names.push(format!("and {more} more"));
    }
    format!("{}: {}", began.unwrap_or_default(), names.join(", "))
}

/// Says so if the job had more ranks than the files hold.
pub fn note_missing_ranks(processes: &[&Process], strings: &Strings, notes: &mut Diagnostics) {
    let ranks: BTreeSet<i64> = processes.iter().filter_map(|process| process.declared).collect();
    let recorded = || processes.iter().filter(|p| p.native && p.declared.is_some());
    let exact = processes.iter().filter_map(|process| process.world_size).max();
    let (size, bound) = exact.map(|size| (size, "")).unwrap_or_else(|| {
        // With no `world_size`, the highest rank shows that there were others, as NCCL's kernels do.
        let highest = recorded().filter_map(|process| process.declared).max();
        let has_peer = |_: &i64| {
            strings.iter().any(|name| name.contains("ncclDevKernel") || name.contains("ncclKernel"))
        };
        let least =
            highest.filter(|&rank| rank > 0).or_else(|| highest.filter(has_peer).map(|_| 1));
        (least.map_or(0, |rank| rank.saturating_add(1)), "at least ")
    });
    if (1..size).contains(&(ranks.len() as i64)) {
        // Other profilers are often run on one rank alone.
        let (severity, advice) = match recorded().next() {
            Some(_) => (word::WARNING, ". If the recording was copied, copy its .parts folder too"),
            None => (word::INFO, ""),
        };
        let message = format!("the trace holds {} of {bound}{size} ranks{advice}", ranks.len());
        notes.add(Diagnostic::new(severity, None, RANKS_MISSING, message), 1);
    }
}
