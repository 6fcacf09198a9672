//! Tells from the server's description whether a job is waiting, is running or has ended.

use cpusetctl_pbs::{Job, JobState};
use serde::Serialize;

use super::refusal::Evidence;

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
        Self::given(job, has_begun, Evidence::default().refusal(job).is_some())
    }

    /// Like `of`, for a caller that has looked for a refusal in the nodes' reports too.
    pub fn given(job: &Job, has_begun: bool, is_refused: bool) -> Self {
        match job.state {
            JobState::Suspended => Self::Suspended,
            JobState::Finished => Self::Ended,
            _ if !job.is_on_nodes() && is_refused => Self::Refused,
            _ if !job.is_on_nodes() => Self::Queued,
            _ if is_refused && job.session.is_none() && !has_begun => Self::Refused,
            JobState::Exiting => Self::Exiting,
            _ if (job.is_starting || job.state == JobState::InTransit) && !has_begun => {
                Self::Starting
            }
            _ => Self::Running,
        }
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[cfg(test)]
mod tests {
    use cpusetctl_pbs::test_job;

    use super::*;

    #[test]
    fn a_job_that_the_server_keeps_trying_to_start_is_not_running() {
        use Status::{Exiting, Refused, Running, Starting};
        const OURS: &str = "cpusetctl: refused on n1: why";
        for (state, attributes, comment, expected) in [
            ("R", "start_count=1 session_id=0", "", Running),
            ("R", "run_count=1 substate=41", "Job was sent", Starting),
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
