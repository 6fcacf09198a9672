//! Groups the records of `pbsnodes` by host. The input can describe a host several times: as a
//! whole, as its vnodes, or under both a short and a full name.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use compact_str::CompactString;
use cpusetctl_pbs::{Flavor, ServerNode, same_host, short_name, why_no_job_fits};
use smallvec::SmallVec;

/// The records of one host. If two records have the same name, the later record counts.
#[derive(Default)]
pub struct HostRecords<'a> {
    /// The vnodes, by name. The vnode that has the host's own name is stored under the empty name.
    pub vnodes: BTreeMap<&'a str, &'a ServerNode>,
    /// The record in which `pbsnodes -a` adds up all the host's vnodes.
    sum: Option<&'a ServerNode>,
}

impl<'a> HostRecords<'a> {
    /// Each host's number and records, in the order of the input.
    pub fn by_host(
        nodes: &'a [ServerNode],
        hosts: &mut HostNumbers,
    ) -> impl Iterator<Item = (usize, Self)> + use<'a> {
        let mut all = BTreeMap::<_, SmallVec<[_; 2]>>::new();
        for node in nodes {
            all.entry(hosts.number(&node.name)).or_default().push(node);
        }
        all.into_iter()
            .map(|(host, nodes)| (host, Self::of(&nodes)))
    }

    fn of(nodes: &[&'a ServerNode]) -> Self {
        let is_hosts_own =
            |node: &ServerNode| node.flavor == Flavor::Torque || same_host(&node.vnode, &node.name);
        let parts = nodes.iter().filter(|node| !is_hosts_own(node));
        let mut records = Self {
            vnodes: parts.map(|node| (node.vnode.as_str(), *node)).collect(),
            sum: None,
        };
        let in_parts = records.cpus_of_vnodes();
        let parts = records.vnodes.values().flat_map(|vnode| &vnode.jobs);
        let jobs_in_parts: BTreeSet<_> = parts.map(|(id, _)| id.as_str()).collect();
        // `pbsnodes -Sj` prints the host's own vnode just like the sum of all. But a sum has all
        // the vnodes' CPUs and jobs, and it has another job only if it has other CPUs too.
        let looks_like_sum = |node: &ServerNode| {
            let jobs: BTreeSet<_> = node.jobs.iter().map(|(id, _)| id.as_str()).collect();
            node.np == Some(in_parts) && jobs == jobs_in_parts
                || node.np > Some(in_parts) && jobs.is_superset(&jobs_in_parts)
        };
        for &node in nodes.iter().filter(|node| is_hosts_own(node)) {
            if node
                .is_sum
                .unwrap_or_else(|| in_parts > 0 && looks_like_sum(node))
            {
                records.sum = Some(node);
            } else {
                records.vnodes.insert("", node);
            }
        }
        records
    }

    fn cpus_of_vnodes(&self) -> usize {
        self.vnodes.values().filter_map(|vnode| vnode.np).sum()
    }

    /// A set of records that covers the host exactly once. These are its vnodes. If some vnodes are
    /// missing from the input, the record of their sum is used instead.
    pub fn parts(&self) -> Vec<&'a ServerNode> {
        match self.sum {
            Some(sum) if self.vnodes.is_empty() || sum.np > Some(self.cpus_of_vnodes()) => {
                vec![sum]
            }
            _ => self.vnodes.values().copied().collect(),
        }
    }

    pub fn cpus(&self) -> Option<usize> {
        self.parts()
            .iter()
            .filter_map(|part| part.np)
            .reduce(usize::saturating_add)
    }

    /// The record of the vnode with that name. The sum of a host's vnodes never stands in for it.
    pub fn vnode(&self, name: &str) -> Option<&'a ServerNode> {
        let own = self
            .vnodes
            .get("")
            .filter(|own| same_host(&own.vnode, name));
        self.vnodes.get(name).or(own).copied()
    }

    /// The `sharing` attribute of a vnode, or else that of its host. Empty if the input has
    /// neither.
    pub fn sharing_of(&self, vnode: &str) -> &'a str {
        let record = self
            .vnode(vnode)
            .or(self.sum)
            .or(self.vnodes.get("").copied());
        record.map_or("", |record| &record.sharing)
    }
}

/// A node that is in service, but to which the scheduler can send no job.
#[derive(Debug, serde::Serialize)]
pub struct UnusableNode {
    pub host: String,
    pub reason: &'static str,
}

/// Finds such nodes in a listing of vnodes.
pub fn unusable_nodes(vnodes: &[ServerNode]) -> Vec<UnusableNode> {
    let by_host = HostRecords::by_host(vnodes, &mut HostNumbers::default());
    let unusable = by_host.filter_map(|(_, records)| {
        let parts = records.parts();
        let reason = why_no_job_fits(&parts)?;
        Some(UnusableNode {
            host: parts[0].name.clone(),
            reason,
        })
    });
    unusable.collect()
}

/// Gives each host a number, counting from 0. `n1` and `n1.example.org` get the same number.
#[derive(Default)]
pub struct HostNumbers {
    by_short_name: HashMap<CompactString, SmallVec<[usize; 2]>>,
    exact: HashMap<CompactString, usize>,
    names: Vec<CompactString>,
}

impl HostNumbers {
    pub fn number(&mut self, name: &str) -> usize {
        if let Some(&number) = self.exact.get(name) {
            return number;
        }
        let alike = self.by_short_name.entry(short_name(name)).or_default();
        let number = alike
            .iter()
            .copied()
            .find(|&number| same_host(&self.names[number], name))
            .unwrap_or_else(|| {
                alike.push(self.names.len());
                self.names.push(name.into());
                self.names.len() - 1
            });
        self.exact.insert(name.into(), number);
        number
    }
}
