//! What a job holds on this host, from its `exec_vnode`. Every start, resume and move goes by this.

use anyhow::Result;

use super::{OpenPbs, ncpus};
use crate::{
    PbsMom,
    lifecycle::{Basis, Grant, GrantedGpus, Mom},
    machine::Machine,
    pbs::{
        Hold, ServerNode,
        exec_vnode::{Chunk, Vnodes, memory_of},
        same_host,
    },
    placement::Request,
    problem::{ErrorKind, NodeFault},
    sets::{MAX_NUMBER, Mems},
    settings::NodeAccess,
    store::Cache,
    sys::Deadline,
};

pub fn grant(mom: &OpenPbs, vnodes: &Vnodes, host: &str, deadline: Deadline) -> Result<Grant> {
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
    ncpus::learn(mom, host, &here, deadline);
    let has_numa_vnodes = here.iter().any(|chunk| chunk.index.is_some());
    let machine = has_numa_vnodes.then(|| mom.store.machine()).transpose()?;
    let sharing = sharing(mom, host, vnodes.place.contains("excl"), deadline);
    let mut request = request(&here, host, &vnodes.place, &sharing, machine.as_ref());
    request.exclusive |= mom.settings.node_access == NodeAccess::SingleJob;
    let holds_no_cpus = here.iter().all(|chunk| chunk.ncpus == 0)
        && !takes_whole_host(&here, host, &vnodes.place, &sharing);
    Ok(Grant {
        holds_no_cpus,
        request,
        policy: mom.policy(),
        share: Ok(memory_of(&here)),
        gpus: GrantedGpus::Count(here.iter().map(|chunk| chunk.ngpus).sum()),
        basis: Basis::Count {
            run_count: vnodes.run_count,
        },
    })
}

/// OpenPBS has no core numbers: the slots only carry the count. A job with no CPUs on this host may
/// use all of them, and holds none.
fn request(
    chunks: &[Chunk],
    host: &str,
    place: &str,
    sharing: &str,
    machine: Option<&Machine>,
) -> Request {
    let count: usize = chunks.iter().map(|chunk| chunk.ncpus).sum();
    let numa_vnodes = chunks
        .iter()
        .filter(|chunk| chunk.ncpus > 0)
        .filter_map(|chunk| machine?.domains.get(chunk.index?));
    Request {
        slots: (0..count.clamp(1, MAX_NUMBER as usize) as u32).collect(),
        exclusive: count == 0 || takes_whole_host(chunks, host, place, sharing),
        memory: memory_of(chunks).resident(),
        near: Mems::union_of(numa_vnodes.map(|domain| &domain.nodes)),
    }
}

fn takes_whole_host(chunks: &[Chunk], host: &str, place: &str, sharing: &str) -> bool {
    let is_on_numa_vnodes = chunks.iter().any(|chunk| !same_host(&chunk.vnode, host));
    Hold::of(place, sharing).takes_whole_host(is_on_numa_vnodes)
}

/// The vnode that stands for the whole host. Its name is remembered, since finding it takes a
/// listing of the cluster.
pub fn natural_vnode(mom: &OpenPbs, host: &str, deadline: Deadline) -> Result<Option<ServerNode>> {
    let server = mom.server(deadline);
    let name = mom
        .store
        .recall(Cache::Vnode)
        .map_or(host.to_owned(), |(name, _): (String, String)| name);
    // A vnode without CPUs is what OpenPBS makes of a hook's update under the wrong name.
    let is_natural = |vnode: &ServerNode| same_host(&vnode.vnode, host) && vnode.np.is_some();
    let natural = match server.vnode(&name)?.filter(is_natural) {
        None => server.vnodes()?.into_iter().find(is_natural),
        found => found,
    };
    let seen = natural
        .as_ref()
        .map_or((host, ""), |natural| (&natural.vnode, &natural.sharing));
    mom.store.remember(Cache::Vnode, &seen);
    Ok(natural)
}

/// The `sharing` of the host's vnode, which no event tells. The server's last answer will do,
/// unless it could give a job all CPUs on top of other jobs.
fn sharing(mom: &OpenPbs, host: &str, asks_for_all: bool, deadline: Deadline) -> String {
    let last = || {
        mom.store
            .recall(Cache::Vnode)
            .map(|(_, sharing): (String, String)| sharing)
    };
    if asks_for_all || last().is_none_or(|sharing| sharing.contains("excl")) {
        // Without an answer, the job's own word counts.
        let _ = natural_vnode(mom, host, deadline);
    }
    last().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{machine, pbs::exec_vnode};

    fn summary(exec_vnode: &str, place: &str) -> (usize, bool, u64, String) {
        let machine = machine::from_description("pack:2 numa:1(indexes=0,8) core:2 pu:1").unwrap();
        let chunks = exec_vnode::parse(exec_vnode).unwrap();
        let request = request(&chunks, "n", place, "", Some(&machine));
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
