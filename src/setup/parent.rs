//! Checks the jobs' parent cpuset, for `setup` and `doctor`.

use anyhow::Result;
use cpusetctl_linux::{machine, problem::ErrorKind, sys::Deadline};
use cpusetctl_moms::PbsNode;
use cpusetctl_place::Mode;

/// Fails if the parent cpuset lacks CPUs that the server can give out as slots. In exact mode, a
/// job on such a slot couldn't start.
pub fn check_against_reserved(node: &PbsNode, deadline: Deadline) -> Result<()> {
    let withheld = node.withheld_cpus()?;
    if withheld.is_empty() || node.mom.policy().mode != Mode::Exact {
        return Ok(());
    }
    // The server never gives out slots past `np`, so their CPUs may be missing.
    let np = node
        .mom
        .server(deadline)
        .node(&node.host)
        .ok()
        .and_then(|here| here.np);
    let map = node.slot_map(&machine::this_machine()?, false)?;
    if map
        .units
        .iter()
        .take(np.unwrap_or(usize::MAX))
        .all(|unit| !unit.intersects(&withheld))
    {
        return Ok(());
    }
    let (reserved, file) = (
        withheld.union(&node.settings.reserved),
        node.settings.path.display(),
    );
    let parent = node.hierarchy()?.parent(&node.settings.cgroup_parent);
    let cause = format!(
        "the jobs' parent cpuset lacks CPUs {withheld}, so jobs on their slots can't start"
    );
    let cure = format!(
        "drain the node, set reserved = \"{reserved}\" in {file}, and lower np to match; \
         or, if it lost them by their going offline, add them to the CPUs of {}",
        parent.path().display()
    );
    Err(ErrorKind::Node.error(cause, cure))
}
