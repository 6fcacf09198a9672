//! Merges the server's side into one list of jobs, the roster. The input can describe a job several
//! times: in `qstat -f`, in a table that cuts its id short, and in the list of jobs on a node.

use std::{cell::RefCell, collections::HashMap};

use compact_str::CompactString;
use cpusetctl_linux::sets::Slots;
use cpusetctl_pbs::{
    Asked, Detail, Flavor, Host, Job, JobId, JobState, ServerNode, asked::Way, find_host,
    short_name,
};
use smallvec::{SmallVec, smallvec};

use super::{
    JobRecord, JobRecords,
    hosts::{HostNumbers, HostRecords},
    job_record::OnHost,
};

/// A new record is compared with at most this many records of the same job. Otherwise a flood of
/// forged records would take quadratic time.
const MOST_COMPARED: usize = 8;

/// The jobs, each with a number and with one or more versions. A job has several versions if the
/// input has equally detailed records of it that disagree.
pub struct Roster<'a> {
    /// The records stay in the caller's list, because a copy would double the memory that is
    /// needed.
    records: &'a mut JobRecords,
    /// For each job, the positions of its versions in `records`. Nearly every job has one version.
    /// If two disagree then either may be forged, so both are kept.
    jobs: Vec<SmallVec<[usize; 2]>>,
    /// Whether any job came from `qstat`. Unlike `pbsnodes`, it also lists suspended jobs.
    pub has_qstat: bool,
    /// The jobs that the server has said it doesn't know.
    unknown: &'a [JobId],
    by_sequence: HashMap<CompactString, SmallVec<[usize; 2]>>,
    /// An index of the hosts of each job that has many. It is built when the job is first asked
    /// about.
    positions: RefCell<HashMap<*const JobRecord, ByName>>,
}

type ByName = HashMap<CompactString, SmallVec<[usize; 2]>>;

impl<'a> Roster<'a> {
    pub fn new(records: &'a mut JobRecords, nodes: &[ServerNode], unknown: &'a [JobId]) -> Self {
        let mut order: Vec<_> = (0..records.len()).collect();
        order.sort_by_key(|&record| std::cmp::Reverse(fullness(&records[record])));
        let by_sequence = HashMap::with_capacity(records.len());
        let mut roster = Self {
            has_qstat: !records.is_empty(),
            jobs: Vec::with_capacity(records.len()),
            by_sequence,
            records,
            unknown,
            positions: RefCell::default(),
        };
        order.into_iter().for_each(|record| roster.add(record));
        roster.add_from_nodes(nodes);
        roster
    }

    /// The number of jobs. Their numbers count from 0.
    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    pub fn first(&self, job: usize) -> &JobRecord {
        &self.records[self.jobs[job][0]]
    }

    pub fn versions(&self, job: usize) -> impl ExactSizeIterator<Item = &JobRecord> + Clone {
        self.jobs[job].iter().map(|&record| &self.records[record])
    }

    /// Returns the job's number. `qstat -a` cuts the server's name short in an id, and doesn't
    /// always mark the cut. So a row with `12.hea` is a record of the job `12.head`.
    pub fn find(&self, id: &JobId) -> Option<usize> {
        let is_cut =
            |job: &JobRecord| job.detail.is_row() && id.server().starts_with(job.id.server());
        self.with_same_sequence(id)
            .find(|&job| self.first(job).id.matches(id) || is_cut(self.first(job)))
    }

    pub fn is_unknown(&self, id: &JobId) -> bool {
        self.unknown.iter().any(|unknown| unknown.matches(id))
    }

    /// Finds a host of the job as `ExecHost::host` does, but stays fast for a job with many hosts.
    pub fn host_in<'j>(&self, job: &'j JobRecord, name: &str) -> Option<&'j OnHost> {
        let all = &job.hosts;
        if all.len() <= MOST_COMPARED {
            return find_host(all, |host| &host.name, name);
        }
        let mut positions = self.positions.borrow_mut();
        let by_name = positions.entry(job).or_insert_with(|| {
            let mut by_name = ByName::new();
            for (position, host) in all.iter().enumerate() {
                by_name
                    .entry(short_name(&host.name))
                    .or_default()
                    .push(position);
            }
            by_name
        });
        let alike: Vec<_> = by_name
            .get(&short_name(name))?
            .iter()
            .map(|&position| &all[position])
            .collect();
        find_host(&alike, |host| &host.name, name).copied()
    }

    /// The jobs whose ids have the same part before the server's name.
    fn with_same_sequence(&self, id: &JobId) -> impl Iterator<Item = usize> {
        self.by_sequence
            .get(id.sequence())
            .into_iter()
            .flatten()
            .copied()
    }

    /// Files a record as a new job, or as a new version of a job, or uses it to complete a more
    /// detailed record. The most detailed records must be added first.
    fn add(&mut self, record: usize) {
        let new = &self.records[record];
        let is_cut_from = |&job: &usize| {
            new.detail.is_row() && self.first(job).id.server().starts_with(new.id.server())
        };
        let Some(job) = self
            .find(&new.id)
            .or_else(|| self.with_same_sequence(&new.id).find(is_cut_from))
        else {
            self.by_sequence
                .entry(new.id.sequence().into())
                .or_default()
                .push(self.jobs.len());
            return self.jobs.push(smallvec![record]);
        };
        if fullness(new) != fullness(self.first(job)) {
            let lesser = new.clone();
            return self.jobs[job]
                .iter()
                .take(MOST_COMPARED)
                .for_each(|&fuller| complete(self.records, fuller, &lesser));
        }
        let same = |old: &JobRecord| old.agrees_with(new);
        if !self.versions(job).take(MOST_COMPARED).any(same) {
            self.jobs[job].push(record);
        }
    }

    /// Makes a record for each job that `pbsnodes` lists, unless `qstat -f` has told everything.
    fn add_from_nodes(&mut self, nodes: &[ServerNode]) {
        let mut listed: Vec<(&JobId, SmallVec<[_; 1]>)> = Vec::new();
        let mut positions = HashMap::new();
        let by_host = HostRecords::by_host(nodes, &mut HostNumbers::default());
        let parts = by_host.flat_map(|(_, records)| records.parts());
        for (node, (id, slots)) in
            parts.flat_map(|node| node.jobs.iter().map(move |job| (node, job)))
        {
            let is_whole = |job: &JobRecord| {
                job.detail == Detail::Full && job.shows_comment && job.has_slots()
            };
            if self
                .find(id)
                .is_some_and(|index| is_whole(self.first(index)))
            {
                continue;
            }
            let position = *positions.entry(id).or_insert_with(|| {
                listed.push((id, SmallVec::new()));
                listed.len() - 1
            });
            listed[position].1.push((node, slots));
        }
        drop(positions);
        for (id, places) in listed {
            self.records.push(listed_job(id, &places));
            self.add(self.records.len() - 1);
        }
    }
}

/// Pieces a job together from the nodes that list it, and its slots on each.
fn listed_job(id: &JobId, places: &[(&ServerNode, &Slots)]) -> Job {
    let mut job = Job {
        detail: Detail::NodeList,
        state: JobState::Running,
        flavor: places[0].0.flavor,
        ..Job::new(id.clone())
    };
    let mut is_at_least = false;
    for &(node, slots) in places {
        job.exclusive |= node.flavor == Flavor::Torque && node.has_exclusive_job();
        let count = node.cpus_of(slots);
        is_at_least |= count.is_none();
        let (hosts, count) = (&mut job.exec_host.0, count.unwrap_or(1));
        match hosts.last_mut().filter(|last| last.name == node.name) {
            Some(same_host) => same_host.count += count,
            None => hosts.push(Host {
                name: node.name.clone(),
                slots: slots.clone(),
                entry: hosts.len(),
                entries: 1,
                count,
            }),
        }
    }
    let (cpus, way) = (job.exec_host.total_slots(), Way::AtLeast);
    job.asked = is_at_least.then_some(Asked { cpus, way });
    job.vnode_cpus = (!is_at_least && job.flavor == Flavor::OpenPbs).then_some(cpus);
    job
}

fn fullness(job: &JobRecord) -> (Detail, bool) {
    (job.detail, job.shows_comment)
}

/// Copies from a less detailed record whatever the more detailed record lacks.
fn complete(records: &mut JobRecords, fuller: usize, lesser: &JobRecord) {
    if !records[fuller].has_slots() && lesser.has_slots() || records[fuller].hosts.is_empty() {
        records.take_hosts_from(fuller, lesser);
    }
    let fuller = &mut records[fuller];
    if lesser.id.as_str().len() > fuller.id.as_str().len() {
        fuller.id = lesser.id.clone();
    }
    fuller.exclusive |= lesser.exclusive && fuller.detail.is_row();
    if lesser.flavor == Flavor::OpenPbs {
        fuller.flavor = lesser.flavor;
    }
    fuller.vnode_cpus = fuller
        .vnode_cpus
        .or(lesser.vnode_cpus.filter(|_| fuller.detail < Detail::Full));
    // An exact count beats a lower bound, and a larger lower bound beats a smaller.
    let certainty = |asked: &Asked| {
        (
            asked.way != Way::AtLeast,
            asked.cpus * usize::from(asked.way == Way::AtLeast),
        )
    };
    let both = lesser.asked.clone().into_iter().chain(fuller.asked.take());
    fuller.asked = both.max_by_key(certainty);
    if fuller.state == JobState::Unstated {
        fuller.state = lesser.state;
    }
    for (ours, theirs) in [
        (&mut fuller.user, &lesser.user),
        (&mut fuller.queue, &lesser.queue),
    ] {
        if ours.is_empty() {
            ours.clone_from(theirs);
        }
    }
}
