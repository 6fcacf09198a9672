//! What a run comes to, once its processes are gone: a line in the history, and some for its owner.

use super::Stop;
use crate::{
    cgroup::{Limits, Usage},
    history::{self, Run, summary},
    lifecycle::{
        LocalJob,
        gate::LockedJob,
        history_writer,
        memory::{kills::Kills, samples},
    },
    store::Record,
    sys::{background::Background, process, syslog},
};

#[derive(Default)]
pub struct Outcome {
    /// For the job's output: that the kernel has killed processes of it for memory.
    pub notice: Option<String>,
    /// The lines that `job_summary` asks for.
    pub summary: Vec<String>,
    pub usage: Usage,
    pub memory_peak_without_cache: Option<u64>,
    /// The child that is adding the run to the history.
    pub(super) history_writer: Option<Background>,
}

/// The job ends whether or not any of this works. `seen` is the job before its end began.
pub(super) fn report(stop: &Stop, locked: &LockedJob, seen: &LocalJob) -> Outcome {
    let job = &locked.job;
    // Anything else is the mom's cgroup for a job that never ran.
    if job.record.is_none() && seen.ticket.is_none() {
        return Outcome::default();
    }
    let warn = |error: &anyhow::Error| syslog::warning(&format!("job {}: {error:#}", job.id));
    let usage = job.read_usage().inspect_err(warn).unwrap_or_default();
    let record = job.record.as_ref();
    let kills = record.and_then(|record| Kills::read(&job.id, record, usage.memory));
    let mut run = Run {
        host: stop.jobs.host.as_str().into(),
        reaped: stop.is_reaping,
        cpu_seconds: usage.cpu_time.map(|time| time.as_millis() as f64 / 1000.0),
        memory_peak: usage.memory.peak,
        memory_peak_without_cache: samples::peak_without_cache(record, usage.memory),
        oom_kills: usage.memory.oom_kills.or(kills
            .as_ref()
            .map(|kills| kills.count)
            .filter(|&count| count > 0)),
        ..Run::default()
    };
    let limits = match record {
        Some(record) if record.cgroup.is_some() && !record.made_by_mom && !record.is_late => {
            record.limits()
        }
        _ => job.read_limits().inspect_err(warn).unwrap_or_default(),
    };
    describe(&mut run, job, limits, process::now(), process::uptime());
    let append = || {
        history_writer::append(stop.jobs, stop.settings, &run, seen.uid())
            .inspect_err(warn)
            .ok()
    };
    let history_writer = stop.settings.history.then(append).flatten();

    let notice = kills.zip(record).map(|(kills, record)| {
        let option = stop.mom.habits().memory_option;
        let line = kills.explain(&job.id, record, usage.memory, option);
        syslog::warning(&line);
        let _ = locked.add_oom_kills(kills.count).inspect_err(warn);
        format!("cpusetctl: {line}")
    });
    let has_summary = record.and_then(|record| record.has_summary);
    let has_summary =
        has_summary.unwrap_or(stop.settings.job_summary) && !job.is_recorded_as_unconfined();
    Outcome {
        notice,
        summary: if has_summary {
            summary::lines(&run)
        } else {
            Vec::new()
        },
        usage,
        memory_peak_without_cache: run.memory_peak_without_cache,
        history_writer,
    }
}

fn describe(run: &mut Run, job: &LocalJob, limits: Limits, now: u64, uptime: u64) {
    (run.version, run.id, run.ended) = (history::VERSION, job.id.as_str().into(), now);
    run.memory_limit = limits.memory.map(|limit| limit.bytes);
    if !limits.cpus.is_empty() {
        (run.cpus, run.mems) = (Some(limits.cpus), Some(limits.mems));
    }
    let Some(record @ Record { description, .. }) = &job.record else {
        return;
    };
    let known = |text: &str| (!text.is_empty()).then(|| text.into());
    (run.user, run.name, run.queue) = (
        known(&record.user),
        known(&description.name),
        known(&description.queue),
    );
    run.host = record.host.as_str().into();
    run.request = Some(description.request.clone()).filter(|request| !request.is_empty());
    run.gpus = record.gpus.clone();
    run.memory_request = description.memory_request;
    run.cpu_count = u32::try_from(record.cpu_count())
        .ok()
        .filter(|&count| count > 0 || record.holds_no_cpus);
    let milliseconds = uptime.saturating_sub(record.run_started()) / 1_000_000;
    run.run = Some(record.run_started());
    run.started = Some(
        record
            .started
            .unwrap_or(now.saturating_sub(milliseconds / 1000)),
    );
    // A record that was made for a running job is younger than the job.
    run.walltime = (!record.is_late).then_some(milliseconds as f64 / 1000.0);
}
