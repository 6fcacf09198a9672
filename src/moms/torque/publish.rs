//! Publishes a job's layout: writes the CPUs that the job has on each of its nodes into the job's
//! comment.
//!
//! At a start only the job's first node writes the whole layout. If every node added its part, the
//! last writer would wipe out the others. The nodes can have different settings, so they agree
//! through the comment itself:
//!
//! 1. The sisters' prologues run first. A sister that needs a layout sees to it that the comment has
//!    one, if only with that sister's part.
//! 2. The first node collects and writes the whole layout if it needs one itself, or if it finds one
//!    in the comment. That also replaces the layout of an earlier run.
//!
//! So with default settings, no node asks another.

use anyhow::Result;
use cpusetctl_linux::{
    problem::{ErrorKind, NodeFault},
    text,
};
use cpusetctl_node::store::Record;
use cpusetctl_pbs::{
    Answer, ExecHost, Job, JobId, Server, access,
    comment::{self, Entry},
    momctl::{Address, MOST_ASKED},
    server,
};

use super::{
    allocation::{Allocation, Source},
    sisters,
};

/// The step of a sister that needs a layout: tells the job's first node so.
pub fn call_for_layout(server: &Server, allocation: &Allocation, record: &Record) -> Result<()> {
    let (job, host) = (&allocation.job, &record.run.host);
    let old = match allocation.source {
        Source::Qstat => job.comment.clone().unwrap_or_default(),
        Source::JobFile | Source::Pbsnodes => {
            shown(server.retry(|| server.comment(&job.id))?, host)?
        }
    };
    if !comment::has_layout(&old) {
        let text = comment::write(own_entry(record).as_slice(), &ExecHost::default(), &old);
        server.retry(|| server.set_comment(&job.id, &text, host))?;
    }
    if allocation.likely_hosts() > MOST_ASKED {
        sisters::hasten_own_report(server, host);
    }
    Ok(())
}

/// The first node's step: makes the server show the truth about the job's CPUs.
///
/// A job that needs no layout starts even if the server and the sisters don't answer.
pub fn publish(server: &Server, allocation: &Allocation, record: &Record) -> Result<()> {
    let (id, host) = (&allocation.job.id, &record.run.host);
    let mut is_needed = record.placement.published;
    let read_job = || shown(server.retry(|| server.job(id))?, host);
    let job = match allocation.source {
        Source::Qstat => allocation.job.clone(),
        _ if is_needed => read_job()?,
        // The server has refused to show the job, and no file names its other hosts.
        Source::Pbsnodes => return Ok(()),
        // The mom's file has no comment.
        Source::JobFile => match server.job(id) {
            Ok(Answer::Found(job)) => job,
            _ if sisters_need_layout(server, &allocation.job, host) => {
                is_needed = true;
                read_job()?
            }
            _ => return Ok(()),
        },
    };
    let old = job.comment.as_deref().unwrap_or("");
    if !is_needed && !comment::has_layout(old) {
        // An earlier attempt to start can have left a refusal or a kill in the comment. The job
        // starts even if this node may not remove that.
        if comment::refusal(old).is_some() || comment::has_kill(old) {
            let _ = server.set_comment(id, &comment::write(&[], &job.exec_host, old), host);
        }
        return Ok(());
    }
    let with_all_hosts = match allocation.source {
        Source::JobFile => &allocation.job,
        Source::Qstat | Source::Pbsnodes => &job,
    };
    let mut of_sisters = sisters::cpusets(server, &job, others(with_all_hosts, host))?;
    let layout = (with_all_hosts.exec_host.0.iter()).filter_map(|each| match each.name == *host {
        true => own_entry(record),
        false => of_sisters.remove(each.name.as_str()),
    });
    write(server, &job, &layout.collect::<Vec<_>>(), host)
}

/// Writes into the job's comment why `host` has refused the job, so that its owner can see that.
/// Nothing is tried if the start failed for want of the server, its clients or permission.
pub fn note_refusal(server: &Server, id: &JobId, host: &str, error: &anyhow::Error) {
    if !matches!(
        NodeFault::of(error),
        Some(NodeFault::Clients | NodeFault::Permission | NodeFault::Server)
    ) && let Ok(Answer::Found(old)) = server.comment(id)
    {
        let text = comment::with_refusal(&old, host, &text::cause(error));
        let _ = server.set_comment(id, &text, host);
    }
}

/// For a first node that can't read the comment, asks the sisters themselves. Only an operator's
/// prologue can have passed with a layout, and a site with default settings has no such nodes.
fn sisters_need_layout(server: &Server, job: &Job, host: &str) -> bool {
    let mut sisters = others(job, host);
    if !sisters.is_empty()
        && let Ok(attributes) = server.within(sisters::PATIENCE).attributes()
    {
        sisters.retain(|(name, _)| access::is_operator(&attributes, name));
    }
    sisters::any_needs_layout(server, &job.id, &sisters)
}

/// The moms of the job's hosts, without that of `host`.
fn others<'a>(job: &'a Job, host: &str) -> Vec<Address<'a>> {
    job.moms().filter(|(name, _)| *name != host).collect()
}

/// The job's cpuset on this node. There is none in observe mode.
fn own_entry(record: &Record) -> Option<Entry> {
    let placement = &record.placement;
    placement.cgroup.as_ref().map(|_| Entry {
        host: record.run.host.clone(),
        cpus: placement.layout.cpus.clone(),
        mems: Some(placement.layout.mems.clone()),
    })
}

/// A node that publishes has to be an operator, and the server shows an operator every job.
fn shown<T>(answer: Answer<T>, host: &str) -> Result<T> {
    match answer {
        Answer::Found(found) => Ok(found),
        Answer::Unknown => Err(server::unknown_job()),
        Answer::Refused => Err(access::not_an_operator(host)),
    }
}

/// Writes the layout into the job's comment, and reads it back.
fn write(server: &Server, job: &Job, layout: &[Entry], host: &str) -> Result<()> {
    let text = comment::write(layout, &job.exec_host, job.comment.as_deref().unwrap_or(""));
    server.retry(|| server.set_comment(&job.id, &text, host))?;
    match server.retry(|| server.job(&job.id))? {
        Answer::Found(shown) if shown.published == layout => Ok(()),
        Answer::Unknown => Err(server::unknown_job()),
        _ => Err(ErrorKind::Node.error(
            "qalter succeeded, but qstat doesn't show the layout",
            "see that qalter in pbs_bin is Torque's own, and that nothing else rewrites comments as jobs start",
        )),
    }
}
