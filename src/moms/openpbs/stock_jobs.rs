//! Takes over the running jobs that the stock hook has started. The stock hook works only on cgroup
//! v1. It puts each job in `/PREFIX.service/jobid/JOBID` of several hierarchies.

use anyhow::{Context, Result};
use cpusetctl_linux::cgroup::{Cgroup, Hierarchy, JobCgroup, Version};
use cpusetctl_node::{LocalJob, Node, RunId};
use cpusetctl_pbs::JobId;

use super::stock_hook;
use crate::{PbsNode, inherit};

const PARENT: &str = "jobid";

/// Lists the jobs that have a cpuset of the stock hook's, and neither a record nor a cpuset of
/// ours.
pub fn not_taken_over(node: &Node) -> Result<Vec<LocalJob>> {
    let hierarchy = node.cgroups.as_ref();
    let Some(hierarchy) = hierarchy.filter(|found| found.version != Version::V2) else {
        return Ok(Vec::new());
    };
    let mut found = Vec::new();
    let root = hierarchy.cpuset("/");
    for service in root
        .child_names()?
        .iter()
        .filter(|name| name.ends_with(".service"))
    {
        let parent = root.child(service).child(PARENT);
        for name in parent.child_names()? {
            let cgroup = JobCgroup::at(hierarchy, &parent.child(&name).name);
            if let (Ok(id), Some(inode)) = (name.parse::<JobId>(), cgroup.inode())
                && node.get(&id)?.run == RunId::Absent
            {
                found.push(LocalJob::new(id, None, None, Some((cgroup, inode))));
            }
        }
    }
    Ok(found)
}

/// Gives a record to each such job that the mom still has, and removes the cgroups of the others.
/// Nothing is taken over while the stock hook still manages cpusets.
pub fn take_over(node: &PbsNode) -> Result<()> {
    let found = not_taken_over(node)?;
    if found.is_empty() || stock_hook::manager_of(node.mom.home(), "cpuset")?.is_some() {
        return Ok(());
    }
    let (hierarchy, moms_jobs) = (node.hierarchy()?, node.mom.home().job_files());
    for LocalJob { id, cgroup, .. } in found {
        let Some(cgroup) = cgroup else { continue };
        if moms_jobs.as_ref().is_none_or(|files| files.include(&id)) {
            inherit::take_in(node, &id, &cgroup)
                .with_context(|| format!("can't take job {id} over from the stock hook"))?;
        } else {
            remove_everywhere(&hierarchy, &hierarchy.cpuset(cgroup.name()));
        }
    }
    Ok(())
}

/// After a job that we took over has ended, removes its cgroups in the hierarchies that we don't
/// use, such as hugetlb's.
pub fn remove_other_cgroups(node: &PbsNode, job: &LocalJob) {
    if let Some((hierarchy, cgroup)) = node.cgroups.as_ref().zip(job.cgroup.as_ref()) {
        let cpuset = hierarchy.cpuset(cgroup.name());
        if cpuset.above().path().ends_with(PARENT) && !cpuset.exists() {
            remove_everywhere(hierarchy, &cpuset);
        }
    }
}

/// Removes the cgroup of that name from every hierarchy. A cgroup that still has processes stays.
fn remove_everywhere(hierarchy: &Hierarchy, cpuset: &Cgroup) {
    for cgroup in hierarchy.in_every_v1_hierarchy(cpuset) {
        let _ = cgroup.remove();
    }
}
