//! Counts the CPUs that an exclusive job keeps from other jobs without having been granted them.
//! For example, an exclusive job with 4 CPUs on a host of 16 keeps 12 idle. No CPU is counted for
//! two jobs.

use std::collections::{BTreeMap, HashMap, HashSet};

use cpusetctl_pbs::{Flavor, Hold, ServerNode};

use super::{
    JobRecord,
    hosts::{HostNumbers, HostRecords},
    job_record::OnVnodes,
    roster::Roster,
};

/// The idle CPUs that one job holds.
#[derive(Default)]
pub struct IdleCpus {
    pub cpus: usize,
    /// The job holds at least one whole host, and not only vnodes.
    pub has_hosts: bool,
    /// The true count may be higher, because the input lacks the size of a host or vnode that the
    /// job holds.
    pub is_at_least: bool,
}

/// The cluster's CPUs that haven't been counted for any job yet.
pub struct SpareCpus<'a> {
    hosts: HostNumbers,
    records: BTreeMap<usize, HostRecords<'a>>,
    /// For each host whose size is known, the number of CPUs that no job was granted or holds.
    left: HashMap<usize, usize>,
    taken_vnodes: HashSet<&'a str>,
    /// For each job's number, the vnodes whose state `job-exclusive` shows that the job holds them.
    /// This is the only sign for a job whose `exec_vnode` isn't in the input.
    by_state: HashMap<usize, Vec<&'a ServerNode>>,
}

impl<'a> SpareCpus<'a> {
    /// `jobs` must have every job that holds CPUs.
    pub fn new<'j>(
        nodes: &'a [ServerNode],
        roster: &Roster,
        jobs: impl Iterator<Item = &'j JobRecord>,
    ) -> Self {
        let mut hosts = HostNumbers::default();
        let records: BTreeMap<_, _> = HostRecords::by_host(nodes, &mut hosts).collect();
        let sizes = records
            .iter()
            .filter_map(|(&host, records)| Some((host, records.cpus()?)));
        let mut left: HashMap<_, _> = sizes.collect();
        for host in jobs.flat_map(|job| &job.hosts) {
            left.entry(hosts.number(&host.name))
                .and_modify(|left| *left = left.saturating_sub(host.part.count));
        }
        let mut by_state = HashMap::<_, Vec<_>>::new();
        for parts in records.values().map(HostRecords::parts) {
            let on_host: HashSet<_> = parts
                .iter()
                .flat_map(|part| &part.jobs)
                .map(|(id, _)| id)
                .collect();
            let is_closed = |part: &&&ServerNode| {
                part.flavor == Flavor::OpenPbs && part.state.contains("job-exclusive")
            };
            for &part in parts.iter().filter(is_closed) {
                let holder = match &part.jobs[..] {
                    [(id, _)] => Some(id),
                    [] if on_host.len() == 1 => on_host.iter().next().copied(),
                    _ => None,
                };
                if let Some(job) = holder.and_then(|id| roster.find(id)) {
                    by_state.entry(job).or_default().push(part);
                }
            }
        }
        Self {
            hosts,
            records,
            left,
            taken_vnodes: HashSet::new(),
            by_state,
        }
    }

    /// Takes the CPUs that this job keeps idle out of the spare CPUs, and returns their count.
    /// `number` is the job's number in the roster. `single_job` says that every job has its nodes
    /// to itself.
    pub fn take(&mut self, job: &JobRecord, number: usize, single_job: bool) -> IdleCpus {
        let mut idle = IdleCpus::default();
        let described = job.vnodes.as_deref();
        match described.filter(|vnodes| !vnodes.chunks.is_empty() && !single_job) {
            Some(OnVnodes { place, chunks }) => {
                let mut granted = HashMap::<_, usize>::new();
                chunks
                    .iter()
                    .for_each(|chunk| *granted.entry(&chunk.vnode).or_default() += chunk.ncpus);
                for chunk in chunks {
                    let records = self.records.get(&self.hosts.number(&chunk.host));
                    let sharing = records.map_or("", |records| records.sharing_of(&chunk.vnode));
                    match (
                        Hold::of(place, sharing),
                        records.and_then(|records| records.vnode(&chunk.vnode)),
                    ) {
                        (Hold::Granted, _) => {}
                        (Hold::Host, _) => self.take_host(&chunk.host, &mut idle),
                        (Hold::Vnode, Some(vnode)) => {
                            self.take_vnode(vnode, granted[&chunk.vnode], &mut idle)
                        }
                        (Hold::Vnode, None) => idle.is_at_least = true,
                    }
                }
            }
            None if job.exclusive || single_job => {
                idle.is_at_least = job.hosts.is_empty();
                job.hosts
                    .iter()
                    .for_each(|host| self.take_host(&host.name, &mut idle));
            }
            None => {
                for vnode in self.by_state.remove(&number).unwrap_or_default() {
                    let granted = vnode
                        .jobs
                        .iter()
                        .map(|(_, slots)| vnode.cpus_of(slots).unwrap_or(1))
                        .sum();
                    self.take_vnode(vnode, granted, &mut idle);
                }
            }
        }
        idle
    }

    fn take_host(&mut self, name: &str, idle: &mut IdleCpus) {
        let left = self
            .left
            .get_mut(&self.hosts.number(name))
            .map(std::mem::take);
        idle.cpus += left.unwrap_or(0);
        idle.is_at_least |= left.is_none();
        idle.has_hosts = true;
    }

    fn take_vnode(&mut self, vnode: &'a ServerNode, granted: usize, idle: &mut IdleCpus) {
        let host = self.hosts.number(&vnode.name);
        match self.left.get_mut(&host).zip(vnode.np) {
            Some((left, size)) if self.taken_vnodes.insert(&vnode.vnode) => {
                let cpus = size.saturating_sub(granted).min(*left);
                *left -= cpus;
                idle.cpus += cpus;
                idle.has_hosts |= self.records[&host].cpus() == Some(size);
            }
            Some(_) => {}
            None => idle.is_at_least |= vnode.np.is_none() && granted > 0,
        }
    }
}
