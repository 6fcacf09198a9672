//! Keeps the `ncpus` of this host's vnodes in the store. Their sum decides whether OpenPBS's CPU is
//! a core or a thread here: see `Settings::slots_for`.
//!
//! No event tells us `ncpus`. Keeping the numbers spares a usual start a question to the server.

use std::collections::BTreeMap;

use cpusetctl_linux::{machine::SlotKind, sys::Deadline};
use cpusetctl_pbs::{ServerNode, exec_vnode::Chunk};

use super::vnodes;
use crate::PbsNode;

/// Asks the server for `ncpus` if the store doesn't know the vnode of one of `chunks`. The chunks
/// are a job's chunks on this host.
pub fn learn(node: &PbsNode, host: &str, chunks: &[Chunk], deadline: Deadline) {
    let kept = node.store.kept_ncpus().unwrap_or_default();
    if chunks.iter().any(|chunk| !kept.contains_key(&chunk.vnode)) && matters(node) {
        list_anew(node, host, deadline);
    }
}

/// Updates the store after an admin has changed `ncpus`. Returns whether the numbers have changed.
pub fn refresh(node: &PbsNode, host: &str, deadline: Deadline) -> bool {
    if !matters(node) {
        return false;
    }
    let kept = node.store.kept_ncpus();
    let is_current = |kept: &BTreeMap<String, usize>| {
        let names = kept.keys().map(String::as_str);
        let listed = node.mom.server(deadline).vnodes_named(names);
        listed.is_ok_and(|vnodes| by_vnode(&vnodes) == *kept)
    };
    if !kept.as_ref().is_some_and(is_current) {
        list_anew(node, host, deadline);
    }
    node.store.kept_ncpus() != kept
}

/// Whether `ncpus` matters here. It matters only if the settings leave `slots` open and some value
/// of `ncpus` would make a CPU a core.
fn matters(node: &PbsNode) -> bool {
    let may_be_cores = |machine| node.settings.slots_for(&machine, Some(1)) == SlotKind::Core;
    !node.settings.states_slots && node.store.machine().is_ok_and(may_be_cores)
}

/// If the server doesn't answer, the stored numbers stay.
fn list_anew(node: &PbsNode, host: &str, deadline: Deadline) {
    let listed = vnodes::of_host(&node.mom.server(deadline), host);
    let found = by_vnode(&listed.unwrap_or_default());
    if !found.is_empty() {
        node.store.keep_ncpus(&found);
    }
}

fn by_vnode(vnodes: &[ServerNode]) -> BTreeMap<String, usize> {
    let ncpus = |vnode: &ServerNode| vnode.np.filter(|_| !vnode.is_stale()).unwrap_or(0);
    vnodes
        .iter()
        .map(|vnode| (vnode.vnode.clone(), ncpus(vnode)))
        .collect()
}
