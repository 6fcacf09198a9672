//! Finds the processes of a job that are outside its cgroup.
//!
//! A process belongs to a job if it runs as the job's user and one of these holds:
//!
//! - it is in one of the job's sessions;
//! - it is a child of one of the job's processes;
//! - it was started with the job's `PBS_JOBID`.
//!
//! A child of one of the job's processes belongs to the job under any uid but root's, and so do its
//! own children. A rootless container is the usual case: it has none of the job's sessions or
//! variables, and it can run under one of the user's subordinate uids.
//!
//! A process in another job's cgroup always belongs to that other job.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use cpusetctl_linux::sys::process::{self, Identity, Pid, Process};
use cpusetctl_moms::{PbsNode, escaped::outside_all_jobs};
use cpusetctl_node::LocalJob;
use cpusetctl_pbs::{Answer, Job, JobId};

/// The signs by which we tell which job a process belongs to.
#[derive(Default)]
struct Signs<'a> {
    /// The job of each known pid. A session's number is its leader's pid, so this map serves for
    /// both sessions and parents.
    by_pid: HashMap<Pid, &'a JobId>,
    /// The job of each process that is in a job's cgroup, or has been found to have escaped. Unlike
    /// the number of a session, such a pid can't have passed to a stranger long ago.
    members: HashMap<Pid, &'a LocalJob>,
    /// Each job under its id, with the uid of its user.
    by_id: HashMap<&'a str, (&'a LocalJob, u32)>,
}

/// Returns the escaped processes of each job in `local`. `uid_of` looks a user up by name.
pub fn find(
    node: &PbsNode,
    local: &[LocalJob],
    answers: &BTreeMap<JobId, Answer<Job>>,
    uid_of: impl Fn(&str) -> Result<u32>,
) -> Result<BTreeMap<JobId, Vec<Identity>>> {
    let mut signs = Signs::default();
    for job in local {
        signs.add(job, answers.get(&job.id), &uid_of)?;
    }
    let mut escaped = BTreeMap::<_, Vec<_>>::new();
    if signs.by_id.is_empty() {
        return Ok(escaped);
    }
    let is_wanted = |uid| uid != 0 || signs.by_id.values().any(|&(_, owner)| owner == 0);
    let mut outside = outside_all_jobs(node, is_wanted);
    // A parent has to be judged before its children.
    outside.sort_by_key(|(found, _)| (found.started, found.pid));
    for (found, uid) in outside {
        if let Some(job) = signs.escaped_from(found, uid) {
            signs.members.insert(found.pid, job);
            escaped
                .entry(job.id.clone())
                .or_default()
                .push(found.identity());
        }
    }
    Ok(escaped)
}

impl<'a> Signs<'a> {
    /// Adds a job's signs, if the job is confined here and the server may still be running it.
    fn add(
        &mut self,
        job: &'a LocalJob,
        answer: Option<&Answer<Job>>,
        uid_of: impl Fn(&str) -> Result<u32>,
    ) -> Result<()> {
        let described = answer.and_then(Answer::found);
        let is_live = described.map_or(matches!(answer, Some(Answer::Refused)), Job::is_on_nodes);
        if !is_live || !job.phase().is_settled() || job.cgroup.is_none() {
            return Ok(());
        }
        let record = job.record.as_ref();
        let looked_up = || uid_of(&described?.user).ok();
        let Some(uid) = job.uid().or_else(looked_up) else {
            return Ok(());
        };

        let mut pids = job.read_processes()?;
        self.members.extend(pids.iter().map(|&pid| (pid, job)));
        let leader = record
            .and_then(|record| record.run.leader)
            .filter(|leader| leader.is_alive());
        pids.extend(leader.map(|leader| leader.pid));
        // The session that the server shows is on the job's first node, and means nothing on any
        // other node.
        if let (Some(described), Some(record)) = (described, record)
            && described
                .exec_host
                .0
                .first()
                .is_some_and(|first| first.name == record.run.host)
        {
            pids.extend(described.session);
        }
        self.by_pid
            .extend(pids.into_iter().map(|pid| (pid, &job.id)));
        self.by_id.insert(job.id.as_str(), (job, uid));
        Ok(())
    }

    /// Returns the job that `found` has escaped from. `uid` is the real uid of that process.
    fn escaped_from(&self, found: Process, uid: u32) -> Option<&'a LocalJob> {
        let pid = found.pid;
        let parents_job = self.members.get(&found.parent).copied();
        let job = self
            .owners_job(found, uid)
            .or(parents_job.filter(|_| uid != 0))?;
        // Our starter and its helper haven't escaped: they are about to enter the cgroup.
        let is_entering = process::name(pid).is_some_and(|name| name.starts_with("cpusetctl-"));
        (!job.cgroup.as_ref()?.contains(pid) && !is_entering).then_some(job)
    }

    /// Returns the job of `uid` that the process's session, parent or `PBS_JOBID` points to.
    fn owners_job(&self, found: Process, uid: u32) -> Option<&'a LocalJob> {
        // The environment of a user who has no job here is left unread.
        self.by_id.values().find(|&&(_, owner)| owner == uid)?;
        let id = match self
            .by_pid
            .get(&found.session)
            .or(self.by_pid.get(&found.parent))
        {
            Some(id) => id.to_string(),
            None => process::variable(found.pid, "PBS_JOBID")?,
        };
        let &(job, owner) = self.by_id.get(id.as_str())?;
        (owner == uid).then_some(job)
    }
}
