//! Reports on a run once its processes are gone. The run gets a line in the history, and its owner
//! can get a summary and a notice of a kill for memory.

use super::Stop;
use crate::{
    LocalJob,
    cgroup::Usage,
    gate::LockedJob,
    history::{self, Line, measure},
    memory::{
        kills::{Killed, Kills},
        limit,
    },
    process_limit,
    store::Record,
    sys::{background::Background, syslog},
};

#[derive(Default)]
pub struct Outcome {
    /// Lines for the job's output: one if the kernel has killed any of its processes for memory, and
    /// one if the job has met its limit on processes.
    pub notice: Vec<String>,
    /// The run's figures. `None` if the job wasn't here.
    pub line: Option<Line>,
    /// `job_summary` asks for those figures in the job's output.
    has_summary: bool,
    pub usage: Usage,
    pub record: Option<Record>,
    /// How many of the job's processes the kernel has killed for memory.
    pub(super) oom_kills: u64,
    /// The child process that is adding the run to the history.
    pub(super) history_writer: Option<Background>,
}

impl Outcome {
    /// The run's figures, if they belong in the job's output.
    pub fn summary(&self) -> Option<&Line> {
        self.line.as_ref().filter(|_| self.has_summary)
    }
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
    let record = job.record.as_ref();
    let kills = record.and_then(|record| Kills::read(&job.id, record, usage.memory));
    let mut run = measure::line(stop.node, job, usage, &stop.moms_account);
    run.reaped = stop.has_no_epilogue;
    let counted_kills = kills.as_ref().map(|kills| kills.count);
    run.oom_kills = run.oom_kills.or(counted_kills.filter(|&count| count > 0));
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
        format!("cpusetctl: {line}")
    });
    let refusal = process_limit::explain(&run).map(|words| format!("job {}: {words}", job.id));
    let refusal = refusal.inspect(|line| syslog::warning(line));
    let refusal = refusal.map(|line| format!("cpusetctl: {line}"));
    let notice = notice.into_iter().chain(refusal).collect();
    let has_summary = record.and_then(|record| record.run.has_summary);
    let has_summary =
        has_summary.unwrap_or(stop.node.settings.job_summary) && !job.is_recorded_as_unconfined();
    Outcome {
        notice,
        line: Some(run),
        has_summary,
        usage,
        record: record.cloned(),
        oom_kills: counted_kills.unwrap_or(0),
        history_writer,
    }
}
