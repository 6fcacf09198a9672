//! Publishes a job's layout: writes the CPUs that the job has on each of its nodes into the job's
//! comment.
//!
//! At a start only the job's first node publishes. If every node wrote the comment, the last writer
//! would wipe out the others.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use anyhow::{Context, Result};
use cpusetctl_linux::{
    problem::{ErrorKind, NodeFault},
    sys::syslog,
    text,
};
use cpusetctl_node::store::Record;
use cpusetctl_pbs::{
    Answer, Host, Job, JobId, Server, access,
    comment::{self, Entry},
    find_host, server,
};

use super::allocation::{Allocation, Source};

/// How many sisters are asked at once. Each `momctl` needs a port below 1,024, and only a few
/// hundred of those ports are free.
const MAX_AT_ONCE: usize = 128;

/// A job's cpuset on one host.
#[derive(Default)]
struct Part {
    /// `None` if the host doesn't confine the job, for example in observe mode.
    entry: Option<Entry>,
    /// The host has placed the job in a way that the server can't show without a layout.
    must_be_published: bool,
}

/// Makes the server show the truth about the job's CPUs. The layout is written if any of the job's
/// nodes needs that, or if the comment still has the layout of an earlier run.
///
/// A job that needs neither starts even if the server and the sisters don't answer.
pub fn publish(server: &Server, allocation: &Allocation, record: &Record) -> Result<()> {
    let id = &allocation.job.id;
    let mut with_all_hosts = allocation.job.clone();
    // `shown` is the job as the server shows it, with its comment.
    let mut shown = (allocation.source == Source::Qstat).then(|| allocation.job.clone());
    if allocation.source == Source::Pbsnodes {
        if !record.placement.published {
            return Ok(());
        }
        with_all_hosts = shown.insert(read_job(server, id, record)?).clone();
    }
    let parts = parts(server, &with_all_hosts, record)?;
    let is_needed = parts.iter().flatten().any(|part| part.must_be_published);
    let shown = match shown {
        Some(job) => job,
        None if is_needed => read_job(server, id, record)?,
        // The mom's file has no comment, and doesn't tell a rerun from a first run. So only the
        // server knows whether an earlier run has left a layout.
        None => match server.job(id) {
            Ok(Answer::Found(job)) => job,
            _ => with_all_hosts,
        },
    };
    if !is_needed && shown.published.is_empty() {
        if let Some(error) = parts.iter().find_map(|part| part.as_ref().err()) {
            syslog::warning(&format!(
                "job {id}: taken to run on its exec_host numbers: {}",
                text::message(error)
            ));
        }
        // An earlier attempt to start can have left a refusal in the comment. The job starts even
        // if this node may not remove that refusal.
        let old = shown.comment.as_deref().unwrap_or("");
        if comment::refusal(old).is_some() {
            let _ = server.set_comment(id, &comment::write(&[], old), &record.run.host);
        }
        return Ok(());
    }
    let layout = parts
        .into_iter()
        .filter_map(|part| part.map(|part| part.entry).transpose());
    write(
        server,
        &shown,
        &layout.collect::<Result<Vec<_>>>()?,
        &record.run.host,
    )
}

/// Writes into the job's comment why `host` has refused the job, so that its owner can see that.
/// Nothing is tried if the start failed for want of the server, its clients or permission.
pub fn note_refusal(server: &Server, id: &JobId, host: &str, error: &anyhow::Error) {
    if !matches!(
        NodeFault::of(error),
        Some(NodeFault::Clients | NodeFault::Permission | NodeFault::Server)
    ) && let Ok(Answer::Found(job)) = server.job(id)
    {
        let old = job.comment.as_deref().unwrap_or("");
        let text = comment::with_refusal(old, host, &text::cause(error));
        let _ = server.set_comment(id, &text, host);
    }
}

fn read_job(server: &Server, id: &JobId, record: &Record) -> Result<Job> {
    match server.retry(|| server.job(id))? {
        Answer::Found(job) => Ok(job),
        Answer::Unknown => Err(server::unknown_job()),
        Answer::Refused => Err(access::not_an_operator(&record.run.host)),
    }
}

/// Writes the layout into the job's comment, and reads it back.
fn write(server: &Server, job: &Job, layout: &[Entry], host: &str) -> Result<()> {
    let text = comment::write(layout, job.comment.as_deref().unwrap_or(""));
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

/// Collects the job's cpuset on each host, in the order of `exec_host`. A sister that fails to
/// answer is asked again only if this node already knows that the layout has to be published.
fn parts(server: &Server, job: &Job, record: &Record) -> Result<Vec<Result<Part>>> {
    let hosts = &job.exec_host.0;
    // If the job doesn't name its moms' ports, the server's list of nodes does.
    let nodes = match hosts.len() > 1 && job.exec_port.is_empty() {
        true if record.placement.published => server.retry(|| server.nodes())?,
        true => server.nodes().unwrap_or_default(),
        false => Vec::new(),
    };
    let part = |host: &Host| {
        if host.name == record.run.host {
            let (cpus, mems) = (
                record.placement.layout.cpus.clone(),
                Some(record.placement.layout.mems.clone()),
            );
            let entry = record.placement.cgroup.as_ref().map(|_| Entry {
                host: host.name.clone(),
                cpus,
                mems,
            });
            return Ok(Part {
                entry,
                must_be_published: record.placement.published,
            });
        }
        let port = job
            .port_of(host)
            .or_else(|| find_host(&nodes, |node| &node.name, &host.name)?.port);
        let ask = || ask_sister(server, job, host, port);
        if record.placement.published {
            server.retry(ask)
        } else {
            ask()
        }
    };
    if let [only] = &hosts[..] {
        Ok(vec![part(only)])
    } else {
        all_at_once(hosts, part)
    }
}

fn ask_sister(server: &Server, job: &Job, host: &Host, port: Option<u16>) -> Result<Part> {
    let Some(report) = server.report_of(&host.name, port)? else {
        return Ok(Part::default());
    };
    match report
        .jobs
        .into_iter()
        .find(|reported| reported.id == job.id)
    {
        Some(reported) if !reported.cpus.is_empty() && !reported.flags.stuck => Ok(Part {
            entry: Some(Entry {
                host: host.name.clone(),
                cpus: reported.cpus,
                mems: Some(reported.mems),
            }),
            must_be_published: reported.flags.published,
        }),
        // The sister's prologue has passed. In observe mode a prologue can pass without leaving a
        // record.
        None => Ok(Part::default()),
        Some(reported) if reported.flags.unconfined => Ok(Part::default()),
        Some(_) => Err(NodeFault::NotThisNode.mark(ErrorKind::Transient.error(
            format!("it has no cpuset on {}", host.name),
            format!("run cpusetctl doctor on {}", host.name),
        ))),
    }
}

/// Calls `ask` for all `hosts` in parallel, and returns the results in the order of `hosts`.
fn all_at_once<T: Send>(hosts: &[Host], ask: impl Fn(&Host) -> T + Sync) -> Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let work = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        indices
            .map_while(|index| Some((index, ask(hosts.get(index)?))))
            .collect::<Vec<_>>()
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..hosts.len().min(MAX_AT_ONCE))
            .map(|_| thread::Builder::new().spawn_scoped(scope, work))
            .collect();
        let mut results = Vec::new();
        for worker in workers {
            results.extend(worker?.join().ok().context("a thread has panicked")?);
        }
        results.sort_by_key(|(index, _)| *index);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    })
}
