//! `doctor`'s checks of whether this OpenPBS mom has our hook, and no rival to it.

use anyhow::Result;
use cpusetctl_moms::programs::Programs;

use crate::{
    doctor::{Check, Verdict, advice, fault, fine, skipped},
    openpbs::{HOOK, OpenPbs, grant::natural_vnode},
    pbs::{conf, short_name},
    setup::openpbs as setup,
    sys::{Deadline, files},
};

const CURE: &str = "cpusetctl setup, as root on the server's host";

pub fn of_wiring(mom: &OpenPbs, deadline: Deadline) -> Vec<Check> {
    vec![
        Check::of("hook", hook(mom)),
        Check::of("vnode", vnode(mom, deadline)),
        Check::of("other hooks", other_hooks(mom)),
        Check::of("mom's limits", own_memory_limits(mom)),
    ]
}

fn hook(mom: &OpenPbs) -> Result<Verdict> {
    let hooks = mom.home.private().join("hooks");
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
        || !setup::events(mom.settings)
            .split(',')
            .all(|event| value("event").is_some_and(|events| events.contains(event)))
    {
        let with = if mom.settings.accounting {
            ", with accounting = true there too"
        } else {
            ""
        };
        return fault(
            "the hook is disabled, or lacks events",
            format!("{CURE}{with}"),
        );
    }
    if script.trim() != setup::script(&Programs::find()?, mom.settings)?.trim() {
        return fault(
            "the hook is from another release, or calls cpusetctl by another path",
            CURE,
        );
    }
    let (alarm, needed) = (
        value("alarm")
            .and_then(|seconds| seconds.parse().ok())
            .unwrap_or(30),
        setup::alarm(mom),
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
fn vnode(mom: &OpenPbs, deadline: Deadline) -> Result<Verdict> {
    let name = match conf::path("PBS_MOM_NODE_NAME") {
        Some(name) => name.display().to_string(),
        None => short_name(&nix::unistd::gethostname()?.to_string_lossy()).to_string(),
    };
    match natural_vnode(mom, &mom.settings.node_name()?, deadline) {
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

fn own_memory_limits(mom: &OpenPbs) -> Result<Verdict> {
    if !mom.settings.limit_memory {
        return fine("limit_memory is off");
    }
    let path = mom.home.private().join("config");
    let Ok(config) = files::read(&path).map(Option::unwrap_or_default) else {
        return skipped("only root can read the mom's config");
    };
    if enforces_mem(&config) {
        return advice(
            "with $enforce mem, the mom kills a job by its own count, which has shared pages many times",
            format!(
                "remove that line from {}, and send the mom a SIGHUP",
                path.display()
            ),
        );
    }
    // The mom learns of `vmem` from `exec_vnode`, which has only what the scheduler counts.
    fine(
        "its config has no $enforce mem; pvmem limits each process's address space, and vmem does only if sched_config has it among its resources",
    )
}

/// The last line about it counts, and `!mem` switches it off.
fn enforces_mem(config: &str) -> bool {
    let switch = |line: &str| match line.split_whitespace().take(2).collect::<Vec<_>>()[..] {
        ["$enforce", "mem"] => Some(true),
        ["$enforce", "!mem"] => Some(false),
        _ => None,
    };
    config.lines().rev().find_map(switch) == Some(true)
}

fn other_hooks(mom: &OpenPbs) -> Result<Verdict> {
    if files::names(&mom.home.private().join("hooks")).is_err() {
        return skipped("only root can read the mom's hooks");
    }
    setup::rivals::check_leaves_cpusets_alone(&mom.home)?;
    fine("none manages cpusets")
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_last_line_about_mem_counts() {
        let configs = [
            "$enforce !mem\n$enforce mem\n$enforce cpuburst",
            "$enforce mem\n$enforce !mem",
            "#$enforce mem",
        ];
        assert_eq!(configs.map(super::enforces_mem), [true, false, false]);
    }
}
