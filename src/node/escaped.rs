//! Finds processes of a job that are outside its cpuset.
//!
//! A process is a job's if it belongs to the job's user, and is in one of the job's sessions, is a child
//! of one of its processes or was started with its `PBS_JOBID`.
//! One that is in another job's cpuset is that job's.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;

use super::{Node, Resident};
use crate::{
    pbs::{Answer, Job, JobId},
    sys::process::{self, Pid},
};

pub fn find<'a>(
    node: &Node,
    residents: &'a [Resident],
    answers: &BTreeMap<JobId, Answer<Job>>,
) -> Result<Vec<(&'a Resident, Vec<Pid>)>> {
    let (mut by_session, mut by_id) = (HashMap::new(), HashMap::new());
    for (index, resident) in residents.iter().enumerate() {
        let answer = answers.get(&resident.id);
        let job = answer.and_then(Answer::found);
        let is_live = job.map_or(matches!(answer, Some(Answer::Refused)), Job::is_on_nodes);
        let is_under_way = resident.record.is_some() && !resident.is_ready();
        let Some(cpuset) = resident
            .cpuset
            .as_ref()
            .filter(|_| is_live && !is_under_way)
        else {
            continue;
        };
        let looked_up = || node.uid_of(&job?.user).ok();
        let Some(uid) = resident
            .record
            .as_ref()
            .and_then(|record| record.uid)
            .or_else(looked_up)
        else {
            continue;
        };
        let leader = resident
            .record
            .as_ref()
            .and_then(|record| record.leader)
            .filter(|leader| leader.is_alive());
        // A session's number is its leader's pid.
        by_session.extend(
            cpuset
                .processes()?
                .into_iter()
                .chain(leader.map(|leader| leader.pid))
                .map(|pid| (pid, (index, uid))),
        );
        let on_first_node = job.filter(|job| {
            job.exec_host
                .0
                .first()
                .zip(resident.record.as_ref())
                .is_some_and(|(first, record)| first.name == record.host)
        });
        by_session.extend(
            on_first_node
                .and_then(|job| job.session)
                .map(|session| (session, (index, uid))),
        );
        by_id.insert(resident.id.as_str(), (index, uid));
    }
    if by_id.is_empty() {
        return Ok(Vec::new());
    }

    let jobs_parent = node
        .parent()
        .map(|parent| parent.address.cgroup)
        .unwrap_or_default();
    let mut escaped: BTreeMap<usize, Vec<Pid>> = BTreeMap::new();
    for found in process::all().filter(|found| !found.is_zombie && !node.mom.is_daemon(found.pid)) {
        let Some(uid) = process::real_uid(found.pid)
            .filter(|&uid| by_id.values().any(|&(_, owner)| owner == uid))
        else {
            continue;
        };
        if process::cpuset(found.pid)
            .is_none_or(|cgroup| cgroup != jobs_parent && cgroup.starts_with(&jobs_parent))
        {
            continue;
        }
        let by_variable = || by_id.get(process::variable(found.pid, "PBS_JOBID")?.as_str());
        // The starter is on its way in.
        let is_entering = || {
            process::status_field(found.pid, "Name:")
                .is_some_and(|name| name.starts_with("cpusetctl-"))
        };
        if let Some(&(index, owner)) = by_session
            .get(&found.session)
            .or(by_session.get(&found.parent))
            .or_else(by_variable)
            && owner == uid
            && !residents[index]
                .cpuset
                .as_ref()
                .is_some_and(|cpuset| cpuset.contains(found.pid))
            && !is_entering()
        {
            escaped.entry(index).or_default().push(found.pid);
        }
    }
    Ok(escaped
        .into_iter()
        .map(|(index, pids)| (&residents[index], pids))
        .collect())
}
