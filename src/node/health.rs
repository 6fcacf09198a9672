//! Whether the node can start jobs. Torque requeues a failed start at once and without limit, so a
//! broken node would swallow the queue unless it says that it is broken.
//!
//! Most faults show at a glance. For the others, a failed start leaves a note of what failed, and
//! that one thing is tried again until it works.

use anyhow::{Result, ensure};

use super::{
    Node,
    state::{self, Lock},
    stop,
};
use crate::{
    machine,
    pbs::access::Access,
    placement::{self, Mode, Request},
    problem::{Blame, Lasting},
    sets::Slots,
    sys::{privilege, syslog},
};

/// Below the jobs' parent, and no job's id.
const PROBE: &str = "probe";

/// Called after a failed start. `request` is there if it got that far.
pub fn note_failure(node: &Node, error: &anyhow::Error, request: Option<&Request>) {
    let note = match (Lasting::of(error), request) {
        (Some(Lasting::Placement), Some(request)) => {
            format!("{} {}", if request.exclusive { "exclusive" } else { "slots" }, request.slots)
        }
        (Some(Lasting::Name), _) => format!("name {}", node.settings.node_name().unwrap_or_default()),
        (Some(Lasting::Permission), _) => "permission".to_owned(),
        (Some(Lasting::Clients), _) => "clients".to_owned(),
        // If it was the job's own doing after all, the probe will pass.
        _ if Blame::of(error) == Blame::Node => "kernel".to_owned(),
        _ => return,
    };
    if let Err(error) = state::note_fault(&note) {
        syslog::error(&format!("{error:#}"));
    }
}

/// What is wrong, in words that hold no quote and nothing that a user wrote.
pub fn fault(node: &Node) -> Option<String> {
    if node.settings.mode == Mode::Observe {
        return None;
    }
    if node.hierarchy.is_none() {
        return Some("no cgroup hierarchy has the cpuset controller".to_owned());
    }
    if !state::has_room() {
        return Some("/run is full or read-only".to_owned());
    }
    let Ok(residents) = node.residents() else {
        return Some("the cpusets or their records are unreadable".to_owned());
    };
    let is_gone = |resident| {
        privilege::is_root() && stop::reap(node, resident, "its processes have died at last").is_ok()
    };
    if let Some(stuck) = residents.iter().find(|resident| resident.is_stuck() && !is_gone(resident)) {
        return Some(format!("job {} is stuck: its processes survive SIGKILL", stuck.id));
    }

    let note = state::noted_fault()?;
    let (kind, detail) = note.split_once(' ').unwrap_or((&note, ""));
    let ask_server = || node.server().node(&node.settings.node_name()?);
    let (is_mended, fault) = match kind {
        "slots" | "exclusive" => {
            let request = Request {
                slots: detail.parse().unwrap_or_default(),
                exclusive: kind == "exclusive",
                ..Request::default()
            };
            let is_past_np = || {
                ask_server()
                    .is_ok_and(|here| here.np.is_some_and(|np| request.slots.last() >= Some(np as u32)))
            };
            (
                can_place(node, &request).unwrap_or(false) || is_past_np(),
                format!("a job found no CPUs for slots {}", spaced(&request.slots)),
            )
        }
        "name" => (
            node.settings.node_name().is_ok_and(|name| name != detail) || ask_server().is_ok(),
            "the server has another name for this node".to_owned(),
        ),
        "permission" => {
            let access =
                || ask_server().and_then(|here| Access::of(&node.server().attributes()?, &here.name));
            (
                !node.settings.publishes() || access().is_ok_and(|access| access == Access::Operator),
                "the server refuses to let this node publish layouts".to_owned(),
            )
        }
        "clients" => (ask_server().is_ok(), "the PBS clients or trqauthd do not work".to_owned()),
        _ => (probe(node).is_ok(), "the kernel refuses to make cpusets".to_owned()),
    };
    if !is_mended {
        return Some(fault);
    }
    // Only root can, and will when the mom next asks.
    let _ = state::clear_fault();
    None
}

/// The line goes into a status whose fields are separated by commas.
fn spaced(slots: &Slots) -> String {
    slots.to_string().replace(',', " ")
}

fn can_place(node: &Node, request: &Request) -> Result<bool> {
    let (mut machine, residents) = (machine::this_machine()?, node.residents()?);
    if privilege::is_root() {
        let _lock = Lock::take(node.deadline)?;
        let available = node.hierarchy()?.prepare(&node.settings.cgroup_parent, node.deadline)?;
        machine.restrict(&available.cpus, &available.mems);
    }
    let map = node.slot_map(&machine, !residents.is_empty())?;
    let holders = residents.iter().map(|resident| resident.holder()).collect::<Result<Vec<_>>>()?;
    Ok(placement::place(&machine, &map, node.settings.policy(), request, &holders).is_ok())
}

/// Does what a start does, short of moving a process.
fn probe(node: &Node) -> Result<()> {
    let lock = Lock::take(node.deadline)?;
    lock.check_writable()?;
    let hierarchy = node.hierarchy()?;
    let available = hierarchy.prepare(&node.settings.cgroup_parent, node.deadline)?;
    let parent = hierarchy.parent(&node.settings.cgroup_parent);
    ensure!(parent.can_have_members_below()?, "the parent has processes of its own");
    let cpuset = parent.child(PROBE);
    let made = cpuset.establish(&available);
    cpuset.remove().and(made)
}
