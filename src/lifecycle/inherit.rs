//! Records for jobs that run in cgroups without one: ours that have lost it, and those that another
//! manager of cgroups has started. From then on they are like any other.

use anyhow::Result;

use super::{Jobs, LocalJob, Mom, holding};
use crate::{
    cgroup::JobCgroup,
    pbs::{Answer, JobId},
    placement::Layout,
    settings::Settings,
    store::Record,
    sys::{process, syslog},
};

/// The job stays in `cgroup`, under the limits that it has there.
pub fn take_in(
    jobs: &Jobs,
    mom: &dyn Mom,
    settings: &Settings,
    id: &JobId,
    cgroup: &JobCgroup,
) -> Result<()> {
    let (deadline, now) = (settings.start_deadline(), process::uptime());
    let (machine, limits) = (jobs.store.machine()?, cgroup.limits()?);
    let answer = mom
        .server(deadline.at_most(settings.client_timeout))
        .job(id);
    let described = answer.as_ref().ok().and_then(Answer::found);
    let mut record =
        match described.and_then(|job| Some((job, job.exec_host.host(&jobs.host).ok()?))) {
            Some((job, host)) => {
                let map = jobs.slot_map(settings, &machine, true)?;
                holding::rebuilt_record(job, host, limits, &map, now)
            }
            None => {
                let mut record = Record::new("", None, &jobs.host, now);
                record.run.is_late = true;
                record.placement.exclusive = machine.usable.is_subset(&limits.cpus);
                record.placement.layout.cpus = limits.cpus;
                record.placement.layout.mems = limits.mems;
                record
            }
        };
    let mut owners = cgroup
        .processes()?
        .into_iter()
        .filter_map(process::real_uid);
    record.run.uid =
        (owners.find(|&uid| uid != 0)).or_else(|| settings.uid_of(&record.run.user, deadline).ok());
    (record.placement.cgroup, record.placement.published) = (Some(cgroup.name().to_owned()), true);
    record.run.controllers = cgroup.controllers();
    recover_gpus(jobs, cgroup, &mut record)?;
    jobs.change(&LocalJob::absent(id), deadline, |locked| {
        locked.write_record(&record)?;
        syslog::info(&format!("job {id}: taken over: {}", record.summary()));
        locked.issue_ticket(&record, mom.home())
    })?;
    Ok(())
}

pub(super) fn recover_gpus(jobs: &Jobs, cgroup: &JobCgroup, record: &mut Record) -> Result<()> {
    if let Some(open) = jobs.gpus_by_kernel(Some(cgroup))? {
        record.placement.hides_gpus = true;
        record.placement.gpus.get_or_insert(open);
    }
    Ok(())
}
