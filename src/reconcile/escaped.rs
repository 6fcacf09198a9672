//! Finds processes of a job that are outside its cgroup.
//!
//! A process is a job's if it belongs to the job's user, and is in one of the job's sessions, is a
//! child of one of its processes or was started with its `PBS_JOBID`. One that is in another job's
//! cgroup is that job's.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use anyhow::Result;
use cpusetctl_moms::PbsNode;

use crate::{
    lifecycle::LocalJob,
    pbs::{Answer, Job, JobId, MomHome},
    sys::process::{self, Identity, Pid, Process},
};

/// The signs by which a process is known as a job's.
#[derive(Default)]
struct Signs<'a> {
    /// A session's number is its leader's pid, so this finds both sessions and parents.
    by_pid: HashMap<Pid, &'a JobId>,
    /// With each job's uid.
    by_id: HashMap<&'a str, (&'a LocalJob, u32)>,
}

/// `uid_of` looks a user up by name.
pub fn find(
    node: &PbsNode,
    mom: &MomHome,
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
    let parent = node
        .parent()
        .map(|parent| parent.name.to_path_buf())
        .unwrap_or_default();
    for found in process::all().filter(|found| !found.is_zombie && !mom.is_daemon(found.pid)) {
        if let Some(job) = signs.escaped_from(found, &parent) {
            escaped
                .entry(job.id.clone())
                .or_default()
                .push(found.identity());
        }
    }
    Ok(escaped)
}

impl<'a> Signs<'a> {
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
        let leader = record
            .and_then(|record| record.run.leader)
            .filter(|leader| leader.is_alive());
        pids.extend(leader.map(|leader| leader.pid));
        // The server's session number is one of the job's first node.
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

    /// `parent` is the cgroup that the jobs' own are in.
    fn escaped_from(&self, found: Process, parent: &Path) -> Option<&'a LocalJob> {
        let pid = found.pid;
        let uid = process::real_uid(pid)
            .filter(|&uid| self.by_id.values().any(|&(_, owner)| owner == uid))?;
        let cgroup = process::cpuset(pid)?;
        if cgroup != parent && cgroup.starts_with(parent) {
            return None;
        }
        let id = match self
            .by_pid
            .get(&found.session)
            .or(self.by_pid.get(&found.parent))
        {
            Some(id) => id.to_string(),
            None => process::variable(pid, "PBS_JOBID")?,
        };
        let &(job, owner) = self.by_id.get(id.as_str())?;
        // Our starter is on its way in.
        let is_entering = process::name(pid).is_some_and(|name| name.starts_with("cpusetctl-"));
        (owner == uid && !job.cgroup.as_ref()?.contains(pid) && !is_entering).then_some(job)
    }
}
