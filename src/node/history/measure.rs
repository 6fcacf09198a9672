//! Makes a run's line of the history from its record and the kernel's counters.

use compact_str::CompactString;

use super::{
    self as history, Ending, Line,
    forecast::{Forecast, MomsUsage},
};
use crate::{
    LocalJob, Node,
    cgroup::{Limits, Usage},
    memory::{limit, samples},
    store::Record,
    sys::{process, syslog},
};

/// What only the mom can tell about a run, at its end.
#[derive(Clone, Debug, Default)]
pub struct MomsAccount {
    /// The seconds that the job has run. Only the mom of the job's first host counts them.
    pub walltime: Option<f64>,
    /// The job's exit status, and what it means under this mom. Only that host has it too.
    pub exit: Option<(i32, Ending)>,
    pub group: Option<CompactString>,
    pub used: MomsUsage,
}

/// The run's line, with its figures up to now. `usage` is what the caller has just read.
pub fn line(node: &Node, job: &LocalJob, usage: Usage, mom: &MomsAccount) -> Line {
    let (record, uptime, waits) = (job.record.as_ref(), process::uptime(), job.read_waits());
    // The record has the limits that we set ourselves. For any other job, the kernel is asked.
    let limits = match record {
        Some(record)
            if record.placement.cgroup.is_some()
                && !record.run.made_by_mom
                && !record.run.was_already_running =>
        {
            record.limits()
        }
        _ => (job.read_limits())
            .inspect_err(|error| syslog::warning(&format!("job {}: {error:#}", job.id)))
            .unwrap_or_default(),
    };
    let processes = job.read_process_limit().ok().flatten();
    let mut run = Line {
        host: node.host.as_str().into(),
        group: mom.group.clone(),
        exit_status: mom.exit.map(|(status, _)| status),
        ending: mom.exit.map(|(_, ending)| ending),
        cpu_seconds: usage.cpu_time.map(|time| time.as_millis() as f64 / 1000.0),
        memory_peak: usage.memory.peak,
        memory_peak_without_cache: samples::peak_without_cache(record, usage.memory, uptime),
        swap_peak: usage.memory.swap_peak,
        oom_kills: usage.memory.oom_kills,
        cpu_stall_seconds: waits.cpu,
        memory_stall_seconds: waits.memory,
        io_stall_seconds: waits.io,
        memory_limit_hits: waits.limit_hits.filter(|_| limits.memory.is_some()),
        remote_memory_share: record.and_then(|record| record.remote_share),
        max_processes: processes.map(|limit| limit.max),
        refused_processes: processes.and_then(|limit| limit.refused),
        memory_left: usage.memory.shared,
        ..Line::default()
    };
    describe(&mut run, job, limits);
    let forecast = record.and_then(|record| record.run.forecast.clone());
    run.forecast = forecast.map(|at_start| {
        Box::new(Forecast {
            used: mom.used,
            ..at_start
        })
    });
    set_times(&mut run, record, mom.walltime, process::now(), uptime);
    if let Some(usage) = record.and_then(|record| record.gpu_usage) {
        usage.describe(&mut run, false);
    }
    run
}

/// The same for a job that goes on.
pub fn so_far(node: &Node, job: &LocalJob, usage: Usage) -> Line {
    let mut run = line(node, job, usage, &MomsAccount::default());
    if let Some(usage) = job.record.as_ref().and_then(|record| record.gpu_usage) {
        usage.describe(&mut run, true);
    }
    run
}

/// Fills in whose job it was, what it asked for and what it got.
fn describe(run: &mut Line, job: &LocalJob, limits: Limits) {
    (run.version, run.id) = (history::VERSION, job.id.as_str().into());
    run.memory_limit = limits.memory.map(|limit| limit.bytes);
    if !limits.cpus.is_empty() {
        (run.cpus, run.mems) = (Some(limits.cpus), Some(limits.mems));
    }
    let Some(record) = &job.record else {
        return;
    };
    let description = &record.run.description;
    let known = |text: &str| (!text.is_empty()).then(|| text.into());
    (run.user, run.name, run.queue) = (
        known(&record.run.user),
        known(&description.name),
        known(&description.queue),
    );
    run.host = record.run.host.as_str().into();
    run.request = Some(description.request.clone()).filter(|request| !request.is_empty());
    (run.gpus, run.gpu_uuids) = (record.placement.gpus.clone(), record.gpu_uuids());
    (run.host_count, run.other_hosts) = (description.host_count, description.other_hosts.clone());
    // The record has the request from the job's start. If the limit is higher, an operator has raised
    // the request since. But a limit of `limit::FLOOR` can be a small request that was rounded up.
    let raised = record.placement.memory_limit.map(|limit| limit.bytes);
    let raised = raised.filter(|&bytes| bytes > limit::FLOOR).unwrap_or(0);
    run.memory_request = description.memory_request.map(|bytes| bytes.max(raised));
    run.extra_held_seconds = record.placement.extra_held_seconds;
    run.cpu_count = u32::try_from(record.cpu_count())
        .ok()
        .filter(|&count| count > 0 || record.placement.holds_no_cpus);
    run.run = Some(record.run.began);
}

/// Fills in the run's start, end and walltime. `moms` is the mom's walltime, if it has given one. `now`
/// is in seconds since 1970, and `uptime` in nanoseconds.
fn set_times(run: &mut Line, record: Option<&Record>, moms: Option<f64>, now: u64, uptime: u64) {
    let own = record.and_then(|record| match record.run.was_already_running {
        // The job was already running when its record was made, so the record's age is too short.
        true => Some(now.saturating_sub(record.run.started?) as f64),
        false => Some((uptime.saturating_sub(record.run.began) / 1_000_000) as f64 / 1000.0),
    });
    // After a restart from a checkpoint, the mom's walltime includes the earlier runs. So it is cut
    // to our own.
    let moms = moms.map(|moms| own.map_or(moms, |own| own.min(moms)));
    (run.walltime, run.walltime_is_checked) = (history::best_walltime(own, moms), moms.is_some());
    run.ended = now;
    let by_walltime = run
        .walltime
        .map(|seconds| now.saturating_sub(seconds as u64));
    run.started = record.and_then(|record| record.run.started).or(by_walltime);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_walltime_leaves_out_what_the_mom_does_and_is_never_the_age_of_a_late_record() {
        // The record is 6.5 s old, and the time is 1000.
        for (was_already_running, started, moms, walltime, start) in [
            (false, Some(994), None, Some(6.5), Some(994)),
            (false, Some(994), Some(6.0), Some(6.5), Some(994)),
            (false, Some(994), Some(3.0), Some(3.0), Some(994)),
            (false, Some(994), Some(90.0), Some(6.5), Some(994)),
            (true, None, Some(37.0), Some(37.0), Some(963)),
            (true, Some(963), None, Some(37.0), Some(963)),
            (true, None, None, None, None),
        ] {
            let mut record = Record::new("", None, "", 0);
            (record.run.was_already_running, record.run.started) = (was_already_running, started);
            let mut run = Line::default();
            set_times(&mut run, Some(&record), moms, 1000, 6_500_000_000);
            assert_eq!((run.seconds(), run.started), (walltime, start));
        }
    }
}
