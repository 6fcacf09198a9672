//! The jobs that are on this node, going by the kernel and the records.

use std::collections::BTreeSet;

use anyhow::Result;

use super::{
    Node, Record,
    record::pair_up,
    state::{self, Lock},
};
use crate::{
    cgroup::Cpuset,
    machine::{Machine, SlotKind, SlotMap},
    pbs::{Answer, Host, Job, JobId, ServerNode, Shown},
    placement::{Holder, Layout},
    problem::Blame,
    sets::Cpus,
    sys::process::Pid,
    task_notes::TaskNotes,
    ticket::Ticket,
};

#[derive(Clone, Debug)]
pub struct Resident {
    pub id: JobId,
    pub record: Option<Record>,
    /// `None` if the kernel has none.
    pub cpuset: Option<Cpuset>,
    inode: Option<u64>,
}

/// Differs between two runs of a job, so that what was decided about one is not done to the next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Run {
    Recorded(u64),
    CpusetOnly(u64),
    None,
}

impl Node {
    pub fn resident(&self, id: &JobId) -> Result<Resident> {
        let record = state::record(id)?;
        let cpuset = self.cpuset_of(id, record.as_ref());
        let inode = cpuset.as_ref().and_then(Cpuset::inode);
        Ok(Resident {
            id: id.clone(),
            record,
            cpuset: cpuset.filter(|_| inode.is_some()),
            inode,
        })
    }

    pub fn resident_ids(&self) -> Result<BTreeSet<JobId>> {
        let names = self
            .parent()
            .map(|parent| parent.child_names())
            .transpose()?
            .unwrap_or_default();
        Ok(names
            .iter()
            .filter_map(|name| name.parse().ok())
            .chain(state::recorded_ids()?)
            .collect())
    }

    pub fn residents(&self) -> Result<Vec<Resident>> {
        self.resident_ids()?
            .iter()
            .map(|id| self.resident(id))
            .collect()
    }

    pub fn held_cpus(&self) -> Result<Cpus> {
        let holders = self
            .residents()?
            .iter()
            .map(Resident::holder)
            .collect::<Result<Vec<_>>>()?;
        Ok(Cpus::union_of(
            holders.iter().map(|holder| &holder.layout.cpus),
        ))
    }

    /// The job that someone means by `113051`, if it is here.
    pub fn find(&self, id: &JobId) -> Result<Option<Resident>> {
        let exact = self.resident(id)?;
        if exact.run() != Run::None {
            return Ok(Some(exact));
        }
        let alike: Vec<_> = self
            .resident_ids()?
            .into_iter()
            .filter(|other| other.matches(id))
            .collect();
        match &alike[..] {
            [] => Ok(None),
            [only] => self.resident(only).map(Some),
            [first, second, ..] => Err(Blame::Input.error(
                format!("{id} can be {first} or {second}"),
                "give the whole id",
            )),
        }
    }

    /// With the job's whole id. Only of a job that is ready: a cpuset that is half made would give all
    /// the parent's CPUs on v2.
    pub fn ready_cpuset(&self, id: &JobId) -> Result<Option<(JobId, Cpuset)>> {
        let hierarchy = self.hierarchy()?;
        match Ticket::read(id.as_str()).and_then(|ticket| ticket.cpuset) {
            Some(address) => Ok(Some(hierarchy.cpuset(address.cgroup))
                .filter(Cpuset::exists)
                .map(|cpuset| (id.clone(), cpuset))),
            None => Ok(self
                .find(id)?
                .filter(Resident::is_ready)
                .and_then(|job| Some((job.id, job.cpuset?)))),
        }
    }

    /// Lets the job's tasks start.
    pub fn mark_ready(&self, lock: &Lock, id: &JobId, record: &Record) -> Result<()> {
        let cpuset = record
            .cgroup
            .as_ref()
            .map(|cgroup| anyhow::Ok(self.hierarchy()?.cpuset(cgroup).address));
        // Had the shell been here, a hook would have found it below a daemon that we know of.
        let has_no_shell = || self.mom.running_daemons().next().map(|_| 0);
        let shell = record.leader.map(|leader| leader.pid).or_else(has_no_shell);
        let ticket = Ticket {
            uid: record.uid,
            cpuset: cpuset.transpose()?,
        };
        lock.mark_ready(
            id,
            &ticket,
            TaskNotes {
                oom_score_adj: record.oom_score_adj,
                shell,
            },
        )
    }

    /// An offline CPU shifts hwloc's numbering, so a map is kept for as long as any job lives.
    pub fn slot_map(&self, machine: &Machine, jobs_live: bool) -> Result<SlotMap> {
        let (kind, reserved) = (self.settings.slots, &self.settings.reserved);
        let kept = if jobs_live && kind != SlotKind::Os {
            state::kept_slot_map()?
        } else {
            None
        };
        let kept = kept.filter(|map| map.kind == kind && map.reserved == *reserved);
        Ok(kept.unwrap_or_else(|| SlotMap::new(machine, kind, reserved)))
    }
}

/// Makes a process one of the job's.
pub fn enter(id: &JobId, cpuset: &Cpuset, pid: Pid) -> Result<()> {
    cpuset.attach(pid)?;
    TaskNotes::read(id.as_str())
        .unwrap_or_default()
        .rank_for_oom(&pid.to_string());
    Ok(())
}

impl Resident {
    pub fn run(&self) -> Run {
        match (&self.record, self.inode) {
            (Some(record), _) => Run::Recorded(record.created),
            (None, Some(inode)) => Run::CpusetOnly(inode),
            (None, None) => Run::None,
        }
    }

    pub fn is_ready(&self) -> bool {
        Ticket::read(self.id.as_str()).is_some()
    }

    pub fn uid(&self) -> Option<u32> {
        self.record
            .as_ref()
            .and_then(|record| record.uid)
            .or_else(|| Ticket::read(self.id.as_str())?.uid)
    }

    pub fn processes(&self) -> Result<Vec<Pid>> {
        Ok(self
            .cpuset
            .as_ref()
            .map(Cpuset::processes)
            .transpose()?
            .unwrap_or_default())
    }

    /// Torque tells a node nothing of a suspension, but drops such a job from `pbsnodes`, which `here` is from.
    /// Without the server's word, the sign is that a later job was given its CPUs.
    pub fn is_suspended(
        &self,
        answer: Option<&Answer<Job>>,
        here: Option<&ServerNode>,
        all: &[Self],
    ) -> bool {
        let Some(record) = &self.record else {
            return false;
        };
        let has_taken_over = |other: &Record| {
            other.created > record.created && other.layout.cpus.intersects(&record.layout.cpus)
        };
        match (answer, here) {
            _ if record.openpbs_run.is_some() => record.suspended,
            (Some(Answer::Found(job)), _) => job.state == "S",
            (Some(Answer::Unknown), _) => false,
            (_, Some(here)) => !here.lists(&self.id) && !record.stuck,
            (_, None) => all
                .iter()
                .filter_map(|other| other.record.as_ref())
                .any(has_taken_over),
        }
    }

    pub fn is_stuck(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.stuck)
    }

    /// Its tasks pass without a cpuset of ours: it is observed, or was running at `setup`.
    pub fn passes_unconfined(&self) -> bool {
        self.record
            .as_ref()
            .is_some_and(|record| record.cgroup.is_none())
    }

    /// What it keeps from other jobs. That is what the kernel says, and what was promised to it
    /// besides, which `reconcile` would give back.
    pub fn holder(&self) -> Result<Holder> {
        let in_kernel = self
            .cpuset
            .as_ref()
            .map(Cpuset::requested_cpus)
            .transpose()?;
        let mut layout = match &self.record {
            Some(record) if in_kernel.is_some() || self.passes_unconfined() => {
                record.layout.clone()
            }
            _ => Layout::default(),
        };
        layout.cpus = layout.cpus.union(&in_kernel.unwrap_or_default());
        let is_openpbs = self
            .record
            .as_ref()
            .is_some_and(|record| record.openpbs_run.is_some());
        if is_openpbs {
            layout.units.clear();
        }
        if self
            .record
            .as_ref()
            .is_some_and(|record| record.suspended && !record.stuck)
        {
            layout.cpus = Cpus::default();
        }
        Ok(Holder {
            name: self.id.to_string(),
            layout,
            exclusive: self.record.as_ref().is_some_and(|record| record.exclusive),
            stuck: self.is_stuck(),
        })
    }

    /// A record for a job that has none, from the kernel and the server. It has no cgroup: whether
    /// the job's tasks are to be confined is the caller's to say.
    pub fn rebuilt_record(&self, job: &Job, host: &Host, map: &SlotMap) -> Result<Record> {
        let extent = self
            .cpuset
            .as_ref()
            .map(Cpuset::effective)
            .transpose()?
            .unwrap_or_default();
        let shown = job.shown_on(host);
        let cpus: Cpus = if extent.cpus.is_empty() {
            host.slots.literally()
        } else {
            extent.cpus
        };
        let mut record = Record::new(&job.user, job.uid, &host.name, &host.slots, job.exclusive);
        if job.is_openpbs {
            (record.slots, record.openpbs_run, record.suspended) =
                (Default::default(), Some(0), job.state == "S");
            record.exclusive |= host.count == 0;
        }
        record.published = matches!(shown, Shown::Published { .. });
        let memory = extent
            .mems
            .first()
            .map(|node| (node, job.memory_on(host)))
            .filter(|(_, bytes)| *bytes > 0);
        let units = pair_up(&host.slots, &cpus, map);
        record.layout = Layout {
            units,
            cpus,
            mems: extent.mems,
            memory: memory.into_iter().collect(),
        };
        Ok(record)
    }
}
