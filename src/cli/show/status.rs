//! Tells from the server's description whether a job is waiting, is running or has ended.

use cpusetctl_pbs::{Flavor, Job, JobState, comment};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Queued,
    /// The job's last start has failed, and no later start is known to have succeeded.
    Refused,
    Starting,
    Running,
    Suspended,
    /// The job's run is over, and the server has yet to end or requeue the job.
    Exiting,
    Ended,
}

impl Status {
    /// Both servers show a job as running for as long as they keep trying to start it. `has_begun`
    /// says that a node has seen this run begin. Torque's server can learn that almost a minute
    /// later.
    pub fn of(job: &Job, has_begun: bool) -> Self {
        let is_refused = refusal(job).is_some();
        match job.state {
            JobState::Suspended => Self::Suspended,
            JobState::Finished => Self::Ended,
            _ if !job.is_on_nodes() && is_refused => Self::Refused,
            _ if !job.is_on_nodes() => Self::Queued,
            _ if is_refused && job.session.is_none() && !has_begun => Self::Refused,
            JobState::Exiting => Self::Exiting,
            _ if (job.is_being_retried || job.state == JobState::InTransit) && !has_begun => {
                Self::Starting
            }
            _ => Self::Running,
        }
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// If the job's start was refused, returns `HOST: CAUSE`. If the server has written over those
/// words, returns where to look for them.
pub fn refusal(job: &Job) -> Option<&str> {
    let text = job.comment.as_deref()?;
    // OpenPBS's server and Torque's pbs_sched write these words over any comment.
    let is_rejected = [
        "Execution server rejected request",
        "too many failed attempts to run",
    ]
    .iter()
    .any(|words| text.contains(words));
    // OpenPBS keeps the session of an earlier run, so a job that has no session has never begun.
    let has_never_begun =
        job.flavor == Flavor::OpenPbs && job.is_being_retried && job.session.is_none();
    // OpenPBS's server logs the cause that we give. Torque's logs only which node refused.
    let in_log = match job.flavor {
        Flavor::OpenPbs => "a node: on the server, tracejob tells which, and why",
        Flavor::Torque => {
            "a node: on the server, tracejob tells which; there, syslog or cpusetctl doctor tells why"
        }
    };
    comment::refusal(text).or((is_rejected || has_never_begun).then_some(in_log))
}

#[cfg(test)]
mod tests {
    use cpusetctl_pbs::test_job;

    use super::*;

    #[test]
    fn a_refusal_that_pbs_sched_wrote_over_is_traced_on_the_node() {
        let comment =
            "Not Running - PBS Error: Execution server rejected request MSG=cannot send job to mom";
        let job = test_job(&[("job_state", "Q"), ("comment", comment)]);
        assert!(refusal(&job).unwrap().contains("cpusetctl doctor"));
    }

    #[test]
    fn a_job_that_the_server_keeps_trying_to_start_is_not_running() {
        use Status::{Exiting, Refused, Running, Starting};
        const OURS: &str = "cpusetctl: refused on n1: why";
        for (state, attributes, comment, expected) in [
            ("R", "start_count=1 session_id=0", "", Running),
            ("R", "start_count=3 session_id=0", OURS, Refused),
            ("E", "start_count=3 session_id=0", OURS, Refused),
            ("R", "start_count=3 session_id=0", "Job started", Starting),
            ("R", "start_count=3 session_id=7", OURS, Running),
            ("E", "start_count=1 session_id=7", "", Exiting),
            ("R", "run_count=5 substate=41", "Job was sent", Refused),
            ("R", "run_count=5 substate=41 session_id=7", "", Starting),
            ("R", "run_count=5 substate=42 session_id=7", "", Running),
        ] {
            let mut pairs = vec![("job_state", state), ("comment", comment)];
            pairs.extend(attributes.split(' ').filter_map(|it| it.split_once('=')));
            let job = test_job(&pairs);
            assert_eq!(Status::of(&job, false), expected, "{pairs:?}");
            assert_eq!(
                Status::of(&job, true) == Running,
                job.state == JobState::Running
            );
        }
    }
}
