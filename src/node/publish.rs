//! Writes a job's layout on all its nodes into its comment. At a start only its first node does,
//! since the last writer would win.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use anyhow::{Context, Result};

use super::{
    Node, Record,
    allocation::{Allocation, Source},
    state,
};
use crate::{
    pbs::{
        Answer, Host, Job, JobId, Server, access, comment, comment::Entry, find_host, same_host,
        server,
    },
    problem::{Blame, Lasting},
    sys::syslog,
    text,
};

/// Each momctl takes one of the few hundred free ports below 1,024.
const MAX_AT_ONCE: usize = 128;

/// A job's cpuset on one host.
#[derive(Default)]
struct Part {
    /// `None` on a host that confines nothing, such as one in observe mode.
    entry: Option<Entry>,
    must_be_published: bool,
}

/// Makes what the server shows true: it writes the layout if any of the job's nodes needs that, or if an
/// earlier run has left its own. A job that needs neither starts even if nobody answers.
pub fn publish(node: &Node, allocation: &Allocation, record: &Record) -> Result<()> {
    let (server, id) = (node.server(), &allocation.job.id);
    let mut hosts = allocation.job.clone();
    let mut shown = (allocation.source == Source::Qstat).then(|| allocation.job.clone());
    if allocation.source == Source::Pbsnodes {
        if !record.published {
            return Ok(());
        }
        hosts = shown.insert(read_job(node, &server, id, record)?).clone();
    }
    let parts = parts(node, &server, &hosts, record)?;
    let is_needed = parts.iter().flatten().any(|part| part.must_be_published);
    let shown = match shown {
        Some(job) => job,
        None if is_needed => read_job(node, &server, id, record)?,
        // The mom's copy has no comment, and doesn't tell a rerun from a first run.
        None => match server.job(id) {
            Ok(Answer::Found(job)) => job,
            _ => hosts,
        },
    };
    if !is_needed && shown.published.is_empty() {
        if let Some(error) = parts.iter().find_map(|part| part.as_ref().err()) {
            syslog::warning(&format!(
                "job {id}: taken to run on its exec_host numbers: {}",
                text::message(error)
            ));
        }
        return Ok(());
    }
    let layout = parts
        .into_iter()
        .filter_map(|part| part.map(|part| part.entry).transpose());
    write(
        node,
        &server,
        &shown,
        &layout.collect::<Result<Vec<_>>>()?,
        &record.host,
    )
}

/// For jobs that got more memory nodes here. They run on whether or not it works, and `reconcile` tries again.
pub fn follow_memory_nodes(node: &Node, ids: &[JobId]) {
    let follow = |id: &JobId| {
        // OpenPBS's periodic hook publishes what the kernel has.
        let Some(record) = state::record(id)?.filter(|record| record.openpbs_run.is_none()) else {
            return Ok(());
        };
        let server = node.server();
        let Answer::Found(job) = server.job(id)? else {
            return Ok(());
        };
        let mut layout = job.published.clone();
        for entry in layout
            .iter_mut()
            .filter(|entry| same_host(&entry.host, &record.host))
        {
            entry.mems = Some(record.layout.mems.clone());
        }
        if layout == job.published {
            Ok(())
        } else {
            write(node, &server, &job, &layout, &record.host)
        }
    };
    // A server that hangs is waited for once.
    if let Err(error) = ids
        .iter()
        .filter(|_| node.server().is_installed())
        .try_for_each(follow)
    {
        syslog::warning(&format!(
            "published memory nodes may be out of date: {}",
            text::message(&error)
        ));
    }
}

fn read_job(node: &Node, server: &Server, id: &JobId, record: &Record) -> Result<Job> {
    match node.retry(|| server.job(id))? {
        Answer::Found(job) => Ok(job),
        Answer::Unknown => Err(server::unknown_job()),
        Answer::Refused => Err(access::not_an_operator(&record.host)),
    }
}

fn write(node: &Node, server: &Server, job: &Job, layout: &[Entry], host: &str) -> Result<()> {
    let text = comment::write(layout, job.comment.as_deref().unwrap_or(""));
    node.retry(|| server.set_comment(&job.id, &text, host))?;
    // Another node can have added memory nodes by now.
    let cpus = |layout: &[Entry]| {
        layout
            .iter()
            .map(|entry| (entry.host.clone(), entry.cpus.clone()))
            .collect::<Vec<_>>()
    };
    match node.retry(|| server.job(&job.id))? {
        Answer::Found(shown) if cpus(&shown.published) == cpus(layout) => Ok(()),
        Answer::Unknown => Err(server::unknown_job()),
        _ => Err(Blame::Node.error(
            "qalter succeeded, but qstat doesn't show the layout",
            "see that qalter in pbs_bin is Torque's own, and that nothing else rewrites comments as jobs start",
        )),
    }
}

/// In the order of `exec_host`. Sisters are asked again only when the layout is known to be needed.
fn parts(node: &Node, server: &Server, job: &Job, record: &Record) -> Result<Vec<Result<Part>>> {
    let hosts = &job.exec_host.0;
    let nodes = match hosts.len() > 1 && job.exec_port.is_empty() {
        true if record.published => node.retry(|| server.nodes())?,
        true => server.nodes().unwrap_or_default(),
        false => Vec::new(),
    };
    let part = |host: &Host| {
        if host.name == record.host {
            let (cpus, mems) = (record.layout.cpus.clone(), Some(record.layout.mems.clone()));
            let entry = record.cgroup.as_ref().map(|_| Entry {
                host: host.name.clone(),
                cpus,
                mems,
            });
            return Ok(Part {
                entry,
                must_be_published: record.published,
            });
        }
        let port = job
            .port_of(host)
            .or_else(|| find_host(&nodes, |node| &node.name, &host.name)?.port);
        let ask = || ask_sister(server, job, host, port);
        if record.published {
            node.retry(ask)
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
        // Its prologue has passed, and in observe mode that needn't have left a record.
        None => Ok(Part::default()),
        Some(reported) if reported.flags.unconfined => Ok(Part::default()),
        Some(_) => Err(Lasting::No.mark(Blame::Passing.error(
            format!("it has no cpuset on {}", host.name),
            format!("run cpusetctl doctor on {}", host.name),
        ))),
    }
}

/// The results are in the order of `hosts`.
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
