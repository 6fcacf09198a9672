//! `remove_leftovers`: removes a user's files in `/dev/shm` and SysV IPC objects, once the user's last
//! job on this node has ended. This file decides when. `sys/leftovers/` decides what, and removes it.
//!
//! The work is done by the *sweeper*, a child process that nobody waits for. It notes itself in the
//! store before it looks for the user's jobs. So it either sees a job, or is killed by that job's
//! start (`store/sweepers.rs`).

use std::{
    collections::BTreeSet,
    fmt,
    path::PathBuf,
    thread,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use cpusetctl_place::Mode;

use crate::{
    JobId, LocalJob, MomsJobs, Node,
    sys::{
        Deadline,
        background::Background,
        files, leftovers,
        process::{self, Identity, Pid},
        syslog,
    },
};

/// How long the sweeper waits for an obstacle to go. After a job's epilogue the mom still copies the
/// job's files, as the job's user.
const PATIENCE: Duration = Duration::from_secs(400);
const BETWEEN_QUESTIONS: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// A reason why the user's leftovers may still be needed.
#[derive(Debug, PartialEq)]
enum Obstacle {
    UsersJob,
    /// A job that may be the user's. It has this id, or the mom has this file for it.
    UnknownJob(String),
    Process(Pid),
}

/// Starts the sweeper for the owner of `job`, which has just ended. A failure is only logged.
pub(crate) fn start_sweeper(node: &Node, job: &LocalJob) {
    let is_on = node.settings.remove_leftovers && node.settings.mode != Mode::Observe;
    let Some(uid) = job
        .uid()
        .filter(|_| is_on && !job.is_recorded_as_unconfined())
    else {
        return;
    };
    let warn = |error: anyhow::Error| {
        syslog::warning(&format!(
            "job {}: the leftovers of uid {uid} stay: {error:#}",
            job.id
        ));
    };
    let ended = SystemTime::now();
    let work = || sweep(node, &job.id, uid, ended).unwrap_or_else(warn);
    let _ = Background::start(None, work).map_err(warn);
}

fn sweep(node: &Node, id: &JobId, uid: u32, ended: SystemTime) -> Result<()> {
    let has_job = || anyhow::Ok(among_jobs(&node.all()?, uid) == Some(Obstacle::UsersJob));
    if !leftovers::is_ordinary_user(uid) || has_job()? {
        return Ok(());
    }
    let deadline = Deadline::after(PATIENCE);
    let sweeper = Identity::of(process::own_pid()).context("can't read /proc")?;
    node.lock(deadline)?.note_sweeper(uid, sweeper)?;
    // This comes after the lock, so that no start waits for a process of low priority.
    leftovers::yield_to_jobs();

    match wait_for_obstacles(node, uid, deadline)? {
        Some(Obstacle::UsersJob) => {}
        Some(obstacle) => syslog::info(&format!(
            "job {id}: any leftovers of uid {uid} stay, because {obstacle}"
        )),
        None => {
            let swept = leftovers::remove_as_user(uid, ended)?;
            if !swept.is_empty() {
                syslog::info(&format!("job {id}: leftovers of uid {uid}: {swept}"));
            }
        }
    }
    Ok(())
}

/// Returns the obstacle that is still there at `deadline`. A job of the user's is returned at once,
/// since that job's end will start another sweeper.
fn wait_for_obstacles(node: &Node, uid: u32, deadline: Deadline) -> Result<Option<Obstacle>> {
    let mut untracked = UntrackedJobs::of(node)?;
    let mut pause = FIRST_PAUSE;
    loop {
        let jobs = node.all()?;
        let obstacle = among_jobs(&jobs, uid)
            .or_else(|| untracked.first(node, &jobs))
            .or_else(|| leftovers::process_of(uid).map(Obstacle::Process));
        if matches!(obstacle, None | Some(Obstacle::UsersJob)) || deadline.has_passed() {
            return Ok(obstacle);
        }
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

fn among_jobs(jobs: &[LocalJob], uid: u32) -> Option<Obstacle> {
    if jobs.iter().any(|job| job.uid() == Some(uid)) {
        return Some(Obstacle::UsersJob);
    }
    let unknown = jobs.iter().find(|job| job.uid().is_none())?;
    Some(Obstacle::UnknownJob(unknown.id.to_string()))
}

/// The jobs that the mom had when the sweeper began, and that we know nothing of. Such a job is about
/// to start, or began before `setup`, or has ended and is having its files staged out.
struct UntrackedJobs {
    moms_files: Vec<PathBuf>,
    tracked: BTreeSet<JobId>,
    next_question: Deadline,
}

impl UntrackedJobs {
    fn of(node: &Node) -> Result<Self> {
        let directory = node.mom.home().jobs_directory();
        let mut names = files::names(&directory)?;
        names.retain(|name| name.ends_with(".JB"));
        Ok(Self {
            moms_files: names.iter().map(|name| directory.join(name)).collect(),
            tracked: BTreeSet::new(),
            next_question: Deadline::after(BETWEEN_QUESTIONS),
        })
    }

    /// Leaves out the jobs that the mom has dropped, and those that are among `jobs` by now.
    fn first(&mut self, node: &Node, jobs: &[LocalJob]) -> Option<Obstacle> {
        for job in jobs
            .iter()
            .filter(|job| self.tracked.insert(job.id.clone()))
        {
            let known = node.mom.home().files_describing(&job.id);
            self.moms_files.retain(|file| !known.contains(file));
        }
        self.moms_files.retain(|file| file.exists());
        if !self.moms_files.is_empty() && self.next_question.has_passed() {
            self.keep_only_listed(node);
            self.next_question = Deadline::after(BETWEEN_QUESTIONS);
        }
        Some(Obstacle::UnknownJob(
            self.moms_files.first()?.display().to_string(),
        ))
    }

    /// An OpenPBS mom never drops an ended job whose sisters' end hooks have finished before its own:
    /// each periodic hook restarts the timer that should do so. There, only the jobs that the server
    /// lists on this node count.
    fn keep_only_listed(&mut self, node: &Node) {
        if node.mom.behaviour().grants_slots {
            return;
        }
        let deadline = Deadline::after(node.settings.start_timeout);
        if let Ok(listing) = node.mom.server_view(deadline).ask_about_node(&node.host) {
            let listed = MomsJobs::listed(&listing.jobs);
            self.moms_files.retain(|file| listed.own(file));
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UsersJob => write!(out, "the user has a job here"),
            Self::UnknownJob(name) => write!(out, "another job may be the user's: {name}"),
            Self::Process(pid) => write!(out, "the user has process {pid} here"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{PHASES, UID, id, job_in};

    #[test]
    fn a_job_in_any_phase_keeps_its_owners_leftovers_and_no_other_users() {
        for phase in PHASES {
            let jobs = [job_in(phase, 1, "0")];
            assert_eq!(
                among_jobs(&jobs, UID),
                Some(Obstacle::UsersJob),
                "{phase:?}"
            );
            assert_eq!(among_jobs(&jobs, UID + 1), None, "{phase:?}");
        }
    }

    #[test]
    fn a_job_without_a_known_owner_may_be_anyones() {
        let expected = Obstacle::UnknownJob(id(2).to_string());
        assert_eq!(among_jobs(&[LocalJob::absent(&id(2))], UID), Some(expected));
    }
}
