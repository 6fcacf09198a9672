//! What the mom runs as root after a job, on each of the job's nodes. It can come late, twice or
//! never.

use anyhow::Result;

use super::Torque;
use crate::{
    PbsNode,
    lifecycle::stop::{self, Cleanup, EndNotice, Stop},
    pbs::{JobId, MomHome},
    summary,
    sys::{
        process::{self, Pid, Process},
        syslog,
    },
};

/// `is_mom_certain` says that the mom is the hook's caller, and no guess. `session` is the job's,
/// which a sister isn't given. `used` is its `resources_used`. Returns
/// the lines for the job's output.
pub fn run(
    node: &PbsNode,
    mom: &Torque,
    is_mom_certain: bool,
    id: &JobId,
    session: Option<Pid>,
    used: &str,
) -> Result<Vec<String>> {
    let job = node.get(id)?;
    let started_by = job
        .record
        .as_ref()
        .and_then(|record| record.run.mom.as_ref());
    if is_mom_certain && started_by.is_some_and(|home| *home != mom.home.path) {
        syslog::info(&format!(
            "job {id}: the epilogue spared another mom's part of it"
        ));
        return Ok(Vec::new());
    }
    let notice = EndNotice {
        session,
        sent: time_of_call(&mom.home),
        run_count: None,
    };
    if stop::must_spare(notice, &job) {
        syslog::info(&format!(
            "job {id}: the epilogue of an earlier run spared the current one"
        ));
        return Ok(Vec::new());
    }
    let walltime = used
        .split(',')
        .find_map(|part| part.strip_prefix("walltime="));
    // A sister's figure is from its last poll.
    let walltime = walltime.filter(|_| session.is_some());
    let stop = Stop {
        moms_walltime: walltime.and_then(|used| node.real_walltime(used)),
        ..Stop::new(node)
    };
    let outcome = stop.end(&job, Cleanup::KeepMomsCgroup, mom.settings.start_deadline())?;
    Ok(outcome
        .summary
        .iter()
        .flat_map(summary::lines)
        .chain(outcome.notice)
        .collect())
}

/// When the daemon forked to run the epilogue. A site's own script can have taken long since.
fn time_of_call(mom: &MomHome) -> Option<u64> {
    let caller = mom
        .calling_child()
        .or_else(|| Process::find(process::own_pid()));
    caller.map(|process| process.started)
}
