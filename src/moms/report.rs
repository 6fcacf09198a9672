//! Builds the node's report: what the kernel gives each job here. Other hosts read the report
//! through `momctl` or `pbsnodes`.

use anyhow::Result;
use cpusetctl_linux::{cgroup::Limits, machine, sets::Cpus, sys::process};
use cpusetctl_node::{LocalJob, Phase};
use cpusetctl_pbs::{
    JobId,
    report::{Flags, Report, Reported},
};

use crate::{PbsNode, lookups::JobProcesses};

impl PbsNode<'_> {
    pub fn report_on(&self, local: &[LocalJob]) -> Result<Report> {
        let mut jobs = Vec::new();
        for job in local {
            jobs.push(Reported {
                gpus: self.open_gpus(job)?,
                ..reported(job, job.read_limits()?)
            });
        }
        jobs.sort_by_cached_key(|job| job.id.sort_key());
        Ok(Report {
            time: process::now(),
            cpus: self.parents_cpus()?.without(&self.reserved()?),
            jobs,
            tail: Box::default(),
        })
    }

    /// Adds the jobs that have just ended here and that the mom still has files for. The server may
    /// still show such a job as running, so the report marks it as not ready rather than leave it
    /// out.
    pub fn add_ending(&self, report: &mut Report, local: &[LocalJob]) {
        let mut ids = self.store.just_ended();
        let runs_again = |job: &LocalJob| !job.is_cleared().unwrap_or(false);
        ids.retain(|id| !local.iter().any(|job| job.id == *id && runs_again(job)));
        ids.sort_by_cached_key(JobId::sort_key);
        ids.dedup();
        if ids.is_empty() {
            return;
        }
        let moms_jobs = self.mom.home().job_files();
        ids.retain(|id| moms_jobs.as_ref().is_some_and(|jobs| jobs.include(id)));
        report.jobs.retain(|job| !ids.contains(&job.id));
        report.jobs.extend(ids.iter().map(|id| {
            let mut ending = reported(&LocalJob::absent(id), Limits::default());
            ending.flags.not_ready = true;
            ending
        }));
    }

    /// The CPUs of the jobs' parent cpuset. Before the first start there is no parent yet, and it
    /// would get all online CPUs.
    fn parents_cpus(&self) -> Result<Cpus> {
        let given = self
            .parent()
            .map(|parent| parent.effective())
            .transpose()?
            .unwrap_or_default();
        if given.cpus.is_empty() {
            machine::online_cpus()
        } else {
            Ok(given.cpus)
        }
    }
}

/// Returns the report's entry for one job, without its GPUs. `limits` are read from the job's
/// cgroup.
pub fn reported(job: &LocalJob, limits: Limits) -> Reported {
    let record = job.record.as_ref();
    let given = record.and_then(|record| record.placement.memory_limit);
    let flags = Flags {
        published: record.is_some_and(|record| record.placement.published),
        exclusive: record.is_some_and(|record| record.placement.exclusive),
        unconfined: job.is_recorded_as_unconfined(),
        stuck: job.phase() == Phase::Stuck,
        not_ready: !job.phase().is_settled(),
        wrong_limit: given
            .is_some_and(|given| job.cgroup.is_some() && !given.is_met_by(limits.memory)),
    };
    Reported {
        id: job.id.clone(),
        cpus: limits.cpus,
        mems: limits.mems,
        flags,
        gpus: None,
    }
}
