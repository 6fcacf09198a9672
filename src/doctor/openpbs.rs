//! Checks that an OpenPBS mom has our hook, and that no other hook or limit gets in its way.

use anyhow::Result;
use cpusetctl_linux::sys::{Deadline, files};
use cpusetctl_moms::{
    PbsNode,
    openpbs::{HOOK, accounting, grant::look_up_natural_vnode},
    programs::Programs,
};
use cpusetctl_pbs::{conf, short_name};

use crate::{
    doctor::{Check, Verdict, advice, fault, fine, skipped},
    setup::openpbs as setup,
};

const CURE: &str = "cpusetctl setup, as root on the server's host";

pub fn checks(node: &PbsNode, deadline: Deadline) -> Vec<Check> {
    vec![
        Check::of("hook", hook(node)),
        Check::of("vnode", vnode(node, deadline)),
        Check::of("other hooks", other_hooks(node)),
        Check::of("mom's limits", own_memory_limits(node)),
    ]
}

fn hook(node: &PbsNode) -> Result<Verdict> {
    let hooks = node.mom.home().private().join("hooks");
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
        || !setup::events(node.settings)
            .split(',')
            .all(|event| value("event").is_some_and(|events| events.contains(event)))
    {
        let with = if node.settings.accounting {
            ", with accounting = true there too"
        } else {
            ""
        };
        return fault(
            "the hook is disabled, or lacks events",
            format!("{CURE}{with}"),
        );
    }
    if script.trim() != setup::script(&Programs::find()?, node.settings)?.trim() {
        return fault(
            "the hook is from another release, or calls cpusetctl by another path",
            CURE,
        );
    }
    let (alarm, needed) = (
        value("alarm")
            .and_then(|seconds| seconds.parse().ok())
            .unwrap_or(30),
        setup::alarm(node.mom),
    );
    if alarm < needed {
        return fault(
            format!("the hook can take {needed} s, but is killed after {alarm} s"),
            format!("qmgr -c 'set hook {HOOK} alarm = {needed}'"),
        );
    }
    fine(format!("in {}", hooks.display()))
}

/// Checks that the mom and the server have the same name for this host's vnode. The hook can put
/// the node's report only on the vnode that has the mom's own name.
fn vnode(node: &PbsNode, deadline: Deadline) -> Result<Verdict> {
    let name = match conf::path("PBS_MOM_NODE_NAME") {
        Some(name) => name.display().to_string(),
        None => short_name(&nix::unistd::gethostname()?.to_string_lossy()).to_string(),
    };
    match look_up_natural_vnode(node, &node.host, deadline) {
        Ok(Some(natural)) if natural.vnode.eq_ignore_ascii_case(&name) => {
            fine(format!("the node's report goes on {name}"))
        }
        Ok(Some(natural)) => advice(
            format!(
                "the mom calls itself {name} and the server calls it {}, so audit --cluster gets no report",
                natural.vnode
            ),
            format!(
                "put PBS_MOM_NODE_NAME={} into {} and restart pbs_mom with -p (under systemd, first mend any fault that doctor finds in its unit); if pbsnodes -v {name} shows a vnode that has no jobs, qmgr -c 'delete node {name}'",
                natural.vnode,
                conf::file().display()
            ),
        ),
        Ok(None) => skipped("the server has no vnode for this host"),
        Err(_) => skipped("the server can't be asked"),
    }
}

fn own_memory_limits(node: &PbsNode) -> Result<Verdict> {
    if !node.settings.limit_memory {
        return fine("limit_memory is off");
    }
    let path = node.mom.home().private().join("config");
    let Ok(config) = files::read(&path).map(Option::unwrap_or_default) else {
        return skipped("only root can read the mom's config");
    };
    if accounting::enforces_memory(&config) {
        return advice(
            "with $enforce mem, the mom kills a job by its own count, which has shared pages many times",
            format!(
                "remove that line from {}, and send the mom a SIGHUP",
                path.display()
            ),
        );
    }
    // The mom reads `vmem` from `exec_vnode`, which holds only the resources that the scheduler
    // counts.
    fine(
        "its config has no $enforce mem; pvmem limits each process's address space, and vmem does only if sched_config has it among its resources",
    )
}

fn other_hooks(node: &PbsNode) -> Result<Verdict> {
    if files::names(&node.mom.home().private().join("hooks")).is_err() {
        return skipped("only root can read the mom's hooks");
    }
    setup::rivals::check_leaves_cpusets_alone(node.mom.home())?;
    fine("none manages cpusets")
}
