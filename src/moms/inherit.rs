//! Gives a record to a job that runs in a cgroup without one. Either the job has lost its record,
//! or another manager of cgroups has started the job. With a record, the job is treated like any
//! other.

use anyhow::Result;
use cpusetctl_linux::{
    cgroup::JobCgroup,
    sys::{process, syslog},
};
use cpusetctl_node::store::Record;
use cpusetctl_pbs::{Answer, JobId};

use crate::{PbsNode, described};

/// Writes a record and a ticket for a job that another manager has started. The job stays in
/// `cgroup`, under the limits that it has there.
pub fn take_in(node: &PbsNode, id: &JobId, cgroup: &JobCgroup) -> Result<()> {
    let (deadline, now) = (node.settings.start_deadline(), process::uptime());
    let (machine, limits) = (node.store.machine()?, cgroup.limits()?);
    let answer = node
        .mom
        .server(deadline.at_most(node.settings.client_timeout))
        .job(id);
    let described = answer.as_ref().ok().and_then(Answer::found);
    let mut record =
        match described.and_then(|job| Some((job, job.exec_host.host(&node.host).ok()?))) {
            Some((job, host)) => {
                let map = node.slot_map(&machine, true)?;
                described::rebuilt_record(job, host, limits, &map, now)
            }
            None => {
                let mut record = Record::new("", None, &node.host, now);
                record.run.was_already_running = true;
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
    record.run.uid = owners
        .find(|&uid| uid != 0)
        .or_else(|| node.settings.uid_of(&record.run.user, deadline).ok());
    record.placement.cgroup = Some(cgroup.name().to_owned());
    record.placement.published = true;
    record.run.controllers = cgroup.controllers();
    recover_gpus(node, cgroup, &mut record)?;
    let seen = node.get(id)?;
    if seen.record.is_some() {
        return Ok(());
    }
    node.change(&seen, deadline, |locked| {
        locked.write_record(&record)?;
        syslog::info(&format!("job {id}: taken over: {}", record.summary()));
        locked.issue_ticket(&record)
    })?;
    Ok(())
}

/// Notes in `record` that the job's cgroup hides GPUs, if the kernel says so.
pub fn recover_gpus(node: &PbsNode, cgroup: &JobCgroup, record: &mut Record) -> Result<()> {
    if let Some(open) = node.gpus_by_kernel(Some(cgroup))? {
        record.placement.hides_gpus = true;
        let own = record.placement.gpus.get_or_insert(open);
        record.placement.gpu_details = node.gpus()?.select(own);
    }
    Ok(())
}
