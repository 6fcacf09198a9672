//! Whether this OpenPBS mom has our hook, and no rival to it.

use anyhow::Result;

use super::{Verdict, advice, fault, fine, skipped};
use crate::{
    node::{Node, openpbs::natural_vnode},
    pbs::{conf, short_name},
    setup::{
        Programs,
        openpbs::{self, EVENTS, HOOK},
    },
    sys::files,
};

const CURE: &str = "cpusetctl setup, as root on the server's host";

pub fn hook(node: &Node) -> Result<Verdict> {
    let hooks = node.mom.private().join("hooks");
    let read = |kind: &str| files::read(&hooks.join(format!("{HOOK}.{kind}")));
    let (Ok(definition), Ok(script)) = (read("HK"), read("PY")) else {
        return skipped("only root can read the mom's hooks");
    };
    let Some((definition, script)) = definition.zip(script) else {
        return fault(format!("this mom has no hook called {HOOK}"), CURE);
    };
    let value = |name: &str| {
        definition
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
    };
    if value("enabled") == Some("false")
        || !EVENTS
            .split(',')
            .all(|event| value("event").is_some_and(|events| events.contains(event)))
    {
        return fault("the hook is disabled, or lacks events", CURE);
    }
    if script.trim() != openpbs::script(&Programs::find()?, &node.settings)?.trim() {
        return fault(
            "the hook is from another release, or calls cpusetctl by another path",
            CURE,
        );
    }
    let (alarm, needed) = (
        value("alarm")
            .and_then(|seconds| seconds.parse().ok())
            .unwrap_or(30),
        openpbs::alarm(&node.settings),
    );
    if alarm < needed {
        return fault(
            format!("the hook can take {needed} s, but is killed after {alarm} s"),
            format!("qmgr -c 'set hook {HOOK} alarm = {needed}'"),
        );
    }
    fine(format!("in {}", hooks.display()))
}

/// The hook can put the node's report only on the vnode that has the mom's own name.
pub fn vnode(node: &Node) -> Result<Verdict> {
    let name = match conf::path("PBS_MOM_NODE_NAME") {
        Some(name) => name.display().to_string(),
        None => short_name(&nix::unistd::gethostname()?.to_string_lossy()).to_string(),
    };
    match natural_vnode(node, &node.settings.node_name()?) {
        Ok(Some(natural)) if natural.vnode.eq_ignore_ascii_case(&name) => {
            fine(format!("the node's report goes on {name}"))
        }
        Ok(Some(natural)) => advice(
            format!(
                "the mom calls itself {name} and the server calls it {}, so audit --cluster gets no report",
                natural.vnode
            ),
            format!(
                "put PBS_MOM_NODE_NAME={} into /etc/pbs.conf and restart pbs_mom with -p; if pbsnodes -v {name} shows a vnode, qmgr -c 'delete node {name}'",
                natural.vnode
            ),
        ),
        Ok(None) => skipped("the server has no vnode for this host"),
        Err(_) => skipped("the server can't be asked"),
    }
}

pub fn other_hooks(node: &Node) -> Result<Verdict> {
    if files::names(&node.mom.private().join("hooks")).is_err() {
        return skipped("only root can read the mom's hooks");
    }
    openpbs::check_no_other_manager(&node.mom)?;
    fine("none manages cpusets")
}
