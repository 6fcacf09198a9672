//! Keeps the `ncpus` of this host's vnodes in the store, where they decide whether a CPU is a core
//! or a thread: see `Settings::slots_for`. No event tells them, and a usual start asks nobody.

use std::collections::BTreeMap;

use super::OpenPbs;
use crate::{
    PbsMom,
    machine::SlotKind,
    pbs::{ServerNode, exec_vnode::Chunk, same_host},
    sys::Deadline,
};

/// Asks the server only if one of `chunks`, which are on this host, is on a vnode that is new to us.
pub fn learn(mom: &OpenPbs, host: &str, chunks: &[Chunk], deadline: Deadline) {
    let kept = mom.store.kept_ncpus().unwrap_or_default();
    if chunks.iter().any(|chunk| !kept.contains_key(&chunk.vnode)) && matters(mom) {
        list_anew(mom, host, deadline);
    }
}

/// Follows an admin's change, and returns whether there was one.
pub fn refresh(mom: &OpenPbs, host: &str, deadline: Deadline) -> bool {
    if !matters(mom) {
        return false;
    }
    let kept = mom.store.kept_ncpus();
    let is_current = |kept: &BTreeMap<String, usize>| {
        let names = kept.keys().map(String::as_str);
        let listed = mom.server(deadline).vnodes_named(names);
        listed.is_ok_and(|vnodes| of_host(&vnodes, host) == *kept)
    };
    if !kept.as_ref().is_some_and(is_current) {
        list_anew(mom, host, deadline);
    }
    mom.store.kept_ncpus() != kept
}

/// Whether any `ncpus` would make a CPU a core here.
fn matters(mom: &OpenPbs) -> bool {
    let may_be_cores = |machine| mom.settings.slots_for(&machine, Some(1)) == SlotKind::Core;
    !mom.settings.states_slots && mom.store.machine().is_ok_and(may_be_cores)
}

/// Only a listing of the whole cluster shows which vnodes a host has. Without an answer, the last
/// one stays.
fn list_anew(mom: &OpenPbs, host: &str, deadline: Deadline) {
    let found = of_host(&mom.server(deadline).vnodes().unwrap_or_default(), host);
    if !found.is_empty() {
        mom.store.keep_ncpus(&found);
    }
}

fn of_host(vnodes: &[ServerNode], host: &str) -> BTreeMap<String, usize> {
    let is_here =
        |vnode: &&ServerNode| same_host(&vnode.name, host) || same_host(&vnode.vnode, host);
    let ncpus = |vnode: &ServerNode| (vnode.vnode.clone(), vnode.np.unwrap_or(0));
    vnodes.iter().filter(is_here).map(ncpus).collect()
}
