//! Jobs that run without a cgroup: the jobs of observe mode, and jobs that were running before
//! `setup`. Such a job gets a ticket that lets its tasks pass the starter unconfined.
//!
//! Such a job also gets a record, so that no later job is given the CPUs that the server shows for
//! it.

use anyhow::Result;
use cpusetctl_linux::{
    machine,
    sys::{Deadline, process, syslog},
};
use cpusetctl_node::{LocalJob, store::Record};
use cpusetctl_pbs::{Answer, Job, JobId};

use crate::{PbsNode, described};

/// Gives a new run its ticket, before we know which slots the run holds. Without a ticket, the
/// starter would have to run `cpusetctl mode` before each task.
pub fn let_pass(node: &PbsNode, id: &JobId, record: &Record, deadline: Deadline) -> Result<()> {
    let gate = node.lock(deadline)?;
    let locked = gate.read_locked(id)?;
    // Observe mode is the off switch, so it has to work when /run is full. A ticket still fits
    // there when a record doesn't.
    if let Err(error) = locked.write_record(record) {
        syslog::warning(&format!("job {id}: {error:#}"));
    }
    locked.issue_ticket(record)
}

/// Records the slots of a job that `let_pass` has let pass.
pub fn record_slots(node: &PbsNode, seen: &LocalJob, job: &Job, deadline: Deadline) -> Result<()> {
    let host = job.exec_host.host(&node.host)?;
    let machine = machine::this_machine()?;
    let map = node.slot_map(&machine, false)?;
    let mut record =
        described::rebuilt_record(job, host, seen.read_limits()?, &map, process::uptime());
    record.placement.published = false;
    if let Some(same_run) = &seen.record {
        record.run.began = same_run.run.began;
    }
    node.change(seen, deadline, |locked| locked.write_record(&record))
        .map(drop)
}

/// Lists the mom's jobs that need a ticket, and have neither a ticket nor a record.
pub fn ticketless(node: &PbsNode) -> Result<Vec<Job>> {
    let mut ticketless = Vec::new();
    for job in node.mom.jobs_needing_tickets()? {
        let local = node.get(&job.id)?;
        if local.record.is_none() && local.ticket.is_none() {
            ticketless.push(job);
        }
    }
    Ok(ticketless)
}

/// Gives a record and a ticket to each job in `running` that still has no record.
pub fn let_running_pass(node: &PbsNode, running: &[Job], deadline: Deadline) -> Result<()> {
    if running.is_empty() {
        return Ok(());
    }
    let map = node.slot_map(&machine::this_machine()?, true)?;
    let undescribed = running.iter().filter(|job| job.exec_host.0.is_empty());
    let ids: Vec<_> = undescribed.map(|job| &job.id).collect();
    let answers = node.mom.server(deadline).answers(&ids).unwrap_or_default();
    let gate = node.lock(deadline)?;
    for job in running {
        let (locked, now) = (gate.read_locked(&job.id)?, process::uptime());
        if locked.job.record.is_some() {
            continue;
        }
        let described = answers.get(&job.id).and_then(Answer::found).unwrap_or(job);
        let mut record = match described.exec_host.host(&node.host) {
            Ok(host) => {
                described::rebuilt_record(described, host, locked.job.read_limits()?, &map, now)
            }
            Err(_) => Record::new(&job.user, None, &node.host, now),
        };
        record.run.uid = job.uid;
        record.run.made_by_mom = locked.job.cgroup.is_some();
        locked.write_record(&record)?;
        locked.issue_ticket(&record)?;
    }
    Ok(())
}
