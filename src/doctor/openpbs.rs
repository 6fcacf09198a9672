//! Checks that an OpenPBS mom has our hook, and that no other hook or limit gets in its way.

use anyhow::Result;
use cpusetctl_linux::{
    machine::meminfo,
    sys::{Deadline, files},
    text,
};
use cpusetctl_moms::{
    PbsNode,
    openpbs::{HOOK, accounting, grant::look_up_natural_vnode, stock_jobs, vnodes},
    programs::Programs,
};
use cpusetctl_pbs::{ServerNode, conf, same_host, short_name, why_no_job_fits};
use cpusetctl_settings::Settings;

use crate::{
    doctor::{Check, Verdict, advice, fault, fine, skipped},
    setup::openpbs as setup,
};

const CURE: &str = "cpusetctl setup, as root on the server's host";

pub fn checks(node: &PbsNode, deadline: Deadline) -> Vec<Check> {
    vec![
        Check::of("hook", hook(node)),
        Check::of("vnode", vnode(node, deadline)),
        Check::of("vnodes' states", vnode_states(node, deadline)),
        Check::of("preemption", preemption(node, deadline)),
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
        return fault(
            "the hook is disabled, or lacks events",
            format!("{CURE}, with the same history and accounting in the settings there"),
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
        Ok(Some(natural)) => (if node.settings.reports_size() {
            fault
        } else {
            advice
        })(
            format!(
                "the mom calls itself {name} and the server calls it {}, so the node can send no report",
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

/// Checks that the scheduler can send the host a job, and still can after the mom's next start.
fn vnode_states(node: &PbsNode, deadline: Deadline) -> Result<Verdict> {
    let Ok(listed) = vnodes::of_host(&node.mom.server(deadline), &node.host) else {
        return skipped("the server can't be asked");
    };
    let names_of = |fits: fn(&ServerNode) -> bool| {
        Vec::from_iter(
            listed
                .iter()
                .filter(|it| fits(it))
                .map(|it| it.vnode.as_str()),
        )
        .join(",")
    };
    let (stale, parts) = (
        names_of(ServerNode::is_stale),
        names_of(|it| it.offers_cpus() && !same_host(&it.vnode, &it.name)),
    );
    let report_them = format!(
        "set node_resources = \"numa\" in {}, or \"host\" for a single vnode; the server follows within two minutes",
        node.settings.path.display()
    );
    if let Some(cause) = why_no_job_fits(&Vec::from_iter(&listed)) {
        let cure = match node.settings.reports_size() {
            true => "wait two minutes for the node's report, or send pbs_mom a SIGHUP",
            false => &report_them,
        };
        fault(format!("this node can take no job: {cause}"), cure)
    } else if !parts.is_empty() && !node.settings.reports_size() && nothing_else_makes_vnodes(node)
    {
        fault(
            format!("nothing reports {parts} any more, so they turn Stale at the mom's next start"),
            report_them,
        )
    } else if !stale.is_empty() {
        advice(
            format!("the mom no longer reports {stale}"),
            format!("qmgr -c 'delete node {stale}'"),
        )
    } else {
        fine("none is Stale")
    }
}

/// Whether the mom has neither vnode definitions nor another hook that runs at its start. Only root
/// can tell.
fn nothing_else_makes_vnodes(node: &PbsNode) -> bool {
    let (private, ours) = (node.mom.home().private(), format!("{HOOK}.HK"));
    let runs_at_start = |name: &String| {
        let is_another_hook = name.ends_with(".HK") && *name != ours;
        let hook = is_another_hook.then(|| files::read(&private.join("hooks").join(name)).ok()?);
        hook.flatten()
            .is_some_and(|it| it.contains("exechost_startup") && !it.contains("enabled=false"))
    };
    files::names(&private.join("config.d")).is_ok_and(|names| names.is_empty())
        && files::names(&private.join("hooks")).is_ok_and(|names| !names.iter().any(runs_at_start))
}

/// Checks that a job which the scheduler suspends can make room for the job that preempts it.
fn preemption(node: &PbsNode, deadline: Deadline) -> Result<Verdict> {
    const HARM: &str = "the scheduler gives a suspended job's memory to the job that preempts it, and the kernel can then kill either";
    const KEEP: &str = "have a suspended job keep its memory, with qmgr -c 'set server restrict_res_to_release_on_suspend = ncpus'";
    let settings = node.settings;
    let keeps_from_swap = |it: &Settings| it.limit_memory && !it.allow_swap;
    match node.mom.server(deadline).lends_memory_of_suspended_jobs() {
        Err(_) => skipped("the server can't be asked"),
        Ok(false) => fine("no job is started in the memory of a suspended job"),
        Ok(true) if meminfo::swap_total()? == 0 => advice(
            format!("{HARM}, since this node has no swap"),
            format!("add swap, or {KEEP}"),
        ),
        Ok(true) if settings.of_each_queue().all(keeps_from_swap) => advice(
            format!("{HARM}, since limited jobs may not swap"),
            format!("set allow_swap = true, or {KEEP}"),
        ),
        Ok(true) => fine(format!(
            "suspended jobs can be paged out to {} of swap",
            text::size(meminfo::swap_total()?)
        )),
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
    fine(match node.settings.accounting {
        true => "its config has no $enforce mem; pvmem limits each process's address space",
        false => {
            "its config has no $enforce mem; pvmem limits each process's address space, and vmem does only if sched_config has it among its resources"
        }
    })
}

fn other_hooks(node: &PbsNode) -> Result<Verdict> {
    if files::names(&node.mom.home().private().join("hooks")).is_err() {
        return skipped("only root can read the mom's hooks");
    }
    setup::rivals::check_leaves_cpusets_alone(node.mom.home())?;
    stock_jobs::check_understood(node.settings)?;
    fine("none manages cpusets")
}
