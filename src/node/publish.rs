//! Writes a job's layout on all its nodes into its comment. Only its first node does, since the
//! last writer would win.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use anyhow::{Context, Result};

use super::{
    Node, Record,
    allocation::{Allocation, Source},
};
use crate::{
    pbs::{Answer, Host, Job, Server, access, comment, comment::Entry, find_host, server},
    problem::Blame,
};

/// Each momctl takes one of the few hundred free ports below 1,024.
const MAX_AT_ONCE: usize = 128;

pub fn publish(node: &Node, allocation: &Allocation, record: &Record) -> Result<()> {
    let (server, id) = (node.server(), &allocation.job.id);
    let mut job = match allocation.source {
        Source::Qstat => allocation.job.clone(),
        Source::JobFile | Source::Pbsnodes => match node.retry(|| server.job(id))? {
            Answer::Found(job) => job,
            Answer::Unknown => return Err(server::unknown_job()),
            Answer::Refused => return Err(access::not_an_operator(&record.host)),
        },
    };
    if allocation.source == Source::JobFile {
        // qstat has no ports.
        (job.exec_host, job.exec_port) = (allocation.job.exec_host.clone(), allocation.job.exec_port.clone());
    }
    let layout = layout(node, &server, &job, record)?;
    node.retry(|| {
        server.set_comment(id, &comment::write(&layout, job.comment.as_deref().unwrap_or("")), &record.host)
    })
}

fn layout(node: &Node, server: &Server, job: &Job, record: &Record) -> Result<Vec<Entry>> {
    let hosts = &job.exec_host.0;
    let lacks_ports = hosts.len() > 1 && job.exec_port.is_empty();
    let nodes = if lacks_ports { node.retry(|| server.nodes())? } else { Vec::new() };
    let entry = |host: &Host| {
        if host.name == record.host {
            let (cpus, mems) = (record.layout.cpus.clone(), Some(record.layout.mems.clone()));
            return Ok(Some(Entry { host: host.name.clone(), cpus, mems }));
        }
        let port = job.port_of(host).or_else(|| find_host(&nodes, |node| &node.name, &host.name)?.port);
        node.retry(|| ask_sister(server, job, host, port))
    };
    let entries = if hosts.len() == 1 { vec![entry(&hosts[0])] } else { all_at_once(hosts, entry)? };
    entries.into_iter().filter_map(Result::transpose).collect()
}

/// `None` for a sister that confines nothing, such as one that is still in observe mode.
fn ask_sister(server: &Server, job: &Job, host: &Host, port: Option<u16>) -> Result<Option<Entry>> {
    let report = server.report_of(&host.name, port)?;
    match report.jobs.into_iter().find(|reported| reported.id == job.id) {
        Some(reported) if !reported.cpus.is_empty() && !reported.flags.stuck => {
            Ok(Some(Entry { host: host.name.clone(), cpus: reported.cpus, mems: Some(reported.mems) }))
        }
        Some(reported) if reported.flags.unconfined => Ok(None),
        _ => Err(Blame::Passing.error(
            format!("it has no cpuset on {}", host.name),
            format!("run cpusetctl doctor on {}", host.name),
        )),
    }
}

/// The results are in the order of `hosts`.
fn all_at_once<T: Send>(hosts: &[Host], ask: impl Fn(&Host) -> T + Sync) -> Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let work = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        indices.map_while(|index| Some((index, ask(hosts.get(index)?)))).collect::<Vec<_>>()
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
