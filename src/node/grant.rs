//! What the server has given a job on this node, in a form that is the same for every mom.

use cpusetctl_linux::{
    problem::{ErrorKind, NodeFault},
    sets::Gpus,
};
use cpusetctl_place::{Policy, Request};

/// The advice for a node that the server doesn't permit to read jobs. The setting shows all jobs to
/// users too, so the advice begins with that condition.
pub const SHOW_ALL_JOBS: &str =
    "if all users may read each other's jobs, qmgr -c 'set server query_other_jobs = true'";

#[derive(Clone, Debug)]
pub struct Grant {
    /// The job's slots, and what else its CPUs are chosen by.
    pub request: Request,
    /// The settings on how CPUs are chosen.
    pub policy: Policy,
    pub basis: Basis,
    /// This node's share of the memory that the job has asked for.
    pub share: Result<Share, UnknownShare>,
    pub gpus: GrantedGpus,
    /// The job has asked for no CPU on this node, as with `ncpus=0`, and is not exclusive. It runs
    /// on other jobs' CPUs.
    pub holds_no_cpus: bool,
}

#[derive(Clone, Debug)]
pub enum GrantedGpus {
    /// The server or an admin has named the GPUs.
    These(Gpus),
    /// The server has granted a number of GPUs, and we choose which.
    Count(usize),
    /// The server doesn't permit this node to read the job.
    Unknown,
}

impl Grant {
    /// This node's share of memory in bytes. 0 if the share is unknown, or if the job has asked for
    /// no memory.
    pub fn stated_memory(&self) -> u64 {
        self.share.as_ref().map_or(0, |share| share.resident())
    }
}

/// What the numbers in a request's `slots` mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Basis {
    /// The server has granted those very slots.
    Slots,
    /// The server has granted only that many CPUs. `run_count` is the server's count of the job's
    /// starts.
    Count { run_count: u32 },
}

/// An amount of memory that a job has asked for. Both fields are in bytes, and are 0 if the job
/// doesn't state them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Share {
    pub mem: u64,
    /// Memory and swap together.
    pub vmem: u64,
}

/// Why this node's share of a job's memory can't be worked out.
#[derive(Clone, Debug, PartialEq)]
pub enum UnknownShare {
    /// An attribute of the job is not a size. The text is that attribute, as it was given.
    BadSize(String),
    /// The share depends on the job's other nodes, and the server won't show those to this node.
    Hidden,
}

impl Share {
    /// The bytes of RAM to count for the job: `mem`, or `vmem` if the job states only that.
    pub fn resident(self) -> u64 {
        if self.mem > 0 { self.mem } else { self.vmem }
    }

    /// Adds up the parts of a request. One part can state only `mem` and another only `vmem`. A
    /// part's missing figure is then taken from its other figure.
    pub fn sum(parts: impl IntoIterator<Item = Self>) -> Self {
        let (mut sum, mut states) = (Self::default(), Self::default());
        for part in parts {
            sum.mem = sum.mem.saturating_add(part.resident());
            sum.vmem = sum.vmem.saturating_add(part.vmem.max(part.mem));
            states = states.larger(part);
        }
        Self {
            mem: if states.mem > 0 { sum.mem } else { 0 },
            vmem: if states.vmem > 0 { sum.vmem } else { 0 },
        }
    }

    /// Multiplies both figures by `times / divisor`, and rounds up.
    pub fn scaled(self, times: usize, divisor: usize) -> Self {
        let scale = |bytes| {
            let scaled = (u128::from(bytes) * times as u128).div_ceil(divisor.max(1) as u128);
            u64::try_from(scaled).unwrap_or(u64::MAX)
        };
        Self {
            mem: scale(self.mem),
            vmem: scale(self.vmem),
        }
    }

    pub fn larger(self, other: Self) -> Self {
        Self {
            mem: self.mem.max(other.mem),
            vmem: self.vmem.max(other.vmem),
        }
    }
}

impl UnknownShare {
    pub fn explain(&self) -> anyhow::Error {
        NodeFault::NotThisNode.mark(match self {
            Self::BadSize(attribute) => ErrorKind::Input.error(
                format!("it can't be given a memory limit, since {attribute} is not a size"),
                "submit it with a size such as 512mb or 4gb",
            ),
            Self::Hidden => ErrorKind::Node.error(
                "it can't be given a memory limit, since its share on this node depends on the rest of the job, which qstat won't show here",
                format!("ask for nodes=N:ppn=M, or {SHOW_ALL_JOBS}"),
            ),
        })
    }
}
