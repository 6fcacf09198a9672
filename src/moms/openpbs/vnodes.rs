//! With the setting `node_resources`, tells the server how large this host is. `size.rs` works out
//! the figures.
//!
//! The mom keeps the vnodes that a hook has made only until it stops, and the server marks them Stale
//! if the next mom doesn't report them. So they are reported at each start of the mom.

use anyhow::Result;
use cpusetctl_linux::{
    machine::{self, meminfo},
    sys::Deadline,
};
use cpusetctl_node::store::Cache;
use cpusetctl_pbs::{Server, ServerNode, same_host, why_no_job_fits};
use cpusetctl_settings::NodeResources;

use super::{
    grant,
    size::{self, Hardware, Vnode},
};
use crate::PbsNode;

/// The lines that report the host's size when the mom starts. `name` is the mom's name for itself.
pub fn lines_at_startup(node: &PbsNode, name: &str) -> Result<String> {
    Ok(lines(&wanted(node, name)?))
}

/// The lines that report the host's size again. There are none unless the size has changed, a vnode is
/// missing, or the server offers too much. So an admin can offer less with `qmgr`, until the mom's
/// next start.
pub fn lines_for_a_change(node: &PbsNode, own: &ServerNode, server: &Server) -> Result<String> {
    let mut wanted = wanted(node, &own.vnode)?;
    let is_known = node.store.recall(Cache::Size).as_ref() == Some(&wanted);
    let are_fine = |listed: &[ServerNode]| {
        let is_fine = |vnode| shown(vnode, listed).is_some_and(|shown| is_within(shown, vnode));
        wanted.iter().all(is_fine)
    };
    let names = wanted.iter().map(|vnode| vnode.name.as_str());
    if wanted.is_empty() || is_known && server.vnodes_named(names).is_ok_and(|it| are_fine(&it)) {
        return Ok(String::new());
    }

    // Any other vnode of this host would offer its CPUs a second time, as after a change from "numa"
    // to "host". Only a listing of the whole cluster finds those.
    let listed = of_host(server, &node.host)?;
    let is_wanted = |other: &ServerNode| wanted.iter().any(|vnode| vnode.name == other.vnode);
    let others = listed
        .iter()
        .filter(|&other| !is_wanted(other) && amounts(other) != (0, 0, 0));
    let others = Vec::from_iter(others.map(|other| Vnode::empty(&other.vnode)));
    // The size counts as known only once the server shows it, since this answer can be lost.
    let is_shown =
        |it: &Vnode| shown(it, &listed).map(amounts) == Some((it.ncpus, it.mem, it.ngpus));
    if others.is_empty() && wanted.iter().all(is_shown) {
        node.store.remember(Cache::Size, &wanted);
    }
    wanted.extend(others);
    Ok(lines(&wanted))
}

/// Says why the scheduler can send this host no job, if it can't. A server that doesn't answer is no
/// such reason.
pub fn why_none_takes_a_job(node: &PbsNode, deadline: Deadline) -> Option<&'static str> {
    let own = grant::look_up_natural_vnode(node, &node.host, deadline).ok()??;
    // Most hosts have CPUs on one of these two vnodes, which spares a listing of the whole cluster.
    let server = node.mom.server(deadline);
    let first = || server.vnode(&format!("{}[0]", own.vnode)).ok()?;
    if own.offers_cpus() || first().is_some_and(|first| first.offers_cpus()) {
        return None;
    }
    why_no_job_fits(&Vec::from_iter(&of_host(&server, &node.host).ok()?))
}

/// All the vnodes of a host. This lists the whole cluster, because nothing else shows which they are.
pub fn of_host(server: &Server, host: &str) -> Result<Vec<ServerNode>> {
    let mut vnodes = server.vnodes()?;
    vnodes.retain(|vnode| same_host(&vnode.name, host) || same_host(&vnode.vnode, host));
    Ok(vnodes)
}

/// The vnodes that the settings have this host report, which are none by default.
fn wanted(node: &PbsNode, name: &str) -> Result<Vec<Vnode>> {
    let settings = node.settings;
    if !settings.reports_size() {
        return Ok(Vec::new());
    }
    let mut machine = machine::this_machine()?;
    let map = node.slot_map(&machine, !node.ids()?.is_empty())?;
    machine.usable = machine.usable.without(&node.withheld_cpus()?);
    let hardware = Hardware {
        machine: &machine,
        map: &map,
        inventory: node.gpus()?,
        reserved_memory: settings.reserved_memory,
        swap: meminfo::swap_total()?,
    };
    Ok(match settings.node_resources {
        NodeResources::Numa => size::of_numa_nodes(name, &hardware),
        _ => vec![size::of_host(name, &hardware)],
    })
}

/// The server's record of a vnode, unless that is missing or Stale.
fn shown<'a>(vnode: &Vnode, listed: &'a [ServerNode]) -> Option<&'a ServerNode> {
    listed
        .iter()
        .find(|shown| shown.vnode == vnode.name && !shown.is_stale())
}

/// A vnode's CPUs, megabytes of memory and GPUs.
fn amounts(shown: &ServerNode) -> (usize, u64, usize) {
    (
        shown.np.unwrap_or(0),
        shown.memory.unwrap_or(0) >> 20,
        shown.gpus,
    )
}

fn is_within(shown: &ServerNode, vnode: &Vnode) -> bool {
    let (ncpus, mem, ngpus) = amounts(shown);
    ncpus <= vnode.ncpus && mem <= vnode.mem && ngpus <= vnode.ngpus
}

fn lines(vnodes: &[Vnode]) -> String {
    let line = |Vnode {
                    name,
                    ncpus,
                    ngpus,
                    mem,
                    vmem,
                    hpmem,
                }: &Vnode| {
        format!(
            "size {name} ncpus={ncpus} ngpus={ngpus} mem={mem}mb vmem={vmem}mb hpmem={hpmem}mb\n"
        )
    };
    vnodes.iter().map(line).collect()
}
