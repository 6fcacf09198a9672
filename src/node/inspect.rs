//! Audits this node as it is now, whoever made its cpusets. It changes nothing, and needs no root.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::{Node, Resident, claim, escaped, ownership, strays};
use crate::{
    audit::{self, Audit, Finding, Kind, Scope},
    pbs::{Answer, Job, JobId, ServerNode, Status, same_host, saved::Saved},
    placement::Mode,
    problem::Blame,
    sys::process,
    task_notes::TaskNotes,
};

const STRAYS_CURE: &str = "they are in the jobs' parent cpuset, and nothing shows whose they are: look at them with ps, and kill them or use cpusetctl attach";

#[derive(Default)]
pub struct Inspection {
    pub audit: Audit,
    pub answers: BTreeMap<JobId, Answer<Job>>,
    /// The server's name for this node.
    pub host: String,
    pub here: Option<ServerNode>,
}

/// `residents` were read before this call. With `whole_node`, jobs that are not among them count too.
pub fn inspect(node: &Node, residents: &[Resident], whole_node: bool) -> Result<Inspection> {
    let server = node.server();
    let mut here = server.node(&node.settings.node_name()?)?;
    check_name(&here.name, residents)?;
    if !whole_node {
        here.jobs
            .retain(|(id, _)| residents.iter().any(|resident| resident.id == *id));
    }
    let ids: BTreeSet<_> = residents
        .iter()
        .map(|resident| &resident.id)
        .chain(here.jobs.iter().map(|(id, _)| id))
        .collect();
    let mut answers = server.answers(&ids.into_iter().collect::<Vec<_>>())?;

    // The server's answer can be older than a job that has started or ended meanwhile.
    let mut settled = Vec::new();
    let before: BTreeMap<_, _> = residents
        .iter()
        .map(|resident| (&resident.id, resident.run()))
        .collect();
    for id in answers.keys().cloned().collect::<Vec<_>>() {
        let now = node.resident(&id)?;
        if now.run()
            != before
                .get(&id)
                .copied()
                .unwrap_or(super::resident::Run::None)
        {
            answers.remove(&id);
        } else if before.contains_key(&id) {
            settled.push(now);
        }
    }
    here.jobs.retain(|(id, _)| answers.contains_key(id));

    let as_job = |(id, answer): (&JobId, &Answer<Job>)| match answer {
        Answer::Found(job) => Some(job.clone()),
        Answer::Unknown if !here.lists(id) => Some(Job {
            state: "C".into(),
            ..Job::new(id.clone())
        }),
        Answer::Unknown | Answer::Refused => None,
    };
    let host = here.name.clone();
    let status = Status {
        report: Some(Ok(node.report_on(&settled)?)),
        ..Status::default()
    };
    let mut saved = Saved::of(
        answers.iter().filter_map(as_job).collect(),
        vec![ServerNode {
            status,
            ..here.clone()
        }],
    );
    let mut audit = audit::audit(&mut saved, &Scope::Node(host.clone()));

    let mut outside = escaped::find(node, &settled, &answers)?;
    let mut unowned = strays::all(node)?;
    for resident in settled
        .iter()
        .filter(|_| !unowned.is_empty())
        .collect::<Vec<_>>()
    {
        match outside
            .iter_mut()
            .find(|(other, _)| other.id == resident.id)
        {
            Some((_, pids)) => pids.extend(strays::of(node, resident)?),
            None => outside.push((resident, strays::of(node, resident)?)),
        }
    }
    for (resident, mut pids) in outside.into_iter().filter(|(_, pids)| !pids.is_empty()) {
        pids.sort_unstable();
        pids.dedup();
        unowned.retain(|pid| pids.binary_search(pid).is_err());
        let cpus = resident
            .cpuset
            .as_ref()
            .map(|cpuset| cpuset.effective())
            .transpose()?
            .map(|extent| extent.cpus);
        audit.findings.push(Finding {
            pids,
            ..Finding::new(Kind::Escaped, &resident.id, &host, None, cpus.as_ref())
        });
    }
    if whole_node && !unowned.is_empty() {
        let finding = Finding::new(Kind::Escaped, &JobId::none(), &host, None, None);
        audit.findings.push(Finding {
            pids: unowned,
            cure: STRAYS_CURE,
            ..finding
        });
    }
    for resident in &settled {
        let runs_here = match &answers[&resident.id] {
            Answer::Found(job) => {
                matches!(job.state.as_str(), "R" | "S") && job.exec_host.host(&host).is_ok()
            }
            Answer::Unknown | Answer::Refused => here.lists(&resident.id),
        };
        if runs_here && has_lost_its_ticket(node, resident) {
            audit
                .findings
                .push(Finding::new(Kind::Unready, &resident.id, &host, None, None));
        }
    }
    Ok(Inspection {
        audit,
        answers,
        host,
        here: Some(here),
    })
}

/// For a job that the server runs here. One whose start is under way has no ticket yet.
fn has_lost_its_ticket(node: &Node, job: &Resident) -> bool {
    if job.is_ready() || job.is_stuck() || ownership::other_mom(node, job).is_some() {
        return false;
    }
    let longest_start =
        (node.settings.start_timeout + node.settings.kill_timeout).as_nanos() as u64;
    match &job.record {
        Some(record) => {
            TaskNotes::read(job.id.as_str()).is_some()
                || process::uptime() > record.created + longest_start
        }
        None => {
            node.mom.is_wired()
                && node.settings.mode != Mode::Observe
                && !claim::has_only_moms_fork(node, job)
        }
    }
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
        Some(other) if !started_as.iter().any(|host| same_host(host, name)) => Err(Blame::Input
            .error(
                format!("this node goes by {name}, but its jobs were started on {other}"),
                "set node_name in the settings to this node's own name, or remove it",
            )),
        _ => Ok(()),
    }
}
