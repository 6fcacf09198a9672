//! Confines the jobs that the mom has restarted from a checkpoint.
//!
//! The mom starts the processes of such a job with no launch event, so nothing attaches them. A job
//! on several hosts does get a begin event, and so has a cpuset that stays empty. A job on one host
//! gets no event at all. That job has no record here, while the server still shows the CPUs that it
//! had before the checkpoint.

use anyhow::Result;
use cpusetctl_linux::{
    sys::{
        Deadline,
        process::{self, Identity, Process},
        syslog,
    },
    text,
};
use cpusetctl_node::{LocalJob, Phase};
use cpusetctl_pbs::{Flavor, Job, JobId, Shown};
use cpusetctl_place::Mode;
use cpusetctl_settings::Settings;

use super::{OpenPbs, events::JobEvent};
use crate::{PbsNode, escaped};

pub struct Restarts<'a> {
    pub node: &'a PbsNode<'a>,
    /// The settings before any queue's section is applied. Each restarted job needs the section of
    /// its own queue.
    pub node_wide_settings: &'a Settings,
    pub deadline: Deadline,
}

impl Restarts<'_> {
    /// Gives a cpuset to each restarted job in `untracked`, and then fills each empty cpuset of the
    /// jobs in `ids`. `untracked` describes the jobs in `ids` that have neither a record nor a
    /// cgroup.
    ///
    /// Returns the jobs that stay unconfined, although the server shows CPUs for them.
    pub fn confine(&self, ids: &[JobId], untracked: &[Job]) -> Vec<JobId> {
        let mut unconfined = Vec::new();
        for job in untracked.iter().filter(|job| self.is_restarted(job)) {
            if self.node_wide_settings.mode == Mode::Observe {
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

    /// A restarted job has CPUs shown and has processes. That sets it apart from two other
    /// untracked jobs: a job that began before `setup` has no CPUs shown, and a job whose begin
    /// event is under way has no processes.
    fn is_restarted(&self, job: &Job) -> bool {
        let has_cpus_shown = |host| matches!(job.shown_on(host), Shown::Published { .. });
        (job.exec_host.host(&self.node.host)).is_ok_and(has_cpus_shown)
            && runs_outside(self.node, job, self.deadline)
    }

    fn place(&self, job: &Job) -> Result<()> {
        let Some(vnodes) = &job.vnodes else {
            return Ok(());
        };
        let mut settings = self.node_wide_settings.for_queue(&job.queue);
        settings.node_name = Some(self.node.host.clone());
        let mom = OpenPbs {
            home: self.node.mom.home().clone(),
            settings: &settings,
        };
        let event = JobEvent {
            node: &PbsNode::of(&mom)?,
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
        for _ in 0..escaped::MAX_PASSES {
            if !self.attach_all(&job)? {
                break;
            }
        }
        Ok(())
    }

    /// Attaches the job's processes that are outside its cgroup. Returns whether there were any.
    fn attach_all(&self, job: &LocalJob) -> Result<bool> {
        let outside = job
            .uid()
            .map_or(Vec::new(), |uid| processes_outside(self.node, &job.id, uid));
        for &process in &outside {
            escaped::attach(self.node, job, process)?;
            syslog::info(&format!(
                "job {}: attached process {}, which was started with no launch event",
                job.id, process.pid
            ));
        }
        Ok(!outside.is_empty())
    }
}

/// Whether an OpenPBS job runs here outside all cpusets. A job that has just ended can be back with
/// no other trace on this node: rerun in observe mode, or restarted from a checkpoint, which doesn't
/// even raise its run count.
pub fn runs_outside(node: &PbsNode, job: &Job, deadline: Deadline) -> bool {
    let has_processes = |uid| !processes_outside(node, &job.id, uid).is_empty();
    job.flavor == Flavor::OpenPbs
        && job.is_running()
        && (node.settings.uid_of(&job.user, deadline)).is_ok_and(has_processes)
}

/// Finds the user's processes that have the job's `PBS_JOBID` and are in no job's cgroup. The mom
/// gives that variable to the restart script, which can drop it when it becomes the user. So a
/// process without the variable is judged by its nearest ancestor that has the variable.
fn processes_outside(node: &PbsNode, id: &JobId, uid: u32) -> Vec<Identity> {
    let job_of = |each: Process| process::variable(each.pid, "PBS_JOBID");
    let is_the_jobs = |found: &Process| {
        process::lineage(found.pid).find_map(job_of).as_deref() == Some(id.as_str())
    };
    escaped::outside_all_jobs(node, |owner| owner == uid)
        .into_iter()
        .filter(|(found, _)| is_the_jobs(found))
        .map(|(found, _)| found.identity())
        .collect()
}

fn warn(id: &JobId, error: &anyhow::Error) {
    syslog::error(&format!(
        "job {id}: restarted from a checkpoint, and unconfined until cpusetctl reconcile --move: {}",
        text::message(error)
    ));
}
