//! Turns hwloc's topology into a [`Machine`]. No other file uses the hwlocality crate.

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
    Domain, Machine, MemoryNode, Thread, gpu,
    model::{LOCAL_DISTANCE, REMOTE_DISTANCE},
};
use crate::{
    problem::ErrorKind,
    sets::{Cpus, MAX_NUMBER, Mems},
    sys::input,
};

/// The most CPUs that Linux can be built for.
const MAX_CPUS: u64 = 8192;
/// The most children that one object of a description may have. hwloc takes cubic time in that
/// number, and no real machine has more.
const MAX_CHILDREN: u64 = 1024;
const MAX_XML_BYTES: u64 = 64 << 20;
const VERSION_3: &str = "<topology version=\"3.";

/// Describes this machine, with all its online CPUs and memory, even if the caller is in a cpuset.
pub fn this_machine() -> Result<Machine> {
    // Leave out hwloc's x86 component. It runs on each CPU in turn, and so has to wait for CPUs
    // that jobs keep busy. On ARM and POWER, hwloc has no such component, and refuses to leave it
    // out.
    let topology = builder()?
        .without_component("x86")
        .or_else(|_| builder())?
        .build();
    Ok(describe(
        &topology.context("hwloc can't read this machine's topology")?,
        false,
        &gpu::memory_nodes(),
    ))
}

/// Describes another machine. `description` is the path of an hwloc XML file, or a synthetic
/// description such as `pack:2 numa:1 core:8 pu:1`.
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
        &Mems::default(),
    ))
}

/// The counts in a synthetic description: 2 and 8 for `pack:2 core:8`. They are checked before
/// hwloc starts to allocate that many objects.
fn level_sizes(description: &str) -> impl Iterator<Item = u64> {
    let count = |level: &str| level.split('(').next()?.rsplit(':').next()?.parse().ok();
    description.split_whitespace().filter_map(count)
}

/// Removes any text before `<topology`, and rewrites a file from hwloc 3 so that hwloc 2 can read
/// it.
///
/// Only two differences matter to us. hwloc before 2.10 refuses the version number 3. And hwloc 2
/// stops reading at an `<info>` element at the top level.
fn for_hwloc_2(file: &str) -> String {
    let xml = &file[file.find("<topology").unwrap_or(0)..];
    let lines = xml.lines().map(str::trim).filter(|line| {
        !(line.starts_with("<info ") && line.ends_with("/>") && xml.starts_with(VERSION_3))
    });
    let xml: String = lines.flat_map(|line| [line, "\n"]).collect();
    xml.replacen(VERSION_3, "<topology version=\"2.", 1)
}

fn builder() -> Result<TopologyBuilder> {
    // Include the CPUs and memory that the caller may not use. Otherwise a caller inside a cpuset
    // would get different logical numbers.
    Ok(Topology::builder()
        .with_flags(BuildFlags::INCLUDE_DISALLOWED)?
        .with_cpu_cache_type_filter(TypeFilter::KeepNone)?
        .with_type_filter(ObjectType::L3Cache, TypeFilter::KeepAll)?)
}

/// With `only_allowed`, whatever the topology marks as not allowed is unusable for jobs. That suits
/// a saved file. On this machine the mark only reflects the caller's own cpuset. `of_gpus` are NUMA
/// nodes that are GPUs' memory, though hwloc may not know it.
fn describe(topology: &Topology, only_allowed: bool, of_gpus: &Mems) -> Machine {
    let is_gpu = |node: &TopologyObject| {
        node.subtype() == Some(c"GPUMemory") || of_gpus.contains(os_index(node))
    };
    let mut numa: Vec<_> = topology.objects_with_type(ObjectType::NUMANode).collect();
    numa.sort_by_key(|node| os_index(node));
    let ordinary = Vec::from_iter(numa.iter().copied().filter(|node| !is_gpu(node)));
    let domains = domains(topology, &ordinary);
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
    // Some descriptions give no memory sizes at all. The sizes are then unknown, and not zero.
    let sizes_known = numa.iter().any(|node| node.total_memory() > 0);
    let memory_node = |node: &&TopologyObject| MemoryNode {
        id: os_index(node),
        bytes: node.total_memory().saturating_sub(huge_page_pools(node)),
        huge_bytes: huge_page_pools(node),
        usable: (node.total_memory() > 0 || !sizes_known)
            && (!only_allowed || topology.allowed_nodeset().is_set(os_index(node) as usize)),
        is_gpu: is_gpu(node),
    };
    let online = cpus(&topology.cpuset());
    Machine {
        threads: topology
            .objects_with_type(ObjectType::PU)
            .filter_map(thread)
            .collect(),
        offline: cpus(&topology.complete_cpuset()).without(&online),
        usable: if only_allowed {
            cpus(&topology.allowed_cpuset()).intersection(&online)
        } else {
            online
        },
        nodes: numa.iter().map(memory_node).collect(),
        distances: distances(topology, &numa).unwrap_or_default(),
        domains,
    }
}

/// Groups the CPUs by NUMA node. Each CPU goes to the smallest node that covers it. Several nodes
/// can cover a CPU, because hwloc gives a node without CPUs, such as a memory expander, all the
/// CPUs of the socket or machine that it is attached to.
fn domains(topology: &Topology, numa: &[&TopologyObject]) -> Vec<Domain> {
    let mut nodes: Vec<_> = numa
        .iter()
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
    // Some CPUs may still have no node, because hwloc can leave out a node that has no memory.
    // Group these CPUs by their socket and their nearest nodes.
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

/// The firmware's latencies between the NUMA nodes, row by row in the order of `numa`.
fn distances(topology: &Topology, numa: &[&TopologyObject]) -> Option<Vec<u64>> {
    // Matrices have names only since hwloc 2.1, so the name is preferred but not required.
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

/// The bytes in a NUMA node's pools of huge pages. hwloc counts them in the node's size, but
/// ordinary allocations can't use them.
fn huge_page_pools(node: &TopologyObject) -> u64 {
    let Some(ObjectAttributes::NUMANode(memory)) = node.attributes() else {
        return 0;
    };
    // Skip the first and smallest page size, which is that of ordinary pages.
    let pools = memory.page_types().iter().skip(1);
    pools.fold(0, |sum, pool| {
        sum.saturating_add(pool.size().get().saturating_mul(pool.count()))
    })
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
