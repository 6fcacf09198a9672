//! What a start is asked to do.

use crate::{
    lifecycle::{Grant, RunId},
    pbs::JobId,
    store::Description,
    sys::process::Identity,
};

#[derive(Clone, Debug)]
pub struct StartRequest {
    pub id: JobId,
    pub user: String,
    pub uid: u32,
    /// This node's name in the job's `exec_host`.
    pub host: String,
    pub grant: Grant,
    pub reason: Reason,
    /// A run that is here already keeps its own.
    pub description: Description,
}

#[derive(Clone, Debug)]
pub enum Reason {
    /// The mom starts a new run, which ends any earlier one. `leader` is the mom's fork that will
    /// become the job's script, if that is on this node and exists by now.
    NewRun { leader: Option<Identity> },
    /// The mom has restarted the job from a checkpoint, and has not called us. The run is new to us,
    /// but it is under way, so nothing of it may be killed.
    Restart,
    /// `cpusetctl create`, which an admin may well be repeating for a job that runs.
    ByHand,
    /// The mom resumes or resizes `run`, which has to be placed anew.
    Resume { run: RunId },
    /// `reconcile --move` places `run` anew. The jobs in `awaiting_move` count as holding nothing,
    /// so that two can swap CPUs.
    Relocate {
        run: RunId,
        awaiting_move: Vec<JobId>,
    },
}

impl StartRequest {
    pub fn is_new_run(&self) -> bool {
        matches!(self.reason, Reason::NewRun { .. } | Reason::Restart)
    }

    pub fn leader(&self) -> Option<Identity> {
        match self.reason {
            Reason::NewRun { leader } => leader,
            _ => None,
        }
    }

    /// Whether what that job holds is free for this one.
    pub fn ignores(&self, id: &JobId) -> bool {
        match &self.reason {
            Reason::Relocate { awaiting_move, .. } if awaiting_move.contains(id) => true,
            _ => *id == self.id,
        }
    }
}
