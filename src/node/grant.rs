//! What the server has given a job on this node, in the same words for every mom.

use crate::{
    placement::{Policy, Request},
    problem::{ErrorKind, NodeFault},
    sets::Gpus,
};

/// The cure for a node that may not read jobs. It opens them to users too, so it says that first.
pub const SHOW_ALL_JOBS: &str =
    "if all users may read each other's jobs, qmgr -c 'set server query_other_jobs = true'";

/// What the server has given a job on this node, and how that is to be placed.
#[derive(Clone, Debug)]
pub struct Grant {
    pub request: Request,
    pub policy: Policy,
    pub basis: Basis,
    /// Of the memory that it has asked for.
    pub share: Result<Share, UnknownShare>,
    pub gpus: GrantedGpus,
    /// It has asked for no CPU here, as with `ncpus=0`, and hasn't the host to itself either.
    pub holds_no_cpus: bool,
}

#[derive(Clone, Debug)]
pub enum GrantedGpus {
    These(Gpus),
    /// We pick them.
    Count(usize),
    /// This node may not see the job.
    Unknown,
}

impl Grant {
    /// This host's share of the request in bytes, or 0.
    pub fn stated_memory(&self) -> u64 {
        self.share.as_ref().map_or(0, |share| share.resident())
    }
}

/// What the numbers in a request's `slots` mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Basis {
    /// The server has granted those very slots.
    Slots,
    /// The server has granted that many CPUs, to the job's `run_count`th run.
    Count { run_count: u32 },
}

/// In bytes; 0 where the job states nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Share {
    pub mem: u64,
    /// Memory and swap together.
    pub vmem: u64,
}

/// Why a host's share can't be known.
#[derive(Clone, Debug, PartialEq)]
pub enum UnknownShare {
    /// With the attribute, as it was given.
    BadSize(String),
    /// It depends on parts of the job that this host may not see.
    Hidden,
}

impl Share {
    /// A virtual size includes the resident one, and so counts only without it.
    pub fn resident(self) -> u64 {
        if self.mem > 0 { self.mem } else { self.vmem }
    }

    /// One part can state only `mem` and another only `vmem`.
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
