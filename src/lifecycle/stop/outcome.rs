//! What a run comes to, once its processes are gone.

use crate::{
    lifecycle::{Habits, gate::LockedJob, memory::kills::Kills},
    sys::syslog,
};

#[derive(Default)]
pub struct Outcome {
    /// Lines for the job's output.
    pub for_owner: Vec<String>,
}

/// The job ends whether or not any of this works.
pub(super) fn report(locked: &LockedJob, habits: Habits) -> Outcome {
    let (job, mut outcome) = (&locked.job, Outcome::default());
    let Some(record) = &job.record else {
        return outcome;
    };
    let warn = |error: &anyhow::Error| syslog::warning(&format!("job {}: {error:#}", job.id));
    let usage = job
        .read_memory_usage()
        .inspect_err(warn)
        .unwrap_or_default();
    if let Some(kills) = Kills::read(record, usage).filter(|kills| kills.count > 0) {
        let line = kills.explain(&job.id, record, usage, habits.memory_option);
        syslog::warning(&line);
        let _ = locked.add_oom_kills(kills.count).inspect_err(warn);
        outcome.for_owner.push(format!("cpusetctl: {line}"));
    }
    outcome
}
