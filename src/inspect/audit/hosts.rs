//! The hosts of an input, from records of nodes and vnodes that can overlap.

use std::collections::{BTreeMap, HashMap};

use compact_str::CompactString;
use cpusetctl_pbs::{Flavor, ServerNode, same_host, short_name};

/// One host's records, each once. Of two under one name, the later counts.
#[derive(Default)]
pub struct HostRecords<'a> {
    /// By their names.
    pub vnodes: BTreeMap<&'a str, &'a ServerNode>,
    /// What `pbsnodes -a` makes of all its vnodes.
    sum: Option<&'a ServerNode>,
}

impl<'a> HostRecords<'a> {
    /// By the hosts' numbers, and so in the order of the input.
    pub fn by_host(nodes: &'a [ServerNode], hosts: &mut HostNumbers) -> BTreeMap<usize, Self> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for node in nodes {
            all.entry(hosts.number(&node.name)).or_default().push(node);
        }
        all.into_iter()
            .map(|(host, nodes)| (host, Self::of(&nodes)))
            .collect()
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
        for &node in nodes.iter().filter(|node| is_hosts_own(node)) {
            if node
                .is_sum
                .unwrap_or(in_parts > 0 && node.np >= Some(in_parts))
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

    /// HostRecords that add up to the host: its vnodes, unless some of those are missing.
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

    /// The record of that very vnode.
    pub fn vnode(&self, name: &str) -> Option<&'a ServerNode> {
        let own = self
            .vnodes
            .get("")
            .filter(|own| same_host(&own.vnode, name));
        self.vnodes.get(name).or(own).copied()
    }

    /// Empty if unknown.
    pub fn sharing_of(&self, vnode: &str) -> &'a str {
        let record = self
            .vnode(vnode)
            .or(self.sum)
            .or(self.vnodes.get("").copied());
        record.map_or("", |record| &record.sharing)
    }
}

/// Gives each host a number, which `n1` and `n1.example.org` share.
#[derive(Default)]
pub struct HostNumbers {
    by_short_name: HashMap<CompactString, Vec<usize>>,
    exact: HashMap<CompactString, usize>,
    names: Vec<String>,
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
                self.names.push(name.to_owned());
                self.names.len() - 1
            });
        self.exact.insert(name.into(), number);
        number
    }
}
