//! The inputs of a comparison: the server's side, the kernel's side, and how they were obtained.

use cpusetctl_linux::sets::Cpus;
use cpusetctl_pbs::{JobId, ServerNode, report::Report};

use super::JobRecords;

/// A report that is older than this many seconds is stale. By default, a mom sends its status every
/// 45 seconds.
pub(super) const MAX_REPORT_AGE: u64 = 300;

/// What the server shows.
pub struct ServerSide<'a> {
    /// The jobs from `qstat`. The comparison adds to this list what only `nodes` tell. It does so
    /// in place, because a copy would double the memory that a large cluster needs.
    pub jobs: &'a mut JobRecords,
    /// The nodes from `pbsnodes`.
    pub nodes: &'a [ServerNode],
    /// The jobs that `qstat` was asked about by id, and that the server doesn't know.
    pub unknown: &'a [JobId],
}

/// What the nodes' kernels enforce.
pub struct KernelSide<'a> {
    pub(super) reports: Vec<NodeReport<'a>>,
    pub(super) listed: &'a [ListedCpuset],
}

/// The report of one node.
pub(super) struct NodeReport<'a> {
    pub host: &'a str,
    /// The report, or the reason why it can't be trusted.
    pub report: Result<&'a Report, String>,
    /// The jobs that the node's mom had when it sent the report.
    pub moms_jobs: &'a [JobId],
}

/// A job's cpuset, from a listing of cpuset files that an admin has made with `grep` or the like.
#[derive(Clone, Debug)]
pub struct ListedCpuset {
    pub job: JobId,
    pub cpus: Cpus,
    /// The line comes from a file such as `cpuset.cpus.effective`, which has the CPUs that the
    /// kernel really gives. Such a line outranks `cpuset.cpus`, which has the CPUs asked for.
    pub is_effective: bool,
    /// The host that pdsh or clush has put in front of the line.
    pub host: Option<String>,
    /// The name of the parent cpuset. Where several moms share a kernel, it ends with a host's name.
    pub parent: String,
    /// Neighbouring lines share this number. They come from one command, and so from one node.
    pub listing: usize,
}

/// How the two sides were obtained. That decides how far apart in time they can be.
pub enum Scope {
    /// Both sides were saved at unknown times.
    Files,
    /// The server was asked at `now`, in seconds since 1970. The nodes' reports are older.
    Cluster { now: u64 },
    /// Only the named host is compared, and its kernel was read after the server had answered.
    Node(String),
}

impl Scope {
    pub(super) fn is_one_node(&self) -> bool {
        matches!(self, Self::Node(_))
    }

    pub(super) fn now(&self) -> Option<u64> {
        match self {
            Self::Cluster { now } => Some(*now),
            Self::Files | Self::Node(_) => None,
        }
    }
}

impl<'a> KernelSide<'a> {
    /// A report that `host` has made just now.
    pub fn of_this_node(host: &'a str, report: &'a Report) -> Self {
        let report = NodeReport {
            host,
            report: Ok(report),
            moms_jobs: &[],
        };
        Self {
            reports: vec![report],
            listed: &[],
        }
    }

    /// The reports that `nodes` have sent to the server, and any cpusets that an admin has listed.
    pub fn reported(nodes: &'a [ServerNode], listed: &'a [ListedCpuset], scope: &Scope) -> Self {
        let reports = nodes
            .iter()
            .filter_map(|node| NodeReport::sent_by(node, scope.now()));
        Self {
            reports: reports.collect(),
            listed,
        }
    }
}

impl<'a> NodeReport<'a> {
    /// Returns `None` if the node sends no report.
    fn sent_by(node: &'a ServerNode, now: Option<u64>) -> Option<Self> {
        // Saved output doesn't say when it was saved, but it is no older than the node's status.
        let now = now.max(node.status.time);
        let is_stale = |report: &Report| {
            now.is_some_and(|now| now.saturating_sub(report.time) > MAX_REPORT_AGE)
        };
        let report = match node.status.report.as_ref()? {
            Err(cause) => Err(cause.clone()),
            Ok(report) if is_stale(report) => Err("the report is stale".to_owned()),
            Ok(_) if node.state.contains("down") => {
                Err("the node is down, so its report may be stale".to_owned())
            }
            Ok(report) => Ok(report),
        };
        Some(Self {
            host: &node.name,
            report,
            moms_jobs: &node.status.jobs,
        })
    }
}
