//! Whether the node can start jobs. Torque requeues a failed start at once and without limit, so a
//! broken node would swallow the queue unless it says that it is broken.
//!
//! Most faults show at a glance. For the others, a failed start leaves a note of what failed, and
//! that one thing is tried again until it works. If it works while starts go on failing, only a
//! start can tell when the fault is mended, and one is let through from time to time.

use std::{
    os::unix::fs::MetadataExt,
    time::{Duration, SystemTime},
};

use anyhow::Result;

use super::{
    Node, ownership, parent,
    state::{self, Failures, Lock},
    stop,
};
use crate::{
    machine,
    pbs::{JobId, Mom, access::Access},
    placement::{self, Mode, Policy, Request},
    problem::Lasting,
    sets::Slots,
    sys::{privilege, process, syslog},
};

/// pbs_mom does nothing else while it waits, and NHC gives a check 5 s.
pub const TIME_LIMIT: Duration = Duration::from_secs(3);
pub const INVALID_SETTINGS: &str = "the settings are invalid";
/// Below the jobs' parent, and no job's id.
const PROBE: &str = "probe";
/// One failure can be bad luck, such as a server that was restarted.
const FAILURES_THAT_COUNT: u32 = 2;
const FIRST_PAUSE: Duration = Duration::from_secs(60);
const MAX_DOUBLINGS: u32 = 4;

/// Called after a failed start. `request` is there if it got that far.
pub fn note_failure(node: &Node, id: &JobId, error: &anyhow::Error, request: Option<&Request>) {
    let count = Failures::read().count + 1;
    let note = match (Lasting::of(error), request) {
        (Some(Lasting::No), _) => return,
        (Some(Lasting::Server), _) if count < FAILURES_THAT_COUNT => None,
        (Some(Lasting::Clients | Lasting::Server), _) => Some(format!("clients {id}")),
        (Some(Lasting::Placement), Some(request)) => Some(format!(
            "{} {}",
            if request.exclusive {
                "exclusive"
            } else {
                "slots"
            },
            request.slots
        )),
        (Some(Lasting::Name), _) => Some(format!(
            "name {}",
            node.settings.node_name().unwrap_or_default()
        )),
        (Some(Lasting::Permission), _) => Some("permission".to_owned()),
        (Some(Lasting::SecondMom), _) => Some(format!("mom {}", node.mom.home.display())),
        _ => Some("kernel".to_owned()),
    };
    let noted = note.iter().try_for_each(|note| state::note_fault(note));
    let is_understood =
        note.is_some_and(|note| try_again(&node.within(TIME_LIMIT), &note).is_some());
    if let Err(error) = noted.and(
        Failures {
            count,
            last: process::uptime(),
            is_understood,
        }
        .write(),
    ) {
        syslog::error(&format!("{error:#}"));
    }
}

/// What is wrong, in words that hold no quote and nothing that a user wrote.
pub fn fault(node: &Node) -> Option<String> {
    if privilege::is_root()
        && let Err(error) = revive_holder(node)
    {
        syslog::warning(&format!("{error:#}"));
    }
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
        privilege::is_root()
            && stop::reap(node, resident, "its processes have died at last").is_ok()
    };
    if let Some(stuck) = residents
        .iter()
        .find(|resident| resident.is_stuck() && !is_gone(resident))
    {
        return Some(format!(
            "job {} is stuck: its processes survive SIGKILL",
            stuck.id
        ));
    }

    let note = state::noted_fault()?;
    if let Some(fault) = try_again(node, &note) {
        return Some(fault);
    }
    let failures = Failures::read();
    if let Some(pause) = pause_left(failures, process::uptime()).filter(|_| !was_changed(node)) {
        let (count, seconds) = (failures.count, pause.as_secs());
        return Some(format!(
            "the last {count} starts failed and the next is let through in {seconds} s"
        ));
    }
    // Only root can, and will when the mom next asks.
    let _ = state::clear_fault().and_then(|()| {
        if failures.is_understood {
            Failures::clear()
        } else {
            Ok(())
        }
    });
    None
}

/// Whether that was needed.
pub fn revive_holder(node: &Node) -> Result<bool> {
    let is_lost = node
        .hierarchy
        .as_ref()
        .map_or(Ok(false), |hierarchy| hierarchy.has_lost_its_holder())?;
    if is_lost {
        parent::prepare(node, &Lock::take(node.deadline)?)?;
    }
    Ok(is_lost)
}

/// For how long the node stays out after failures whose cause no probe sees. Each one doubles it.
fn pause_left(failures: Failures, uptime: u64) -> Option<Duration> {
    let doublings = failures
        .count
        .checked_sub(FAILURES_THAT_COUNT)
        .filter(|_| !failures.is_understood)?;
    let since = Duration::from_nanos(uptime.saturating_sub(failures.last));
    (FIRST_PAUSE * (1 << doublings.min(MAX_DOUBLINGS))).checked_sub(since)
}

/// The settings or a client have changed since the last failure, which is worth a start at once.
fn was_changed(node: &Node) -> bool {
    let server = node.server();
    let clients = ["qstat", "pbsnodes", "qalter", "momctl"]
        .into_iter()
        .filter_map(|name| server.client_path(name));
    let mut found = clients
        .chain([node.settings.path.clone()])
        .filter_map(|path| path.metadata().ok());
    found.any(|found| {
        let changed =
            SystemTime::UNIX_EPOCH + Duration::new(found.ctime() as u64, found.ctime_nsec() as u32);
        Failures::written_at()
            .is_some_and(|failed| failed < changed && changed <= SystemTime::now())
    })
}

/// The fault that `note` is about, if it is still there.
fn try_again(node: &Node, note: &str) -> Option<String> {
    let (kind, detail) = note.split_once(' ').unwrap_or((note, ""));
    let ask_server = || node.server().node(&node.settings.node_name()?);
    let unless = |is_mended: bool, fault: &str| (!is_mended).then(|| fault.to_owned());
    match kind {
        "slots" | "exclusive" => {
            let request = Request {
                slots: detail.parse().unwrap_or_default(),
                exclusive: kind == "exclusive",
                ..Request::default()
            };
            let is_past_np = || {
                ask_server().is_ok_and(|here| {
                    here.np
                        .is_some_and(|np| request.slots.last() >= Some(np as u32))
                })
            };
            let fault = match node.mom.is_openpbs() {
                true => format!("a job found no {} free CPUs", request.slots.len()),
                false => format!("a job found no CPUs for slots {}", spaced(&request.slots)),
            };
            unless(
                can_place(node, &request).unwrap_or(false) || is_past_np(),
                &fault,
            )
        }
        "name" => unless(
            node.settings.node_name().is_ok_and(|name| name != detail) || ask_server().is_ok(),
            "the server has another name for this node",
        ),
        "permission" => {
            let access = || {
                ask_server().and_then(|here| Access::of(&node.server().attributes()?, &here.name))
            };
            unless(
                !node.settings.publishes()
                    || access().is_ok_and(|access| access == Access::Operator),
                "the server refuses to let this node publish layouts",
            )
        }
        "clients" => unless(
            ask_server().is_ok()
                && detail
                    .parse()
                    .map_or(true, |id| node.server().job(&id).is_ok()),
            "the PBS clients or trqauthd do not work or get no answer",
        ),
        "mom" => {
            let node = Node {
                mom: Mom::at(detail.into()),
                ..node.clone()
            };
            let is_alone = node
                .residents()
                .and_then(|jobs| ownership::check_sole_mom(&node, &jobs))
                .is_ok();
            unless(
                is_alone,
                "another mom has jobs in the same state or parent cpuset",
            )
        }
        _ => {
            match Lock::take(node.deadline).and_then(|lock| lock.check_writable().map(|()| lock)) {
                Ok(lock) => unless(
                    probe(node, &lock).is_ok(),
                    "the kernel refuses to make cpusets",
                ),
                Err(_) => Some(
                    "the lock in /run/cpusetctl is held or files can not be made there".to_owned(),
                ),
            }
        }
    }
}

/// The line goes into a status whose fields are separated by commas.
fn spaced(slots: &Slots) -> String {
    slots.to_string().replace(',', " ")
}

fn can_place(node: &Node, request: &Request) -> Result<bool> {
    let (mut machine, residents) = (machine::this_machine()?, node.residents()?);
    if privilege::is_root() {
        let available = parent::prepare(node, &Lock::take(node.deadline)?)?;
        machine.restrict(&available.cpus, &available.mems);
    }
    let map = node.slot_map(&machine, !residents.is_empty())?;
    let holders = residents
        .iter()
        .map(|resident| resident.holder())
        .collect::<Result<Vec<_>>>()?;
    let mode = if node.mom.is_openpbs() {
        Mode::Align
    } else {
        node.settings.mode
    };
    Ok(placement::place(
        &machine,
        &map,
        Policy {
            mode,
            ..node.settings.policy()
        },
        request,
        &holders,
    )
    .is_ok())
}

/// Does what a start does, short of moving a process.
fn probe(node: &Node, lock: &Lock) -> Result<()> {
    let available = parent::prepare(node, lock)?;
    let parent = node.hierarchy()?.parent(&node.settings.cgroup_parent);
    anyhow::ensure!(
        parent.can_have_members_below()?,
        "the parent has processes of its own"
    );
    let cpuset = parent.child(PROBE);
    let made = cpuset.establish(&available);
    cpuset.remove().and(made)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_that_no_probe_explains_keep_the_node_out_for_ever_longer_up_to_a_limit() {
        let left = |count, is_understood, seconds: u64| {
            pause_left(
                Failures {
                    count,
                    last: 0,
                    is_understood,
                },
                seconds * 1_000_000_000,
            )
            .map(|left| left.as_secs())
        };
        assert_eq!(
            [1, 2, 3, 99].map(|count| left(count, false, 0)),
            [None, Some(60), Some(120), Some(960)]
        );
        assert_eq!([left(2, false, 61), left(2, true, 0)], [None, None]);
    }
}
