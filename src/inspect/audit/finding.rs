//! The kinds of fault that an audit can find, with the meaning and the cure of each.

use cpusetctl_linux::{
    cgroup::MemoryLimit,
    sets::{Cpus, Gpus, Mems},
};
use cpusetctl_pbs::JobId;
use serde::Serialize;

const PIDS_SHOWN: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Mismatch,
    Overlap,
    Orphan,
    Unconfined,
    Escaped,
    Stuck,
    Unpublished,
    Unready,
    Limit,
    Gpus,
}

impl Kind {
    pub const ALL: [Self; 10] = [
        Self::Mismatch,
        Self::Overlap,
        Self::Orphan,
        Self::Unconfined,
        Self::Escaped,
        Self::Stuck,
        Self::Unpublished,
        Self::Unready,
        Self::Limit,
        Self::Gpus,
    ];

    pub fn name(self) -> &'static str {
        [
            "mismatch",
            "overlap",
            "orphan",
            "unconfined",
            "escaped",
            "stuck",
            "unpublished",
            "unready",
            "limit",
            "gpus",
        ][self as usize]
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::Mismatch => "the job runs on other CPUs or memory nodes than the server shows",
            Self::Overlap => "two running jobs share CPUs",
            Self::Orphan => "the job is over, but its cpuset is still there",
            Self::Unconfined => "the job has no cpuset, and can run on any CPU",
            Self::Escaped => {
                "processes of the job are outside its cpuset or another of its cgroups"
            }
            Self::Stuck => {
                "the job is over, but its processes can't be killed, so its CPUs stay held"
            }
            Self::Unpublished => "the job's layout is missing from what the server shows",
            Self::Unready => {
                "the job has lost its ticket on this node, so its new tasks are refused"
            }
            Self::Limit => "the job's memory limit is not the one that it should have",
            Self::Gpus => "the job can open other GPUs than the server shows",
        }
    }

    pub fn cure(self) -> &'static str {
        match self {
            Self::Mismatch => {
                "cpusetctl reconcile on that node, with --move if that isn't enough; and cpusetctl setup for new jobs"
            }
            Self::Unconfined => {
                "cpusetctl reconcile --move on that node, once it is set up and not in observe mode"
            }
            Self::Overlap => {
                "cpusetctl reconcile --move on that node; if the server gave both the same slots, suspend or requeue one"
            }
            Self::Orphan => {
                "cpusetctl reconcile on that node; that spares a job that the mom still has or that was made by hand, and cpusetctl destroy JOBID kills such a job too"
            }
            Self::Escaped | Self::Unready | Self::Gpus => "cpusetctl reconcile on that node",
            Self::Limit => {
                "cpusetctl reconcile on that node; a job that already uses more keeps its limit until it uses less"
            }
            Self::Stuck => {
                "free its processes (often a hung mount) and run cpusetctl reconcile, or drain the node and reboot it"
            }
            Self::Unpublished => {
                "cpusetctl reconcile on that node; on OpenPBS, wait two minutes for the hook"
            }
        }
    }
}

/// Where the memory limit that a job should have comes from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LimitOrigin {
    Request,
    /// The job asks for no memory, so the setting `default_memory` applies.
    DefaultMemory,
    /// The limit isn't the job's request, because the request is unknown, or is too small or too
    /// large to be a limit.
    Other,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub job: JobId,
    /// The host on which the fault is. Empty if the input doesn't tell.
    pub host: String,
    /// The CPUs that the server shows, and those that the kernel gives. A set is empty if that side
    /// has no CPUs for the job, or is unknown.
    pub server: Cpus,
    pub kernel: Cpus,
    /// For a mismatch in memory nodes: first the server's nodes, then the kernel's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mems: Option<(Mems, Mems)>,
    /// For an overlap: the other job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub other: Option<JobId>,
    /// For an overlap: the CPUs that the two jobs share.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shared: Option<Cpus>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pids: Vec<i32>,
    /// For a wrong memory limit: first the right limit, then the kernel's. Only an audit on the
    /// job's own node knows these figures.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<(MemoryLimit, Option<MemoryLimit>)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_origin: Option<LimitOrigin>,
    /// For a mismatch in GPUs: first the server's GPUs, then the kernel's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus: Option<(Gpus, Gpus)>,
    pub cure: &'static str,
}

impl Finding {
    pub fn new(
        kind: Kind,
        job: &JobId,
        host: &str,
        server: Option<&Cpus>,
        kernel: Option<&Cpus>,
    ) -> Self {
        Self {
            kind,
            job: job.clone(),
            host: host.to_owned(),
            server: server.cloned().unwrap_or_default(),
            kernel: kernel.cloned().unwrap_or_default(),
            mems: None,
            other: None,
            shared: None,
            pids: Vec::new(),
            memory: None,
            memory_origin: None,
            gpus: None,
            cure: kind.cure(),
        }
    }

    /// The text for the last column of `audit`, which has what the two lists of CPUs don't show.
    pub fn detail(&self) -> String {
        if let Some((wanted, in_kernel)) = self.memory {
            let in_kernel = in_kernel.map_or("none".to_owned(), |limit| limit.to_string());
            let origin = match self.memory_origin {
                Some(LimitOrigin::Request) => "request",
                Some(LimitOrigin::DefaultMemory) => "default_memory",
                Some(LimitOrigin::Other) | None => "should be",
            };
            return format!("memory limit: {origin} {wanted}, kernel {in_kernel}");
        }
        if let Some(sides) = &self.gpus {
            let [server, kernel] = [&sides.0, &sides.1].map(|gpus| {
                if gpus.is_empty() {
                    "none".to_owned()
                } else {
                    gpus.to_string()
                }
            });
            return format!("GPUs: server {server}, kernel {kernel}");
        }
        match (&self.mems, self.other.as_ref().zip(self.shared.as_ref())) {
            (Some((server, kernel)), _) => {
                format!("memory nodes: server {server}, kernel {kernel}")
            }
            (_, Some((other, shared))) => format!("shares {shared} with {other}"),
            _ if self.pids.is_empty() => String::new(),
            _ => {
                let (shown, rest) = self.pids.split_at(self.pids.len().min(PIDS_SHOWN));
                let shown: Vec<_> = shown.iter().map(i32::to_string).collect();
                match rest.len() {
                    0 => format!("pids {}", shown.join(" ")),
                    more => format!("pids {} and {more} more", shown.join(" ")),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_pids_that_is_cut_says_so() {
        let finding = Finding {
            pids: (1..=12).collect(),
            ..Finding::new(Kind::Escaped, &JobId::none(), "n1", None, None)
        };
        assert_eq!(finding.detail(), "pids 1 2 3 4 5 6 7 8 9 10 and 2 more");
    }
}
