//! Audits this node as it is now, whoever made its cpusets. It changes nothing, and needs no root.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::{Node, Resident, escaped};
use crate::{
    audit::{self, Audit, Finding, Kind, Scope},
    pbs::{Answer, Job, JobId, ServerNode, Status, same_host, saved::Saved},
    problem::Blame,
};

#[derive(Default)]
pub struct Inspection {
    pub audit: Audit,
    pub answers: BTreeMap<JobId, Answer<Job>>,
    /// The server's name for this node.
    pub host: String,
}

/// `residents` were read before this call. With `whole_node`, jobs that are not among them count too.
pub fn inspect(node: &Node, residents: &[Resident], whole_node: bool) -> Result<Inspection> {
    let server = node.server();
    let mut here = server.node(&node.settings.node_name()?)?;
    check_name(&here.name, residents)?;
    if !whole_node {
        here.jobs.retain(|(id, _)| residents.iter().any(|resident| resident.id == *id));
    }
    let ids: BTreeSet<_> =
        residents.iter().map(|resident| &resident.id).chain(here.jobs.iter().map(|(id, _)| id)).collect();
    let mut answers = server.answers(&ids.into_iter().collect::<Vec<_>>())?;

    // The server's answer can be older than a job that has started or ended meanwhile.
    let mut settled = Vec::new();
    let before: BTreeMap<_, _> = residents.iter().map(|resident| (&resident.id, resident.run())).collect();
    for id in answers.keys().cloned().collect::<Vec<_>>() {
        let now = node.resident(&id)?;
        if now.run() != before.get(&id).copied().unwrap_or(super::resident::Run::None) {
            answers.remove(&id);
        } else if before.contains_key(&id) {
            settled.push(now);
        }
    }
    here.jobs.retain(|(id, _)| answers.contains_key(id));

    let as_job = |(id, answer): (&JobId, &Answer<Job>)| match answer {
        Answer::Found(job) => Some(job.clone()),
        Answer::Unknown => Some(Job { state: "C".into(), ..Job::new(id.clone()) }),
        Answer::Refused => None,
    };
    let host = here.name.clone();
    let status = Status { report: Some(Ok(node.report_on(&settled)?)), ..Status::default() };
    let mut saved =
        Saved::of(answers.iter().filter_map(as_job).collect(), vec![ServerNode { status, ..here }]);
    let mut audit = audit::audit(&mut saved, &Scope::Node(host.clone()));

    for (resident, pids) in escaped::find(node, &settled, &answers)? {
        let cpus =
            resident.cpuset.as_ref().map(|cpuset| cpuset.effective()).transpose()?.map(|extent| extent.cpus);
        audit
            .findings
            .push(Finding { pids, ..Finding::new(Kind::Escaped, &resident.id, &host, None, cpus.as_ref()) });
    }
    Ok(Inspection { audit, answers, host })
}

/// Under another node's name, every job here would look as if it ran elsewhere.
pub fn check_name(name: &str, residents: &[Resident]) -> Result<()> {
    let started_as: Vec<_> = residents
        .iter()
        .filter_map(|resident| resident.record.as_ref())
        .filter(|record| record.cgroup.is_some())
        .map(|record| &record.host)
        .collect();
    match started_as.first() {
        Some(other) if !started_as.iter().any(|host| same_host(host, name)) => Err(Blame::Input.error(
            format!("this node goes by {name}, but its jobs were started on {other}"),
            "set node_name in the settings to this node's own name, or remove it",
        )),
        _ => Ok(()),
    }
}
