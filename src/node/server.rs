//! The few questions that a node asks its server, and their answers. The crate `cpusetctl-pbs` runs
//! the clients and reads their output.

use std::path::PathBuf;

use anyhow::Result;
use cpusetctl_linux::sets::Slots;

use crate::JobId;

/// In every question, `host` is the server's name for this node.
pub trait ServerView {
    /// Whether the server's clients are installed here. Without them nothing can be asked.
    fn has_clients(&self) -> bool;

    /// The paths of the clients' programs.
    fn client_paths(&self) -> Vec<PathBuf>;

    /// Asks `qstat`.
    fn ask_about_job(&self, id: &JobId, host: &str) -> Result<Answer<JobOnServer>>;

    /// Asks `pbsnodes`.
    fn ask_about_node(&self, host: &str) -> Result<NodeListing>;

    /// Whether the server lets this node's root write a layout into a job.
    fn may_publish(&self, host: &str) -> Result<bool>;
}

/// What the server has answered. A client that fails or gets no answer gives an error instead.
#[derive(Clone, Debug)]
pub enum Answer<T> {
    Found(T),
    /// The server says that it has no such job or node.
    Unknown,
    /// The server doesn't permit this caller to know.
    Refused,
}

impl<T> Answer<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Answer<U> {
        match self {
            Self::Found(found) => Answer::Found(convert(found)),
            Self::Unknown => Answer::Unknown,
            Self::Refused => Answer::Refused,
        }
    }

    pub fn found(&self) -> Option<&T> {
        if let Self::Found(found) = self {
            Some(found)
        } else {
            None
        }
    }
}

#[derive(Clone, Debug)]
pub struct JobOnServer {
    pub state: JobState,
    pub whereabouts: Whereabouts,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JobState {
    /// The job is waiting to run.
    Queued,
    /// The job is queued, and can't run until someone releases it.
    Held,
    /// The server is sending the job to a node, or to another server.
    InTransit,
    Running,
    Suspended,
    /// The job's script has ended, and the moms are cleaning up.
    Exiting,
    Finished,
    /// The job now belongs to another server.
    Moved,
    /// The job's description has no state.
    Unstated,
    /// The server shows a state that we don't know.
    Other,
}

#[derive(Clone, Debug)]
pub enum Whereabouts {
    /// The job's hosts include this node.
    Here(Part),
    Elsewhere,
    /// The server names no hosts for the job.
    Unstated,
}

/// What the server shows a job to have on this node. It stands in for a record that is missing.
#[derive(Clone, Debug, Default)]
pub struct Part {
    pub slots: Slots,
    /// How often the job has been started. This is set only under OpenPBS, which grants a count of
    /// CPUs. Then only the number of `slots` has a meaning.
    pub run_count: Option<u32>,
    /// The job may use the whole node.
    pub exclusive: bool,
    /// The job has asked for no CPU on this node.
    pub holds_no_cpus: bool,
    /// The job is suspended, and the server gives its CPUs to others meanwhile.
    pub has_lent_its_cpus: bool,
    /// The job's share of memory in bytes, or 0 if the job has asked for none.
    pub memory: u64,
}

/// What the server says about this node.
pub struct NodeListing {
    /// The jobs that run here. A suspended job is not among them.
    pub jobs: Vec<JobId>,
    /// How many slots or CPUs the server counts on this node.
    pub slot_count: Option<usize>,
    /// The bytes of memory that the server offers on this node. Only OpenPBS says.
    pub memory: Option<u64>,
    pub gpus: usize,
}

impl NodeListing {
    pub fn lists(&self, id: &JobId) -> bool {
        self.jobs.iter().any(|listed| listed.matches(id))
    }
}
