//! What `audit`, `usage` and `nodes` keep of each job. The input can have a million jobs, and a
//! record takes a quarter of the memory of the `Job` that it is made from.

use std::{
    collections::{HashMap, HashSet},
    ops::{Deref, DerefMut},
    rc::Rc,
};

use compact_str::CompactString;
use cpusetctl_linux::sets::{Cpus, Gpus, Mems, Slots};
use cpusetctl_pbs::{
    Asked, Detail, ExecHost, Flavor, Host, Job, JobId, JobState, Shown, comment::looks_folded,
    exec_vnode, short_name,
};
use smallvec::SmallVec;

/// One source's description of a job. A field without a comment is the `Job`'s of the same name.
#[derive(Clone, Debug)]
pub struct JobRecord {
    pub id: JobId,
    pub detail: Detail,
    pub state: JobState,
    pub flavor: Flavor,
    pub user: CompactString,
    pub queue: CompactString,
    pub asked: Option<Asked>,
    pub exclusive: bool,
    pub start_time: Option<u64>,
    /// The job's script has started.
    pub has_session: bool,
    /// The source shows jobs' comments, whether or not this job has a comment.
    pub shows_comment: bool,
    /// The job has a published layout, for any host.
    pub is_published: bool,
    pub layout_is_cut: bool,
    /// Torque has chosen CPUs for the job by itself, on any host.
    pub has_torque_cpusets: bool,
    /// The hosts, in the order of `exec_host`.
    pub hosts: Box<[OnHost]>,
    pub vnodes: Option<Box<OnVnodes>>,
    pub vnode_cpus: Option<usize>,
    /// The whole job, kept only while another source may still supply its hosts.
    unplaced: Option<Box<Job>>,
}

/// One host of a job.
#[derive(Clone, Debug, PartialEq)]
pub struct OnHost {
    pub name: CompactString,
    pub part: Rc<Part>,
}

/// What a job has on one host. A cluster has few different parts, so equal parts are stored once.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Part {
    /// `slots`, `entries` and `count` are the fields of `Host`.
    pub slots: Slots,
    entries: usize,
    pub count: usize,
    /// This isn't the job's first host.
    pub is_sister: bool,
    pub published: Option<(Cpus, Option<Mems>)>,
    /// The CPUs that a Torque with cgroups says it has given the job.
    pub torque_cpuset: Option<Cpus>,
    /// `None` if the source doesn't show the job's GPUs.
    pub gpus: Option<Gpus>,
}

/// OpenPBS's allocation.
#[derive(Clone, Debug)]
pub struct OnVnodes {
    pub place: CompactString,
    /// Empty if `exec_vnode` is.
    pub chunks: SmallVec<[Chunk; 1]>,
}

/// The CPUs that a job has on one vnode, in one chunk of its request.
#[derive(Clone, Debug)]
pub struct Chunk {
    pub vnode: CompactString,
    pub host: CompactString,
    pub ncpus: usize,
}

/// The records, in the order in which they were added.
#[derive(Debug, Default)]
pub struct JobRecords {
    records: Vec<JobRecord>,
    parts: HashSet<Rc<Part>>,
}

impl JobRecords {
    pub fn push(&mut self, job: Job) {
        let mut record = JobRecord {
            id: job.id.clone(),
            detail: job.detail,
            state: job.state,
            flavor: job.flavor,
            user: job.user.clone(),
            queue: job.queue.clone(),
            asked: job.asked.clone(),
            exclusive: job.exclusive,
            start_time: job.start_time,
            has_session: job.session.is_some(),
            shows_comment: job.comment.is_some(),
            is_published: !job.published.is_empty(),
            // A folded layout can't be read if it is damaged, or without the job's whole `exec_host`.
            layout_is_cut: job.layout_is_cut
                || job.published.is_empty() && job.comment.as_deref().is_some_and(looks_folded),
            has_torque_cpusets: !job.torque_cpusets.is_empty(),
            hosts: self.hosts_of(&job),
            vnodes: job.vnodes.as_deref().map(OnVnodes::of).map(Box::new),
            vnode_cpus: job.vnode_cpus,
            unplaced: None,
        };
        let may_run = job.is_on_nodes() || job.state == JobState::Unstated;
        if !record.has_slots() && (record.is_published || may_run && job.detail == Detail::Full) {
            record.unplaced = Some(Box::new(job));
        }
        self.records.push(record);
    }

    /// Gives the record at `index` the hosts and slots of `other`. It keeps its own layout and GPUs.
    pub fn take_hosts_from(&mut self, index: usize, other: &JobRecord) {
        let record = &mut self.records[index];
        let unplaced = record.unplaced.take();
        let mut job = unplaced.unwrap_or_else(|| Box::new(Job::new(record.id.clone())));
        let host = |host: &OnHost| Host {
            name: host.name.to_string(),
            slots: host.part.slots.clone(),
            entry: usize::from(host.part.is_sister),
            entries: host.part.entries,
            count: host.part.count,
        };
        job.exec_host = ExecHost(other.hosts.iter().map(host).collect());
        self.records[index].hosts = self.hosts_of(&job);
        self.records[index].unplaced = (!other.has_slots()).then_some(job);
    }

    fn hosts_of(&mut self, job: &Job) -> Box<[OnHost]> {
        let torque_cpusets: HashMap<_, _> = (job.torque_cpusets.iter())
            .map(|(name, cpus)| (short_name(name), cpus))
            .collect();
        let on_host = |((host, shown), gpus): ((&Host, _), _)| OnHost {
            name: host.name.as_str().into(),
            part: self.shared(Part {
                slots: host.slots.clone(),
                entries: host.entries,
                count: host.count,
                is_sister: host.entry > 0,
                published: match shown {
                    Shown::Published { cpus, mems } => Some((cpus, mems)),
                    _ => None,
                },
                torque_cpuset: (torque_cpusets.get(&short_name(&host.name)))
                    .map(|&cpus| cpus.clone()),
                gpus,
            }),
        };
        let hosts = job.exec_host.0.iter().zip(job.shown()).zip(job.gpus());
        hosts.map(on_host).collect()
    }

    fn shared(&mut self, part: Part) -> Rc<Part> {
        if let Some(known) = self.parts.get(&part) {
            return Rc::clone(known);
        }
        let part = Rc::new(part);
        self.parts.insert(Rc::clone(&part));
        part
    }
}

impl FromIterator<Job> for JobRecords {
    fn from_iter<I: IntoIterator<Item = Job>>(jobs: I) -> Self {
        let mut records = Self::default();
        jobs.into_iter().for_each(|job| records.push(job));
        records
    }
}

impl Deref for JobRecords {
    type Target = [JobRecord];

    fn deref(&self) -> &[JobRecord] {
        &self.records
    }
}

impl DerefMut for JobRecords {
    fn deref_mut(&mut self) -> &mut [JobRecord] {
        &mut self.records
    }
}

impl JobRecord {
    pub fn is_running(&self) -> bool {
        cpusetctl_pbs::is_running(&self.id, self.state, !self.hosts.is_empty())
    }

    pub fn is_on_nodes(&self) -> bool {
        cpusetctl_pbs::is_on_nodes(&self.id, self.state, !self.hosts.is_empty())
    }

    /// Whether the source names the job's hosts together with their slots.
    pub fn has_slots(&self) -> bool {
        let first = self.hosts.first();
        first.is_some_and(|host| !host.part.slots.is_empty())
    }

    pub fn total_slots(&self) -> usize {
        self.hosts.iter().map(|host| host.part.count).sum()
    }

    /// The CPUs that the server shows on one of the job's hosts.
    pub fn shown_on(&self, host: &OnHost) -> Shown {
        match host.part.published.clone() {
            Some((cpus, mems)) => Shown::Published { cpus, mems },
            None => Shown::without_layout(self.flavor, self.exclusive, &host.part.slots),
        }
    }

    /// Whether the two records agree on the job's state, and on what the server shows for it.
    pub fn agrees_with(&self, other: &Self) -> bool {
        fn shown(host: &OnHost) -> impl PartialEq {
            let part = &*host.part;
            let slots = (&part.slots, part.entries, part.count);
            (&host.name, slots, &part.published)
        }
        fn summary(job: &JobRecord) -> impl PartialEq {
            let layout = job.unplaced.as_ref().map_or(&[][..], |job| &job.published);
            (job.state, job.exclusive, job.is_published, layout)
        }
        summary(self) == summary(other)
            && (self.hosts.iter().map(shown)).eq(other.hosts.iter().map(shown))
    }
}

impl OnVnodes {
    fn of(vnodes: &exec_vnode::Vnodes) -> Self {
        let chunk = |chunk: &exec_vnode::Chunk| Chunk {
            vnode: chunk.vnode.as_str().into(),
            host: chunk.host.as_str().into(),
            ncpus: chunk.ncpus,
        };
        Self {
            place: vnodes.place.as_str().into(),
            chunks: vnodes.chunks().iter().flatten().map(chunk).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use cpusetctl_pbs::test_job;

    use super::*;

    #[test]
    fn jobs_with_the_same_cpus_on_different_hosts_share_a_part() {
        let records: JobRecords = ["a/0-3", "b/0-3", "c/4-7"]
            .map(|hosts| test_job(&[("exec_host", hosts)]))
            .into_iter()
            .collect();
        let part = |job: usize| &records[job].hosts[0].part;
        assert!(Rc::ptr_eq(part(0), part(1)) && !Rc::ptr_eq(part(0), part(2)));
    }

    #[test]
    fn a_record_that_gets_its_hosts_from_another_keeps_its_layout_and_gpus() {
        let fuller = test_job(&[
            ("job_state", "R"),
            ("comment", "cpuset b:8-9"),
            ("exec_gpus", "b-gpu/3"),
        ]);
        let others = ["a+b", "a/0+b/0-1"].map(|hosts| test_job(&[("exec_host", hosts)]));
        let mut records: JobRecords = [fuller].into_iter().chain(others).collect();
        for other in [1, 2] {
            records.take_hosts_from(0, &records[other].clone());
        }
        let (job, sister) = (&records[0], &records[0].hosts[1]);
        assert_eq!(job.shown_on(sister).cpus(), "8-9".parse().ok().as_ref());
        assert_eq!(sister.part.gpus, "3".parse().ok());
        assert!(sister.part.is_sister && job.has_slots() && job.unplaced.is_none());
    }
}
