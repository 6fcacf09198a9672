//! Reports on a run once its processes are gone. The run gets a line in the history, and its owner
//! can get a summary and a notice of a kill for memory.

use super::Stop;
use crate::{
    LocalJob,
    cgroup::{Limits, Usage},
    gate::LockedJob,
    history::{self, Line},
    memory::{
        kills::{Killed, Kills},
        limit, samples,
    },
    process_limit,
    store::Record,
    sys::{background::Background, process, syslog},
};

#[derive(Default)]
pub struct Outcome {
    /// Lines for the job's output: one if the kernel has killed any of its processes for memory, and
    /// one if the job has met its limit on processes.
    pub notice: Vec<String>,
    /// The run's figures, if `job_summary` asks for them in the job's output.
    pub summary: Option<Line>,
    pub usage: Usage,
    pub record: Option<Record>,
    /// The child process that is adding the run to the history.
    pub(super) history_writer: Option<Background>,
}

/// Reads the job's counters and reports them. Errors are only logged, because the job has to end
/// anyway. `seen` is the job as it was before its end began, when it still had its ticket.
pub(super) fn report(stop: &Stop, locked: &LockedJob, seen: &LocalJob) -> Outcome {
    let job = &locked.job;
    // A cgroup with neither record nor ticket was made by the mom, for a job that never ran.
    if job.record.is_none() && seen.ticket.is_none() {
        return Outcome::default();
    }
    let warn = |error: &anyhow::Error| syslog::warning(&format!("job {}: {error:#}", job.id));
    let usage = job.read_usage().inspect_err(warn).unwrap_or_default();
    let (record, uptime) = (job.record.as_ref(), process::uptime());
    let kills = record.and_then(|record| Kills::read(&job.id, record, usage.memory));
    let mut run = Line {
        host: stop.node.host.as_str().into(),
        reaped: stop.has_no_epilogue,
        cpu_seconds: usage.cpu_time.map(|time| time.as_millis() as f64 / 1000.0),
        memory_peak: usage.memory.peak,
        memory_peak_without_cache: samples::peak_without_cache(record, usage.memory, uptime),
        swap_peak: usage.memory.swap_peak,
        oom_kills: usage.memory.oom_kills.or(kills
            .as_ref()
            .map(|kills| kills.count)
            .filter(|&count| count > 0)),
        ..Line::default()
    };
    let processes = job.read_process_limit().inspect_err(warn).ok().flatten();
    run.max_processes = processes.map(|limit| limit.max);
    run.refused_processes = processes.and_then(|limit| limit.refused);
    run.memory_left = usage.memory.shared;
    // The record has the limits that we set ourselves. For any other job, the kernel is asked.
    let limits = match record {
        Some(record)
            if record.placement.cgroup.is_some()
                && !record.run.made_by_mom
                && !record.run.was_already_running =>
        {
            record.limits()
        }
        _ => job.read_limits().inspect_err(warn).unwrap_or_default(),
    };
    describe(&mut run, job, limits);
    set_times(&mut run, record, stop.moms_walltime, process::now(), uptime);
    let append = || {
        history::writer::append(stop.node, &run, seen.uid())
            .inspect_err(warn)
            .ok()
    };
    let history_writer = stop.node.settings.history.then(append).flatten();

    let notice = kills.zip(record).map(|(kills, record)| {
        let capacity = (stop.node.store.machine())
            .and_then(|machine| limit::for_all_jobs(&machine, stop.node.settings.memory()));
        let killed = Killed {
            id: &job.id,
            record,
            kills: &kills,
            usage: usage.memory,
            at_least: run.memory_peak_without_cache,
            capacity: capacity.ok(),
        };
        let line = stop.node.mom.explain_kill(&killed);
        syslog::warning(&line);
        let _ = locked.add_oom_kills(kills.count).inspect_err(warn);
        format!("cpusetctl: {line}")
    });
    let refusal = processes.and_then(|limit| process_limit::explain(&job.id, &run.host, limit));
    let refusal = refusal.inspect(|line| syslog::warning(line));
    let refusal = refusal.map(|line| format!("cpusetctl: {line}"));
    let notice = notice.into_iter().chain(refusal).collect();
    let has_summary = record.and_then(|record| record.run.has_summary);
    let has_summary =
        has_summary.unwrap_or(stop.node.settings.job_summary) && !job.is_recorded_as_unconfined();
    Outcome {
        notice,
        summary: has_summary.then_some(run),
        usage,
        record: record.cloned(),
        history_writer,
    }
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
    run.gpus = record.placement.gpus.clone();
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
