//! Reads all that a start is decided from.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{
    gpus::NodesGpus,
    plan::{Neighbour, Snapshot},
    request::StartRequest,
};
use crate::{
    cgroup::{Controller, Version},
    lifecycle::{
        Jobs, LocalJob, Mom, Phase, RunId, controllers,
        gate::Gate,
        holding,
        memory::{fence, limit},
        ownership, parent,
    },
    machine::{Machine, SlotMap},
    pbs::{Job, JobId},
    placement::{Holder, MemoryNodes},
    sets::Gpus,
    settings::{MemoryRules, Settings},
    sys::{Deadline, oom, process},
};

/// What stays the same when a start reads the node for a second time.
pub struct Reader<'a> {
    pub jobs: &'a Jobs,
    pub mom: &'a dyn Mom,
    pub settings: &'a Settings,
    pub request: &'a StartRequest,
    pub machine: Machine,
    /// The settings on memory, as far as systemd lets them be followed.
    pub rules: MemoryRules,
    pub made_by_mom: bool,
    /// The job's cgroup is made by this start, or by the mom just before.
    pub is_fresh: bool,
}

impl Reader<'_> {
    /// It also makes the jobs' parent, since only that shows what jobs may use.
    /// `survivors` is
    /// `None` until the server has been asked about the neighbours, and then has what it said of
    /// those that live.
    pub fn snapshot(
        &self,
        gate: &Gate,
        job: &LocalJob,
        survivors: Option<&BTreeMap<JobId, Job>>,
        deadline: Deadline,
    ) -> Result<Snapshot> {
        let Self { jobs, request, .. } = *self;
        let home = self.mom.home();
        let available = parent::prepare(jobs, gate, deadline)?;
        let mut machine = self.machine.clone();
        machine.restrict(&available.cpus, &available.mems);
        let is_moms_job = request.is_new_run();
        let offer = self
            .is_fresh
            .then(|| controllers::offer(jobs, self.mom, self.settings, self.rules, is_moms_job))
            .transpose()?;
        let rules = offer.as_ref().map(|offer| offer.rules);
        let capacity = limit::for_all_jobs(&machine, rules.unwrap_or_default())?;
        let gets = |controller| {
            offer
                .as_ref()
                .map(|offer| offer.controllers.contains(&controller))
        };
        let is_counted = gets(Controller::Memory) == Some(true);
        let hid_so_far = job
            .record
            .as_ref()
            .is_some_and(|record| record.placement.hides_gpus);
        let hides_gpus = gets(Controller::Devices).unwrap_or(hid_so_far);

        let mut others = jobs.all()?;
        if request.is_new_run() {
            ownership::check_sole_mom(jobs, home, &others)?;
            ownership::mark_parent(jobs, home)?;
        }
        others.retain(|other| !request.ignores(&other.id));
        // Such a cgroup has whatever the mom chose, and will be rewritten by its own prologue.
        others.retain(|other| !(self.made_by_mom && self.awaits_its_prologue(other)));

        let map = jobs.slot_map(
            self.settings,
            &machine,
            !others.is_empty() || job.run != RunId::Absent,
        )?;
        let gpus = hides_gpus.then(|| self.gpus(&others)).transpose()?;
        let mut neighbours = Vec::new();
        for other in others {
            let described = survivors.and_then(|survivors| survivors.get(&other.id));
            neighbours.push(Neighbour {
                holder: self.holder(&other, described, &map)?,
                job: other,
            });
        }
        let is_fenced = request.grant.policy.mems == MemoryNodes::Local;
        let other_memory = match is_fenced {
            true => fence::memory_beyond_requests(&machine, neighbours.iter().map(|it| &it.job))?,
            false => BTreeMap::new(),
        };
        Ok(Snapshot {
            other_memory,
            machine,
            map,
            job: job.clone(),
            limits: job.read_limits()?,
            cgroup: jobs
                .cgroup_for(&job.id, job.record.as_ref())?
                .name()
                .to_owned(),
            made_by_mom: self.made_by_mom,
            offer,
            capacity,
            moms_jobs: if neighbours.is_empty() && request.is_new_run() {
                None
            } else {
                home.job_files()
            },
            neighbours,
            mom_home: home.path.clone(),
            has_reaped: survivors.is_some(),
            now: process::uptime(),
            time: process::now(),
            oom_kills: if is_counted { None } else { oom::kill_count() },
            gpus,
        })
    }

    fn gpus(&self, others: &[LocalJob]) -> Result<NodesGpus> {
        let mut unrecorded = Gpus::default();
        for other in others.iter().filter(|other| other.record.is_none()) {
            let open = self.jobs.gpus_by_kernel(other.cgroup.as_ref())?;
            unrecorded = unrecorded.union(&open.unwrap_or_default());
        }
        Ok(NodesGpus {
            inventory: self.jobs.gpus()?,
            unrecorded,
        })
    }

    /// A job without a record gets its slots from the server's description.
    fn holder(&self, other: &LocalJob, described: Option<&Job>, map: &SlotMap) -> Result<Holder> {
        if let Some(job) = described
            && let Ok(host) = job.exec_host.host(&self.request.host)
            && other.phase() == Phase::Unrecorded
        {
            let record =
                holding::rebuilt_record(job, host, other.read_limits()?, map, process::uptime());
            return self.jobs.holder(&LocalJob {
                record: Some(record),
                ..other.clone()
            });
        }
        self.jobs.holder(other)
    }

    fn awaits_its_prologue(&self, other: &LocalJob) -> bool {
        let is_new_to_us =
            other.cgroup.is_some() && other.phase() == Phase::Unrecorded && other.ticket.is_none();
        let is_empty = || other.read_processes().is_ok_and(|pids| pids.is_empty());
        is_new_to_us && (is_empty() || ownership::has_only_moms_fork(self.mom.home(), other))
    }
}

/// Torque built with cgroups makes a job's cgroup before the prologue, and on the job's first node
/// has moved its fork in by then.
pub fn is_made_by_mom(jobs: &Jobs, mom: &dyn Mom, request: &StartRequest, job: &LocalJob) -> bool {
    if !request.is_new_run() {
        return job
            .record
            .as_ref()
            .is_some_and(|record| record.run.made_by_mom);
    }
    let is_v1 = jobs
        .hierarchy
        .as_ref()
        .is_some_and(|hierarchy| hierarchy.version != Version::V2);
    let Some(cgroup) = job
        .cgroup
        .as_ref()
        .filter(|_| is_v1 && mom.habits().may_make_cgroups)
    else {
        return false;
    };
    match (&job.record, request.leader()) {
        (Some(record), _) if record.placement.cgroup.is_some() => record.run.made_by_mom,
        (_, Some(leader)) => cgroup.contains(leader.pid),
        // The prologue has already removed a cgroup that an earlier run's ticket showed to be ours.
        (_, None) => true,
    }
}
