//! Checks a node, and says how to mend each fault.

mod hardware;
mod openpbs;
mod permission;
mod ssh;
mod systemd;
mod torque;

use std::{collections::BTreeSet, os::unix::fs::MetadataExt};

use anyhow::Result;
use serde::Serialize;

use crate::{
    audit::Kind,
    machine,
    node::{Node, health, inspect, ownership, parent},
    placement::{MemoryNodes, Mode},
    problem::Blame,
    setup::{self, Programs, word},
    sys::privilege,
    text,
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// It works, but could work better.
    Advice,
    Fault,
    /// It couldn't be checked.
    Skipped,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    #[serde(flatten)]
    pub verdict: Verdict,
}

#[derive(Debug, Serialize)]
pub struct Verdict {
    pub status: Status,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cure: Option<String>,
}

impl Check {
    fn of(name: &'static str, result: Result<Verdict>) -> Self {
        let as_fault = |error| Verdict {
            status: Status::Fault,
            detail: text::cause(&error),
            cure: text::cure(&error),
        };
        Self {
            name,
            verdict: result.unwrap_or_else(as_fault),
        }
    }
}

fn fine(detail: impl ToString) -> Result<Verdict> {
    Ok(Verdict {
        status: Status::Ok,
        detail: detail.to_string(),
        cure: None,
    })
}

fn skipped(reason: impl ToString) -> Result<Verdict> {
    Ok(Verdict {
        status: Status::Skipped,
        detail: reason.to_string(),
        cure: None,
    })
}

fn advice(detail: impl ToString, cure: impl ToString) -> Result<Verdict> {
    Ok(Verdict {
        status: Status::Advice,
        detail: detail.to_string(),
        cure: Some(cure.to_string()),
    })
}

fn fault<T>(detail: impl std::fmt::Display, cure: impl std::fmt::Display) -> Result<T> {
    Err(Blame::Node.error(detail, cure))
}

/// `settings` is how reading them went. After a failure, `node` has the defaults.
pub fn examine(node: &Node, settings: Result<()>) -> Vec<Check> {
    let mut checks = Vec::new();
    let mut add = |name, result| checks.push(Check::of(name, result));
    let has_settings = settings.is_ok();
    add("settings", settings.and_then(|()| settings_file(node)));
    add("hierarchy", hierarchy(node));
    if !has_settings {
        add("the rest", skipped("it depends on the settings"));
        return checks;
    }
    add("home", home(node));
    add("parent cpuset", parent_cpuset(node));
    add("memory nodes", memory_nodes(node));
    if node.mom.is_openpbs() {
        add("hook", openpbs::hook(node));
        add("vnode", openpbs::vnode(node));
        add("other hooks", openpbs::other_hooks(node));
    } else {
        add(
            "programs",
            Programs::find().and_then(|programs| {
                programs
                    .check()
                    .and_then(|()| fine(programs.starter.display()))
            }),
        );
        add("hooks", torque::hooks(node));
        add("mom config", torque::config(node));
        add("running mom", torque::daemon(node));
        add("time limits", torque::time_limits(node));
    }
    add("systemd unit", systemd::unit(node));
    add("ssh", ssh::check());

    let here = node
        .settings
        .node_name()
        .and_then(|name| node.server().node(&name));
    let here =
        here.and_then(|here| inspect::check_name(&here.name, &node.residents()?).map(|()| here));
    let (here, named) = match here {
        Ok(here) => (
            Some(here.clone()),
            fine(format!("the server knows this node as {}", here.name)),
        ),
        Err(error) => (None, Err(error)),
    };
    add("node name", named);
    let machine =
        machine::this_machine().and_then(|machine| Ok((node.slot_map(&machine, false)?, machine)));
    // OpenPBS has no core numbers, so it always aligns.
    let mode = if node.mom.is_openpbs() {
        Mode::Align
    } else {
        node.settings.mode
    };
    let unasked = || skipped("the server gave no description of this node");
    match &machine {
        Ok((map, machine)) => {
            add(
                "np",
                here.as_ref()
                    .map_or_else(unasked, |here| hardware::np(here, machine, map, mode)),
            );
            add("slots", hardware::numbering(machine, map, mode));
        }
        Err(error) => add(
            "np",
            fault(format!("{error:#}"), "see that /sys is mounted"),
        ),
    }
    if !node.mom.is_openpbs() {
        add(
            "permission",
            here.as_ref()
                .map_or_else(unasked, |here| permission::check(node, here)),
        );
    }
    add("running jobs", running_jobs(node));
    // It repeats the other checks' faults, in fewer words.
    let is_explained = checks
        .iter()
        .any(|check| check.verdict.status == Status::Fault);
    if !is_explained {
        checks.push(Check::of(
            "health",
            health(node).map_or_else(
                || fine("no start has failed for a fault that is still there"),
                |cause| {
                    fault(
                        cause,
                        "see the checks above, and the failed start in journalctl -t cpusetctl",
                    )
                },
            ),
        ));
    }
    checks
}

/// Why the node can't start jobs, in a few words and within `node`'s deadline.
pub fn health(node: &Node) -> Option<String> {
    let wiring = setup::torque::broken_wiring(&node.mom, node.settings.mode != Mode::Observe);
    wiring
        .filter(|_| !node.mom.is_openpbs())
        .map(str::to_owned)
        .or_else(|| health::fault(node))
}

fn settings_file(node: &Node) -> Result<Verdict> {
    let settings = &node.settings;
    if settings.path.exists() {
        privilege::check_roots_alone(&settings.path)?;
        if settings.path.metadata()?.mode() & 0o004 == 0 {
            return advice(
                "users can't read them, so show fails for users",
                format!("chmod a+r {}", word(&settings.path)),
            );
        }
    }
    let absent = settings.reserved.without(&machine::online_cpus()?);
    if !absent.is_empty() {
        return advice(
            format!("the reserved CPUs {absent} are not online on this node"),
            "check reserved against lscpu",
        );
    }
    if node.mom.is_openpbs() && settings.mode != Mode::Observe {
        return fine("OpenPBS always aligns and publishes");
    }
    let publishing = if settings.publishes() { "on" } else { "off" };
    fine(
        format!(
            "mode {:?}, slots {:?}, publishing {publishing}",
            settings.mode, settings.slots
        )
        .to_lowercase(),
    )
}

fn hierarchy(node: &Node) -> Result<Verdict> {
    match node.hierarchy() {
        Err(error) if node.settings.mode == Mode::Observe => {
            advice(text::cause(&error), text::cure(&error).unwrap_or_default())
        }
        found => fine(found?),
    }
}

fn parent_cpuset(node: &Node) -> Result<Verdict> {
    parent::check_against_reserved(node)?;
    match parent::withheld(node)? {
        cpus if cpus.is_empty() => fine("it has every CPU that isn't reserved"),
        cpus => advice(
            format!("it lacks CPUs {cpus}, which no job gets"),
            format!("add {cpus} to reserved"),
        ),
    }
}

/// The default is kept for the sake of sites that rely on it.
pub fn memory_advice(node: &Node) -> Option<String> {
    let has_several = machine::this_machine()
        .is_ok_and(|machine| machine.nodes.iter().filter(|node| node.usable).count() > 1);
    (has_several && node.settings.mems == MemoryNodes::Local).then(|| {
        format!("A job that states no memory gets only that of its CPUs' NUMA nodes. To give it all, set mems = \"auto\" in {}", node.settings.path.display())
    })
}

fn memory_nodes(node: &Node) -> Result<Verdict> {
    match memory_advice(node) {
        Some(_) => advice(
            "a job that states no memory is killed if it outgrows its CPUs' NUMA nodes",
            "set mems = \"auto\"",
        ),
        None => fine("a job that states no memory can use all of it"),
    }
}

fn home(node: &Node) -> Result<Verdict> {
    let home = node.mom.home.display();
    match node
        .mom
        .other_home()
        .filter(|_| node.settings.pbs_home.is_none())
    {
        Some(other) => advice(
            format!(
                "{} has a mom's files too, and commands go by {home}",
                other.display()
            ),
            "remove the one that is out of use, or set pbs_home",
        ),
        None => fine(home),
    }
}

/// Jobs that would make a start fail.
fn running_jobs(node: &Node) -> Result<Verdict> {
    let residents = node.residents()?;
    ownership::check_sole_mom(node, &residents)?;
    if let Some(stuck) = residents.iter().find(|resident| resident.is_stuck()) {
        return fault(
            format!("job {} is stuck, and holds its CPUs", stuck.id),
            Kind::Stuck.cure(),
        );
    }
    let must_be_literal = !node.mom.is_openpbs() && node.settings.must_be_literal();
    for resident in residents.iter().filter(|_| must_be_literal) {
        let holder = resident.holder()?;
        if resident.record.as_ref().is_some_and(|record| {
            !record.exclusive && !holder.layout.cpus.is_subset(&record.slots.literally())
        }) {
            let cause = format!(
                "job {} holds CPUs {} under other slots, so a job that is given those can't start",
                resident.id, holder.layout.cpus
            );
            return fault(cause, "cpusetctl reconcile --move, or set publish = true");
        }
    }
    // "node name" says if the server can't be asked.
    let findings = inspect::inspect(node, &residents, true)
        .unwrap_or_default()
        .audit
        .findings;
    let unready: Vec<_> = findings
        .iter()
        .filter(|finding| finding.kind == Kind::Unready)
        .map(|finding| finding.job.as_str())
        .collect();
    if !unready.is_empty() {
        return fault(
            format!("{}: {}", unready.join(" "), Kind::Unready.meaning()),
            "cpusetctl reconcile",
        );
    }
    let unconfined = findings
        .iter()
        .filter(|finding| finding.kind == Kind::Unconfined)
        .map(|finding| &finding.job);
    let passing = residents
        .iter()
        .filter(|resident| resident.passes_unconfined())
        .map(|resident| &resident.id);
    let unconfined: BTreeSet<_> = unconfined.chain(passing).collect();
    match findings
        .iter()
        .find(|finding| finding.kind != Kind::Unconfined)
    {
        Some(finding) => advice(
            format!("job {}: {}", finding.job, finding.kind.meaning()),
            "cpusetctl audit",
        ),
        None if unconfined.is_empty() => fine(format!("{} here", residents.len())),
        None if node.settings.mode == Mode::Observe => {
            fine(format!("{} observed", unconfined.len()))
        }
        None => advice(
            format!(
                "jobs without a cpuset, as from before setup: {}",
                unconfined.len()
            ),
            "cpusetctl reconcile --move",
        ),
    }
}
