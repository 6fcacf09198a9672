//! Works out what a job holds on this host from its `exec_vnode`. Every start, resume and move goes
//! by the result.

use anyhow::Result;
use cpusetctl_linux::{
    machine::Machine,
    problem::{ErrorKind, NodeFault},
    sets::MAX_NUMBER,
    sys::Deadline,
};
use cpusetctl_node::{Basis, Grant, GrantedGpus, store::Cache};
use cpusetctl_pbs::{
    Hold, ServerNode,
    exec_vnode::{Chunk, Vnodes, memory_of},
    same_host,
};
use cpusetctl_place::{Request, ThreadsPerCore};
use cpusetctl_settings::{NodeAccess, NodeResources};

use super::ncpus;
use crate::PbsNode;

/// Asks the server for what `grant` needs and no event tells: the `ncpus` of this host's vnodes, and
/// the host's `sharing`. The answers are kept in the store, so a usual start asks nothing.
pub fn learn_about_vnodes(
    node: &PbsNode,
    vnodes: &Vnodes,
    host: &str,
    deadline: Deadline,
) -> Result<()> {
    ncpus::learn(node, host, &chunks_here(vnodes, host)?, deadline);
    // An outdated `sharing` must not give a job all CPUs on top of other jobs. So we ask again
    // whenever this job could get the whole host.
    let may_get_whole_host = vnodes.place.contains("excl")
        || kept_sharing(node).is_none_or(|sharing| sharing.contains("excl"));
    if may_get_whole_host {
        // If the server doesn't answer, `grant` goes by the last answer, or by the job's `place` alone.
        let _ = look_up_natural_vnode(node, host, deadline);
    }
    Ok(())
}

/// Returns what the job holds on `host`. Call `learn_about_vnodes` first.
pub fn grant(node: &PbsNode, vnodes: &Vnodes, host: &str) -> Result<Grant> {
    let here = chunks_here(vnodes, host)?;
    let has_numa_vnodes = here.iter().any(|chunk| chunk.index.is_some());
    let machine = has_numa_vnodes.then(|| node.store.machine()).transpose()?;
    let sharing = kept_sharing(node).unwrap_or_default();
    let mut request = request(&here, host, &vnodes.place, &sharing);
    if let Some(machine) = &machine {
        let is_ours = node.settings.node_resources == NodeResources::Numa;
        add_numa_vnodes(&mut request, &here, machine, is_ours);
    }
    request.exclusive |= node.settings.node_access == NodeAccess::SingleJob;
    let holds_no_cpus = here.iter().all(|chunk| chunk.ncpus == 0)
        && !takes_whole_host(&here, host, &vnodes.place, &sharing);
    let mut policy = node.mom.policy();
    // The threads that no job gets are the best ones for a job without CPUs of its own.
    if holds_no_cpus {
        policy.threads = ThreadsPerCore::All;
    }
    Ok(Grant {
        holds_no_cpus,
        request,
        policy,
        share: Ok(memory_of(&here)),
        gpus: GrantedGpus::Count(here.iter().map(|chunk| chunk.ngpus).sum()),
        basis: Basis::Count {
            run_count: vnodes.run_count,
        },
    })
}

/// Returns the job's chunks on `host`, and fails if the job has none there.
fn chunks_here(vnodes: &Vnodes, host: &str) -> Result<Vec<Chunk>> {
    let here = vnodes.chunks_on(host)?;
    if here.is_empty() {
        return Err(NodeFault::Name.mark(ErrorKind::Input.error(
            format!(
                "this node is {host}, but exec_vnode is {:.200}",
                vnodes.exec_vnode
            ),
            "set node_name in the settings to the name of this node's vnodes",
        )));
    }
    Ok(here)
}

/// Builds the request for placement. OpenPBS has no core numbers, so the slots `0..count` only
/// carry the count. A job with no CPUs on this host may use all the host's CPUs, but keeps none
/// from other jobs.
fn request(chunks: &[Chunk], host: &str, place: &str, sharing: &str) -> Request {
    let count: usize = chunks.iter().map(|chunk| chunk.ncpus).sum();
    Request {
        slots: (0..count.clamp(1, MAX_NUMBER as usize) as u32).collect(),
        exclusive: count == 0 || takes_whole_host(chunks, host, place, sharing),
        memory: memory_of(chunks).resident(),
        ..Request::default()
    }
}

/// Asks for each NUMA vnode's CPUs on that vnode's NUMA node.
///
/// In the vnodes that we or the stock hook make, the N of `HOST[N]` is the kernel's number for the NUMA
/// node. In a site's own vnodes it counts the host's NUMA nodes from 0. The two differ where the kernel
/// leaves numbers out.
fn add_numa_vnodes(request: &mut Request, chunks: &[Chunk], machine: &Machine, are_ours: bool) {
    let domains = &machine.domains;
    for chunk in chunks.iter().filter(|chunk| chunk.ncpus > 0) {
        let Some(number) = chunk.index else { continue };
        let by_count = Some(number).filter(|&number| !are_ours && number < domains.len());
        let by_kernel = || {
            domains
                .iter()
                .position(|it| it.nodes.contains(number as u32))
        };
        if let Some(index) = by_count.or_else(by_kernel) {
            *request.in_domains.entry(index).or_default() += chunk.ncpus;
            request.near = request.near.union(&domains[index].nodes);
        }
    }
}

fn takes_whole_host(chunks: &[Chunk], host: &str, place: &str, sharing: &str) -> bool {
    let is_on_numa_vnodes = chunks.iter().any(|chunk| !same_host(&chunk.vnode, host));
    Hold::of(place, sharing).takes_whole_host(is_on_numa_vnodes)
}

/// Asks the server for the natural vnode, which stands for the whole host. The vnode's name and
/// `sharing` are then cached, because finding the name takes a listing of the whole cluster.
pub fn look_up_natural_vnode(
    node: &PbsNode,
    host: &str,
    deadline: Deadline,
) -> Result<Option<ServerNode>> {
    let server = node.mom.server(deadline);
    let name = node
        .store
        .recall(Cache::Vnode)
        .map_or(host.to_owned(), |(name, _): (String, String)| name);
    // When a hook updates a vnode under a wrong name, OpenPBS creates a vnode without CPUs. Such a
    // vnode is not the natural vnode.
    let is_natural = |vnode: &ServerNode| same_host(&vnode.vnode, host) && vnode.np.is_some();
    let natural = match server.vnode(&name)?.filter(is_natural) {
        None => server.vnodes()?.into_iter().find(is_natural),
        found => found,
    };
    let seen = natural
        .as_ref()
        .map_or((host, ""), |natural| (&natural.vnode, &natural.sharing));
    node.store.remember(Cache::Vnode, &seen);
    Ok(natural)
}

/// The `sharing` of the host's natural vnode, as the server last gave it.
fn kept_sharing(node: &PbsNode) -> Option<String> {
    let (_name, sharing): (String, String) = node.store.recall(Cache::Vnode)?;
    Some(sharing)
}

#[cfg(test)]
mod tests {
    use cpusetctl_linux::machine;
    use cpusetctl_pbs::exec_vnode;

    use super::*;

    fn summary(exec_vnode: &str, place: &str) -> (usize, bool, u64, String) {
        let machine = machine::from_description("pack:2 numa:1(indexes=0,8) core:2 pu:1").unwrap();
        let chunks = exec_vnode::parse(exec_vnode).unwrap();
        let mut request = request(&chunks, "n", place, "");
        add_numa_vnodes(&mut request, &chunks, &machine, false);
        (
            request.slots.len(),
            request.exclusive,
            request.memory,
            request.near.to_string(),
        )
    }

    #[test]
    fn amounts_add_up_over_chunks_and_a_numa_vnode_draws_the_job_to_its_node() {
        assert_eq!(
            summary("(n:ncpus=1:mem=1kb)+(n:ncpus=2:mem=2kb)", "free"),
            (3, false, 3072, String::new())
        );
        assert_eq!(
            summary("(n[1]:ncpus=2+n[0]:mem=1kb)", ""),
            (2, false, 1024, "8".to_owned())
        );
    }

    #[test]
    fn our_own_vnodes_go_by_the_kernels_numbers() {
        let machine = machine::from_description("pack:3 numa:1(indexes=0,2,4) pu:4").unwrap();
        let chunks = exec_vnode::parse("(n[2]:ncpus=1+n[4]:ncpus=2)+(n[2]:ncpus=2)").unwrap();
        for (are_ours, expected) in [(true, vec![(1, 3), (2, 2)]), (false, vec![(2, 5)])] {
            let mut request = Request::default();
            add_numa_vnodes(&mut request, &chunks, &machine, are_ours);
            assert_eq!(Vec::from_iter(request.in_domains), expected);
        }
    }

    #[test]
    fn a_job_gets_the_whole_host_if_it_has_it_alone_or_has_no_cpus_there() {
        for (exec_vnode, place, whole) in [
            ("(n:ncpus=1)", "scatter:excl", true),
            ("(n[0]:ncpus=1)", "excl", false),
            ("(n[0]:ncpus=1)", "exclhost", true),
            ("(n:ncpus=0:mem=1kb)", "", true),
            ("(n:ncpus=1)", "group=excl", false),
        ] {
            assert_eq!(summary(exec_vnode, place).1, whole, "{exec_vnode} {place}");
        }
    }
}
