//! Takes over the running jobs that the stock hook has started. The stock hook works only on cgroup
//! v1. It puts each job in `/PREFIX.service/jobid/JOBID` of several hierarchies. After a take-over,
//! our own jobs are usually there too.

use anyhow::{Context, Result};
use cpusetctl_linux::{
    cgroup::{Cgroup, Hierarchy, JobCgroup, Version},
    problem::{ErrorKind, NodeFault},
};
use cpusetctl_node::{LocalJob, Node, ownership};
use cpusetctl_pbs::JobId;
use cpusetctl_settings::Settings;

use super::stock_hook;
use crate::{PbsNode, inherit};

pub const PARENT: &str = "jobid";
/// What PBS Professional has in place of `PARENT`, on cgroup v2.
const PARENT_OF_PBS_PRO: &str = "jobs";

/// Lists the jobs that have a cpuset of the stock hook's, and neither a record nor a ticket of ours.
pub fn not_taken_over(node: &Node) -> Result<Vec<LocalJob>> {
    let hierarchy = node.cgroups.as_ref();
    let Some(hierarchy) = hierarchy.filter(|found| found.version != Version::V2) else {
        return Ok(Vec::new());
    };
    let mut found = Vec::new();
    for parent in parents_called(PARENT, hierarchy)? {
        let is_ours = node.parent().is_some_and(|own| own.name == parent.name);
        if !is_ours && ownership::is_a_moms_parent(&parent) {
            continue;
        }
        let recorded = node.store.recorded_ids()?;
        let ids = parent
            .child_names()?
            .into_iter()
            .filter_map(|name| name.parse::<JobId>().ok());
        for id in ids.filter(|id| !recorded.contains(id) && node.store.ticket(id).is_none()) {
            let cgroup = JobCgroup::at(hierarchy, &parent.child(id.as_str()).name);
            // A start writes the record before it makes the cgroup. So a job that was starting
            // during the listing has its record by now.
            if let Some(inode) = cgroup.inode()
                && node.store.record(&id)?.is_none()
            {
                found.push(LocalJob::new(id, None, None, Some((cgroup, inode))));
            }
        }
    }
    Ok(found)
}

/// Fails if jobs run in cgroups that we can't take over, as those of PBS Professional's hook on cgroup
/// v2. We would give their CPUs to new jobs.
pub fn check_understood(settings: &Settings) -> Result<()> {
    let Ok(hierarchy) = Hierarchy::find() else {
        return Ok(());
    };
    let mut parents = parents_called(PARENT_OF_PBS_PRO, &hierarchy)?;
    if hierarchy.version == Version::V2 {
        parents.extend(parents_called(PARENT, &hierarchy)?);
    }
    let own = hierarchy.parent(&settings.cgroup_parent);
    parents.retain(|parent| parent.name != own.name && !ownership::is_a_moms_parent(parent));
    for parent in parents {
        for job in parent.child_names()?.iter().map(|name| parent.child(name)) {
            if !job.processes()?.is_empty() {
                return Err(NodeFault::NotThisNode.mark(ErrorKind::Node.error(
                    format!(
                        "a job runs in {}, and cpusetctl can take over only the cgroups of OpenPBS's stock hook on cgroup v1",
                        job.path().display()
                    ),
                    "let the jobs of the other hook end first, on every node",
                )));
            }
        }
    }
    Ok(())
}

/// The cpusets `/*.service/NAME` that exist.
fn parents_called(name: &str, hierarchy: &Hierarchy) -> Result<Vec<Cgroup>> {
    let root = hierarchy.cpuset("/");
    let services = root
        .child_names()?
        .into_iter()
        .filter(|top| top.ends_with(".service"));
    let parents = services.map(|service| root.child(service).child(name));
    Ok(parents.filter(Cgroup::exists).collect())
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
