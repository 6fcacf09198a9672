//! Jobs whose tasks the starter lets pass: those of observe mode, and those that ran before
//! `setup`.
//!
//! They have records all the same, so that no later job is given the CPUs that the server shows for
//! them.

use anyhow::Result;

use crate::{
    PbsNode, described,
    lifecycle::LocalJob,
    machine,
    pbs::{Answer, Job, JobId},
    placement,
    store::Record,
    sys::{Deadline, process, syslog},
};

/// Gives a new run its ticket, before anything is known of what it holds. Without one, the starter
/// has to ask for the mode before each task.
pub fn let_pass(node: &PbsNode, id: &JobId, record: &Record, deadline: Deadline) -> Result<()> {
    let gate = node.lock(deadline)?;
    let locked = gate.read_locked(id)?;
    // Observe mode is the off switch. It has to work with a full /run, where a ticket still fits.
    if let Err(error) = locked.write_record(record) {
        syslog::warning(&format!("job {id}: {error:#}"));
    }
    locked.issue_ticket(record)
}

/// Notes what a job that was let pass holds, and logs what exact mode would have done with it.
pub fn observe(node: &PbsNode, seen: &LocalJob, job: &Job, deadline: Deadline) -> Result<()> {
    let host = job.exec_host.host(&node.host)?;
    let machine = machine::this_machine()?;
    let map = node.slot_map(&machine, false)?;
    let mut record =
        described::rebuilt_record(job, host, seen.read_limits()?, &map, process::uptime());
    record.placement.published = false;
    if let Some(same_run) = &seen.record {
        record.run.began = same_run.run.began;
    }
    node.change(seen, deadline, |locked| locked.write_record(&record))?;

    let grant = node.mom.grant(job, host, deadline)?;
    let placed = placement::place(&machine, &map, grant.policy, &grant.request, &[]);
    let layout = placed
        .map_err(|refusal| refusal.explain(&host.name, &machine, &map))?
        .layout;
    syslog::info(&format!(
        "job {}: observed for {} on slots {}: exact mode would give it cpus {} mems {}",
        job.id, job.user, host.slots, layout.cpus, layout.mems
    ));
    Ok(())
}

/// The mom's jobs that need a ticket, and have neither that nor a record.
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

/// Gives each of `running` that still has no record a record and a ticket.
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
