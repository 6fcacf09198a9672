//! The jobs that the stock hook has started, once it is switched off. It ran on v1 only, and has each
//! job in `/PREFIX.service/jobid/JOBID` of several hierarchies.

use anyhow::{Context, Result};

use super::{OpenPbs, stock_hook};
use crate::{
    cgroup::{Cgroup, Hierarchy, JobCgroup, Version},
    lifecycle::{Jobs, LocalJob, RunId, inherit},
    pbs::JobId,
};

const PARENT: &str = "jobid";

/// Gives each one that the mom still has a record, and removes what the others have left.
pub fn take_over(jobs: &Jobs, mom: &OpenPbs) -> Result<()> {
    let Some(hierarchy) = jobs
        .hierarchy
        .as_ref()
        .filter(|found| found.version != Version::V2)
    else {
        return Ok(());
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
            found.extend(
                name.parse::<JobId>()
                    .ok()
                    .map(|id| (id, parent.child(name))),
            );
        }
    }
    if found.is_empty() || stock_hook::manager_of(&mom.home, "cpuset")?.is_some() {
        return Ok(());
    }
    let moms_jobs = mom.home.job_files();
    for (id, cpuset) in found {
        if jobs.get(&id)?.run != RunId::Absent {
            continue;
        }
        if moms_jobs.as_ref().is_none_or(|files| files.include(&id)) {
            let cgroup = JobCgroup::at(hierarchy, &cpuset.name);
            inherit::take_in(jobs, mom, mom.settings, &id, &cgroup)
                .with_context(|| format!("can't take job {id} over from the stock hook"))?;
        } else {
            remove_everywhere(hierarchy, &cpuset);
        }
    }
    Ok(())
}

/// For a job that has ended: the hierarchies that we have no use for, such as hugetlb's.
pub fn clear_rest(jobs: &Jobs, job: &LocalJob) {
    if let Some((hierarchy, cgroup)) = jobs.hierarchy.as_ref().zip(job.cgroup.as_ref()) {
        let cpuset = hierarchy.cpuset(cgroup.name());
        if cpuset.above().path().ends_with(PARENT) && !cpuset.exists() {
            remove_everywhere(hierarchy, &cpuset);
        }
    }
}

/// One that has processes stays.
fn remove_everywhere(hierarchy: &Hierarchy, cpuset: &Cgroup) {
    for cgroup in hierarchy.everywhere(cpuset) {
        let _ = cgroup.remove();
    }
}
