//! Turns hwloc's tree into a [`Machine`]. The only user of hwlocality.

use std::{collections::BTreeMap, io::Read, path::Path};

use anyhow::{Context, Result};
use hwlocality::{
    Topology,
    cpu::cpuset::CpuSet,
    object::{
        TopologyObject, attributes::ObjectAttributes, distance::DistancesKind, types::ObjectType,
    },
    topology::builder::{BuildFlags, TopologyBuilder, TypeFilter},
};

use super::{
    Domain, Machine, MemoryNode, Thread,
    model::{LOCAL_DISTANCE, REMOTE_DISTANCE},
};
use crate::{
    problem::ErrorKind,
    sets::{Cpus, MAX_NUMBER, Mems},
    sys::input,
};

/// The most CPUs that Linux can be built for.
const MAX_CPUS: u64 = 8192;
/// hwloc takes cubic time over an object's children, and no machine has more in one place.
const MAX_CHILDREN: u64 = 1024;
const MAX_XML_BYTES: u64 = 64 << 20;
const VERSION_3: &str = "<topology version=\"3.";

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
        Ok(_) => {
            let (_, file) = input::open(description.as_ref(), "an XML file from lstopo")?;
            let mut xml = String::new();
            let read = file.take(MAX_XML_BYTES + 1).read_to_string(&mut xml);
            let length = read.map_err(|error| refuse(&format!("can't be read: {error}")))?;
            if length as u64 > MAX_XML_BYTES {
                return Err(refuse("is larger than 64 MiB"));
            }
            builder()?.from_xml(&for_hwloc_2(&xml)).ok()
        }
        Err(_) if level_sizes(description).fold(1, u64::saturating_mul) > MAX_CPUS => {
            return Err(refuse(&format!("has more than {MAX_CPUS} CPUs")));
        }
        Err(_) if level_sizes(description).any(|size| size > MAX_CHILDREN) => {
            return Err(refuse(&format!("has a level of more than {MAX_CHILDREN}")));
        }
        Err(_) => builder()?.from_synthetic(description).ok(),
    };
    let topology = source.and_then(|source| source.build().ok());
    Ok(describe(
        &topology.ok_or_else(|| refuse("is no hwloc XML file or description"))?,
        true,
    ))
}

/// Known before hwloc sets out to allocate them all.
fn level_sizes(description: &str) -> impl Iterator<Item = u64> {
    let count = |level: &str| level.split('(').next()?.rsplit(':').next()?.parse().ok();
    description.split_whitespace().filter_map(count)
}

/// The topology alone. What we read of hwloc 3's differs only in its version, which hwloc refuses
/// before 2.10, and in `info` at the top, after which it reads no more.
fn for_hwloc_2(file: &str) -> String {
    let xml = &file[file.find("<topology").unwrap_or(0)..];
    let lines = xml.lines().map(str::trim).filter(|line| {
        !(line.starts_with("<info ") && line.ends_with("/>") && xml.starts_with(VERSION_3))
    });
    let xml: String = lines.flat_map(|line| [line, "\n"]).collect();
    xml.replacen(VERSION_3, "<topology version=\"2.", 1)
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
        let lowest_of = |kind| {
            Some(usize::from(unit.first_ancestor_with_type(kind)?.cpuset()?.first_set()?) as u32)
        };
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
        bytes: node.total_memory().saturating_sub(huge_page_pools(node)),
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
                neighbours: Mems::default(),
            });
            left = left.without(covered);
        }
    }
    // hwloc can have left out a node without memory.
    let mut without_node = BTreeMap::<_, Vec<u32>>::new();
    for unit in topology
        .objects_with_type(ObjectType::PU)
        .filter(|unit| left.contains(os_index(unit)))
    {
        let nodes_in = |above: &TopologyObject| {
            let cpus = cpus_of(above);
            let found: Mems = nodes
                .iter()
                .filter(|(own, _)| own.intersects(&cpus))
                .map(|(_, id)| *id)
                .collect();
            Some(found).filter(|found| !found.is_empty())
        };
        let package = unit
            .first_ancestor_with_type(ObjectType::Package)
            .map(TopologyObject::logical_index);
        let neighbours = unit.ancestors().find_map(nodes_in).unwrap_or_default();
        without_node
            .entry((package, neighbours))
            .or_default()
            .push(os_index(unit));
    }
    domains.extend(
        without_node
            .into_iter()
            .map(|((_, neighbours), cpus)| Domain {
                cpus: cpus.into_iter().collect(),
                nodes: Mems::default(),
                neighbours,
            }),
    );
    domains.sort_by_key(|domain| domain.cpus.first());
    domains
}

fn distances(topology: &Topology, numa: &[&TopologyObject]) -> Option<Vec<u64>> {
    // Matrices have names only since hwloc 2.1.
    let matrices = topology
        .distances_with_type(None, ObjectType::NUMANode)
        .ok()?;
    let latencies = matrices
        .iter()
        .filter(|matrix| matrix.kind().contains(DistancesKind::MEANS_LATENCY));
    let matrix = latencies.min_by_key(|matrix| matrix.name() != Some(c"NUMALatency"))?;
    let order: Vec<_> = numa.iter().map(|node| matrix.object_idx(node)).collect();
    let (values, width) = (matrix.distances(), matrix.num_objects());
    let cell = |from: usize, to: usize| match order[from].zip(order[to]) {
        Some((row, column)) => values[row * width + column],
        None if from == to => LOCAL_DISTANCE,
        None => REMOTE_DISTANCE,
    };
    Some(
        (0..numa.len())
            .flat_map(|from| (0..numa.len()).map(move |to| cell(from, to)))
            .collect(),
    )
}

/// In bytes. hwloc counts them as part of the node, though no ordinary page can come from them.
fn huge_page_pools(node: &TopologyObject) -> u64 {
    let Some(ObjectAttributes::NUMANode(memory)) = node.attributes() else {
        return 0;
    };
    // The first and smallest size is that of ordinary pages.
    let pools = memory.page_types().iter().skip(1);
    pools.fold(0, |sum, pool| {
        sum.saturating_add(pool.size().get().saturating_mul(pool.count()))
    })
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
