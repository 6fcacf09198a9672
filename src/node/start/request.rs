//! What a start or a relocation is asked to do.

use cpusetctl_settings::MemoryRules;

use crate::{Grant, JobId, RunId, store::Description, sys::process::Identity};

#[derive(Clone, Debug)]
pub struct JobRequest {
    pub id: JobId,
    pub user: String,
    pub uid: u32,
    /// This node's name in the job's `exec_host`.
    pub host: String,
    pub grant: Grant,
    /// The job's name, queue and request. A relocation ignores this if the job has a record.
    pub description: Description,
}

/// Who begins a new run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    /// The mom, through its prologue. `leader` is `None` on a sister, and under OpenPBS, whose mom
    /// hasn't forked the leader yet.
    Mom { leader: Option<Identity> },
    /// The mom has restarted the job from a checkpoint, without a prologue. The run is new to us,
    /// but its processes are already running, so they must not be taken for an earlier run's.
    Checkpoint,
    /// An admin, with `cpusetctl create`.
    ByHand,
}

/// Why a run that is already here has to be placed anew.
#[derive(Clone, Debug, PartialEq)]
pub enum Move {
    /// The mom resumes the job, or has changed its size.
    ResumeOrResize,
    /// `reconcile --move` puts the job where the server shows it. The jobs in `awaiting_move` count
    /// as holding nothing, so that two jobs can swap their CPUs.
    Repair { awaiting_move: Vec<JobId> },
    /// An admin has repeated `cpusetctl create` for a job that is in use.
    ByHand,
}

/// Whether a place is wanted for a new run, or for a run that is already here.
#[derive(Clone, Debug)]
pub enum Purpose {
    NewRun {
        origin: Origin,
        /// The mom has already made the job's cgroup, as Torque does when it is built with cgroups.
        made_by_mom: bool,
        /// The settings on memory, from `controllers::memory_rules`.
        rules: MemoryRules,
    },
    SameRun {
        run: RunId,
        cause: Move,
    },
}

impl Origin {
    pub fn leader(self) -> Option<Identity> {
        match self {
            Self::Mom { leader } => leader,
            Self::Checkpoint | Self::ByHand => None,
        }
    }
}

impl Purpose {
    pub(crate) fn is_same_run(&self) -> bool {
        matches!(self, Self::SameRun { .. })
    }

    pub(crate) fn is_by_hand(&self) -> bool {
        match self {
            Self::NewRun { origin, .. } => *origin == Origin::ByHand,
            Self::SameRun { cause, .. } => *cause == Move::ByHand,
        }
    }

    pub(crate) fn is_moms_new_run(&self) -> bool {
        !self.is_same_run() && !self.is_by_hand()
    }

    pub(crate) fn is_resume(&self) -> bool {
        matches!(
            self,
            Self::SameRun {
                cause: Move::ResumeOrResize,
                ..
            }
        )
    }

    /// Whether that other job is about to be moved too, so that its CPUs count as free.
    pub(crate) fn will_move(&self, other: &JobId) -> bool {
        matches!(self, Self::SameRun { cause: Move::Repair { awaiting_move }, .. } if awaiting_move.contains(other))
    }
}
