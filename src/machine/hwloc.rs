//! Turns hwloc's tree into a [`Machine`]. The only user of hwlocality.

use std::path::Path;

use anyhow::{Context, Result};
use hwlocality::{
    Topology,
    cpu::cpuset::CpuSet,
    object::{TopologyObject, types::ObjectType},
    topology::builder::{BuildFlags, TopologyBuilder, TypeFilter},
};

use super::{Domain, Machine, MemoryNode, Thread};
use crate::{
    problem::ErrorKind,
    sets::{Cpus, MAX_NUMBER},
};

/// The most CPUs that Linux can be built for.
const MAX_CPUS: u64 = 8192;
const MAX_XML_BYTES: u64 = 64 << 20;

/// Everything online, whatever cpuset the caller is in.
pub fn this_machine() -> Result<Machine> {
    // The x86 component binds to each CPU in turn, and so waits for the busy ones. An hwloc that
    // was built without it, as on ARM and POWER, refuses its name.
    let topology = builder()?
        .without_component("x86")
        .or_else(|_| builder())?
        .build();
    Ok(describe(
        &topology.context("hwloc can't read this machine's topology")?,
        false,
    ))
}

/// An hwloc XML file, or a synthetic description such as `pack:2 numa:1 core:8 pu:1`.
pub fn from_description(description: &str) -> Result<Machine> {
    let refuse = |cause: &str| {
        ErrorKind::Input.error(
            format!("topology \"{description:.200}\" {cause}"),
            "give a file from `lstopo --disallowed FILE.xml`, or a description such as 'pack:2 numa:1 core:8 pu:1'",
        )
    };
    let source = match Path::new(description).metadata() {
        Ok(file) if file.len() > MAX_XML_BYTES => return Err(refuse("is larger than 64 MiB")),
        Ok(_) => builder()?.from_xml_file(description).ok(),
        Err(_) if synthetic_cpus(description) > MAX_CPUS => {
            return Err(refuse(&format!("has more than {MAX_CPUS} CPUs")));
        }
        Err(_) => builder()?.from_synthetic(description).ok(),
    };
    let topology = source.and_then(|source| source.build().ok());
    Ok(describe(
        &topology.ok_or_else(|| refuse("is no hwloc XML file or description"))?,
        true,
    ))
}

/// The product of the levels' counts, known before hwloc sets out to allocate them all.
fn synthetic_cpus(description: &str) -> u64 {
    let count = |level: &str| level.split('(').next()?.rsplit(':').next()?.parse().ok();
    description
        .split_whitespace()
        .filter_map(count)
        .fold(1, u64::saturating_mul)
}

fn builder() -> Result<TopologyBuilder> {
    // Without the disallowed resources, a caller inside a cpuset would see other logical numbers.
    Ok(Topology::builder()
        .with_flags(BuildFlags::INCLUDE_DISALLOWED)?
        .with_cpu_cache_type_filter(TypeFilter::KeepNone)?
        .with_type_filter(ObjectType::L3Cache, TypeFilter::KeepAll)?)
}

fn describe(topology: &Topology, heed_allowed: bool) -> Machine {
    let mut numa: Vec<_> = topology.objects_with_type(ObjectType::NUMANode).collect();
    numa.sort_by_key(|node| os_index(node));
    let domains = domains(topology, &numa);
    let thread = |unit: &TopologyObject| {
        let cpu = os_index(unit);
        let domain = domains
            .iter()
            .position(|domain| domain.cpus.contains(cpu))?;
        let lowest_of = |kind| cpus_of(unit.first_ancestor_with_type(kind)?).first();
        let cache = lowest_of(ObjectType::L3Cache).or(domains[domain].cpus.first())?;
        Some(Thread {
            cpu,
            core: lowest_of(ObjectType::Core).unwrap_or(cpu),
            cache,
            domain,
        })
    };
    // Some sources give no sizes at all. That means unknown, not a machine without memory.
    let sizes_known = numa.iter().any(|node| node.total_memory() > 0);
    let memory_node = |node: &&TopologyObject| MemoryNode {
        id: os_index(node),
        bytes: node.total_memory(),
        usable: (node.total_memory() > 0 || !sizes_known)
            && (!heed_allowed || topology.allowed_nodeset().is_set(os_index(node) as usize)),
        is_gpu: is_gpu(node),
    };
    let online = cpus(&topology.cpuset());
    Machine {
        threads: topology
            .objects_with_type(ObjectType::PU)
            .filter_map(thread)
            .collect(),
        offline: cpus(&topology.complete_cpuset()).without(&online),
        usable: if heed_allowed {
            cpus(&topology.allowed_cpuset()).intersection(&online)
        } else {
            online
        },
        nodes: numa.iter().map(memory_node).collect(),
        distances: distances(topology, &numa).unwrap_or_default(),
        domains,
    }
}

/// Each CPU belongs to the smallest node that covers it: hwloc gives a node without CPUs of its
/// own, such as a memory expander, all those of the package or machine that it hangs from.
fn domains(topology: &Topology, numa: &[&TopologyObject]) -> Vec<Domain> {
    let mut nodes: Vec<_> = numa
        .iter()
        .filter(|node| !is_gpu(node))
        .map(|node| (cpus_of(node), os_index(node)))
        .collect();
    nodes.sort_by_key(|(cpus, _)| cpus.len());
    let mut left = cpus(&topology.cpuset());
    let mut domains = Vec::new();
    for (covered, _) in &nodes {
        if covered.intersects(&left) {
            let twins = nodes
                .iter()
                .filter(|(other, _)| other == covered)
                .map(|(_, id)| *id);
            domains.push(Domain {
                cpus: covered.intersection(&left),
                nodes: twins.collect(),
            });
            left = left.without(covered);
        }
    }
    if !left.is_empty() {
        domains.push(Domain {
            cpus: left,
            nodes: Default::default(),
        });
    }
    domains.sort_by_key(|domain| domain.cpus.first());
    domains
}

fn distances(topology: &Topology, numa: &[&TopologyObject]) -> Option<Vec<u64>> {
    let matrices = topology.distances_with_name("NUMALatency").ok()?;
    let matrix = matrices.first()?;
    let order: Vec<_> = numa
        .iter()
        .map(|node| matrix.object_idx(node))
        .collect::<Option<_>>()?;
    let (values, width) = (matrix.distances(), matrix.num_objects());
    Some(
        order
            .iter()
            .flat_map(|row| order.iter().map(move |column| values[row * width + column]))
            .collect(),
    )
}

fn is_gpu(node: &TopologyObject) -> bool {
    node.subtype() == Some(c"GPUMemory")
}

fn os_index(object: &TopologyObject) -> u32 {
    object.os_index().unwrap_or(object.logical_index()) as u32
}

fn cpus_of(object: &TopologyObject) -> Cpus {
    object.cpuset().map(|set| cpus(&set)).unwrap_or_default()
}

fn cpus(set: &CpuSet) -> Cpus {
    // An XML file can describe an infinite set.
    let numbers = set.iter_set().map(usize::from);
    numbers
        .take_while(|&cpu| cpu <= MAX_NUMBER as usize)
        .map(|cpu| cpu as u32)
        .collect()
}
