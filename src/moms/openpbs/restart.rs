//! Confines the jobs that the mom has restarted from a checkpoint.
//!
//! The mom starts their processes with no launch event. A job on several hosts gets a begin event,
//! and so has a cpuset that stays empty. A job on one host gets no event at all. It has no record
//! here, while the server still shows the CPUs that it had before the checkpoint.

use anyhow::Result;

use super::{OpenPbs, events::JobEvent};
use crate::{
    PbsNode,
    lifecycle::{LocalJob, Phase},
    pbs::{Job, JobId, Shown},
    placement::Mode,
    settings::Settings,
    sys::{
        Deadline,
        process::{self, Identity, Process},
        syslog,
    },
    text,
};

/// A job can fork faster than its processes are attached.
const MAX_PASSES: usize = 5;

pub struct Restarts<'a> {
    pub node: &'a PbsNode<'a>,
    pub mom: &'a OpenPbs<'a>,
    /// The node's, before any queue's section is applied.
    pub settings: &'a Settings,
    pub deadline: Deadline,
}

impl Restarts<'_> {
    /// `traceless` has the server's word about those of `ids` that have neither record nor cgroup.
    /// Returns the jobs that stay unconfined, although the server shows CPUs for them.
    pub fn confine(&self, ids: &[JobId], traceless: &[Job]) -> Vec<JobId> {
        let mut unconfined = Vec::new();
        for job in traceless.iter().filter(|job| self.is_restarted(job)) {
            if self.settings.mode == Mode::Observe {
                unconfined.push(job.id.clone());
            } else if let Err(error) = self.place(job) {
                warn(&job.id, &error);
                unconfined.push(job.id.clone());
            }
        }
        for id in ids {
            if let Err(error) = self.fill_if_empty(id) {
                warn(id, &error);
            }
        }
        unconfined
    }

    /// A job that began before `setup` has no CPUs shown. One whose begin event is under way has
    /// no processes.
    fn is_restarted(&self, job: &Job) -> bool {
        let has_cpus_shown = |host| matches!(job.shown_on(host), Shown::Published { .. });
        let has_processes = |uid| !self.processes_outside(&job.id, uid).is_empty();
        job.is_running()
            && job
                .exec_host
                .host(&self.node.host)
                .is_ok_and(has_cpus_shown)
            && self
                .settings
                .uid_of(&job.user, self.deadline)
                .is_ok_and(has_processes)
    }

    fn place(&self, job: &Job) -> Result<()> {
        let Some(vnodes) = &job.vnodes else {
            return Ok(());
        };
        let mut settings = self.settings.for_queue(&job.queue);
        settings.node_name = Some(self.node.host.clone());
        let mom = &OpenPbs::new(self.mom.home.clone(), &settings);
        let event = JobEvent {
            node: &PbsNode::of(mom)?,
            mom,
            id: &job.id,
            user: &job.user,
            vnodes,
            name: "",
            queue: &job.queue,
            deadline: self.deadline,
        };
        event.begin_late().map(drop)
    }

    fn fill_if_empty(&self, id: &JobId) -> Result<()> {
        let job = self.node.get(id)?;
        if job.phase() != Phase::Running || !job.read_processes()?.is_empty() {
            return Ok(());
        }
        for _ in 0..MAX_PASSES {
            if !self.attach_all(&job)? {
                break;
            }
        }
        Ok(())
    }

    /// Returns whether any process was outside.
    fn attach_all(&self, job: &LocalJob) -> Result<bool> {
        let outside = job
            .uid()
            .map_or(Vec::new(), |uid| self.processes_outside(&job.id, uid));
        for &process in &outside {
            match self.node.attach(job, process) {
                Err(error) if process.is_alive() => return Err(error),
                _ => syslog::info(&format!(
                    "job {}: attached process {}, which was started with no launch event",
                    job.id, process.pid
                )),
            }
        }
        Ok(!outside.is_empty())
    }

    /// The user's processes that are in no job's cgroup, and have the job's `PBS_JOBID`. The mom gives
    /// that variable to the restart script, which can drop it when it becomes the user. So a process
    /// without the variable goes by its nearest ancestor that has it.
    fn processes_outside(&self, id: &JobId, uid: u32) -> Vec<Identity> {
        let Some(parent) = self.node.parent() else {
            return Vec::new();
        };
        let is_the_jobs = |found: &Process| {
            let job_of = |each: Process| process::variable(each.pid, "PBS_JOBID");
            !found.is_zombie
                && process::real_uid(found.pid) == Some(uid)
                && process::cpuset(found.pid)
                    .is_some_and(|cgroup| !cgroup.starts_with(&parent.name))
                && process::lineage(found.pid).find_map(job_of).as_deref() == Some(id.as_str())
        };
        process::all()
            .filter(is_the_jobs)
            .map(|found| found.identity())
            .collect()
    }
}

fn warn(id: &JobId, error: &anyhow::Error) {
    syslog::error(&format!(
        "job {id}: restarted from a checkpoint, and unconfined until cpusetctl reconcile --move: {}",
        text::message(error)
    ));
}
