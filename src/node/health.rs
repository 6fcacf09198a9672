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

use super::{LocalJob, Node, Phase, gate::Gate, memory::limit, ownership, parent, reap};
use crate::{
    JobId, MomHome, ServerView,
    cgroup::{Controller, JobCgroup},
    machine,
    placement::{self, Mode, Request},
    problem::NodeFault,
    sets::Slots,
    store::{Failures, Fault},
    sys::{Deadline, privilege, process, syslog},
};

/// pbs_mom does nothing else while it waits, and NHC gives a check 5 s.
pub const TIME_LIMIT: Duration = Duration::from_secs(3);
pub const INVALID_SETTINGS: &str = "the settings are invalid";
/// The name of a trial cpuset below the jobs' parent. It is no job's id.
const PROBE: &str = "probe";
/// One failure can be bad luck, such as a server that was restarted.
const FAILURES_THAT_COUNT: u32 = 2;
const FIRST_PAUSE: Duration = Duration::from_secs(60);
const MAX_DOUBLINGS: u32 = 4;

pub struct Health<'a> {
    node: &'a Node<'a>,
    deadline: Deadline,
}

impl<'a> Health<'a> {
    pub fn within(limit: Duration, node: &'a Node<'a>) -> Self {
        let deadline = Deadline::after(limit);
        Self { node, deadline }
    }

    /// Called after a failed start. `request` is there if the start got that far.
    pub fn note_failure(&self, id: &JobId, error: &anyhow::Error, request: Option<&Request>) {
        let node = self.node;
        let before = node.store.failures();
        let count = before.count + 1;
        let fault = match (NodeFault::of(error), request) {
            (Some(NodeFault::NotThisNode), _) => return,
            (Some(NodeFault::Server), _) if count < FAILURES_THAT_COUNT => None,
            (Some(NodeFault::Clients | NodeFault::Server), _) => {
                Some(Fault::Clients(id.to_string()))
            }
            (Some(NodeFault::Placement), Some(request)) => Some(Fault::Placement {
                slots: request.slots.clone(),
                exclusive: request.exclusive,
            }),
            (Some(NodeFault::Name), _) => Some(Fault::Name(node.host.clone())),
            (Some(NodeFault::Permission), _) => Some(Fault::Permission),
            (Some(NodeFault::SecondMom), _) => Some(Fault::SecondMom(node.mom.home().path.clone())),
            _ => Some(Fault::Kernel),
        };
        let mut failures = Failures {
            count,
            last: process::uptime(),
            fault: fault.clone().or(before.fault),
            is_understood: false,
        };
        // The fault is noted before it is tried again, since this call can be killed while it tries.
        let mut noted = node.store.note_failures(&failures);
        if fault.is_some_and(|fault| self.try_again(&fault).is_some()) {
            failures.is_understood = true;
            noted = node.store.note_failures(&failures);
        }
        if let Err(error) = noted {
            syslog::error(&format!("{error:#}"));
        }
    }

    /// What is wrong, in words that hold no quote and nothing that a user wrote.
    pub fn repair_and_find_fault(&self) -> Option<String> {
        if let Some(fault) = self.node.mom.broken_wiring() {
            return Some(fault.to_owned());
        }
        if privilege::is_root()
            && let Err(error) = revive_scope_keeper(self.node, self.deadline)
        {
            syslog::warning(&format!("{error:#}"));
        }
        if self.node.settings.mode == Mode::Observe {
            return None;
        }
        self.standing_fault().or_else(|| self.fault_of_last_start())
    }

    fn standing_fault(&self) -> Option<String> {
        let node = self.node;
        let Some(hierarchy) = &node.cgroups else {
            return Some("no cgroup hierarchy has the cpuset controller".to_owned());
        };
        let rules = self.node.settings.memory();
        if rules.need_the_controller() && hierarchy.check_has_memory().is_err() {
            return Some("the settings limit memory but there is no memory controller".to_owned());
        }
        if self.node.settings.hide_gpus && hierarchy.check_has_devices().is_err() {
            return Some("the settings hide GPUs but there is no devices controller".to_owned());
        }
        let leaves_nothing = |machine| limit::for_all_jobs(&machine, rules).is_err();
        if rules.reserved > 0 && node.store.machine().is_ok_and(leaves_nothing) {
            return Some("reserved_memory leaves nothing for jobs".to_owned());
        }
        if !node.store.has_room() {
            return Some("/run is full or read-only".to_owned());
        }
        let Ok(local) = node.all() else {
            return Some("the cpusets or their records are unreadable".to_owned());
        };
        let stuck = local
            .iter()
            .find(|job| job.phase() == Phase::Stuck && !self.reap_stuck_job(job))?;
        Some(format!(
            "job {} is stuck: its processes survive SIGKILL",
            stuck.id
        ))
    }

    /// Whether it is gone. A node that is out of service gets no start that would try again.
    fn reap_stuck_job(&self, job: &LocalJob) -> bool {
        let reason = "its processes have died at last";
        privilege::is_root() && reap::end_dead_job(self.node, job, reason, self.deadline).is_ok()
    }

    fn fault_of_last_start(&self) -> Option<String> {
        let store = &self.node.store;
        let mut failures = store.failures();
        if let Some(fault) = self.try_again(&failures.fault.take()?) {
            return Some(fault);
        }
        if let Some(pause) =
            pause_left(&failures, process::uptime()).filter(|_| !self.has_changed_since_failure())
        {
            let (count, seconds) = (failures.count, pause.as_secs());
            return Some(format!(
                "the last {count} starts failed and the next is let through in {seconds} s"
            ));
        }
        // Only root can change the note, and will when the mom next asks. Failures that were not
        // understood go on counting, so that the next one doubles the pause.
        let _ = match failures.is_understood {
            true => store.clear_failures(),
            false => store.note_failures(&failures),
        };
        None
    }

    /// A change to the settings or a client is worth a start at once.
    fn has_changed_since_failure(&self) -> bool {
        let Some(failed) = self.node.store.last_failure_time() else {
            return false;
        };
        let clients = self.server().client_paths().into_iter();
        let paths = clients.chain([self.node.settings.path.clone()]);
        paths.filter_map(|path| path.metadata().ok()).any(|found| {
            let changed = SystemTime::UNIX_EPOCH
                + Duration::new(found.ctime() as u64, found.ctime_nsec() as u32);
            failed < changed && changed <= SystemTime::now()
        })
    }

    /// Tries what a start has failed at. Returns the fault in words, if it is still there.
    fn try_again(&self, fault: &Fault) -> Option<String> {
        let node = self.node;
        let is_listed = || self.server().ask_about_node(&node.host).is_ok();
        let (is_mended, words) = match fault {
            Fault::Placement { slots, exclusive } => return self.try_placing(slots, *exclusive),
            Fault::Name(name) => (
                node.host != *name || is_listed(),
                "the server has another name for this node",
            ),
            Fault::Permission => (
                !node.settings.publishes()
                    || self.server().may_publish(&node.host).unwrap_or(false),
                "the server refuses to let this node publish layouts",
            ),
            Fault::Clients(id) => {
                let ask_about = |id| self.server().ask_about_job(&id, &node.host).is_ok();
                (
                    is_listed() && id.parse().map_or(true, ask_about),
                    "the PBS clients or trqauthd do not work or get no answer",
                )
            }
            Fault::SecondMom(home) => {
                let check =
                    |all| ownership::check_no_owner_but(node, &MomHome::at(home.clone()), &all);
                (
                    node.all().and_then(check).is_ok(),
                    "another mom has jobs in the same state or parent cpuset",
                )
            }
            Fault::Kernel if !privilege::is_root() => (
                false,
                "a start has failed and only root can tell whether its fault is mended",
            ),
            Fault::Kernel => match node.lock(self.deadline) {
                Ok(gate) if gate.check_writable().is_ok() => (
                    self.probe_kernel(&gate).is_ok(),
                    "the kernel refuses to make the cgroups of a job",
                ),
                _ => (
                    false,
                    "the lock in /run/cpusetctl is held or files can not be made there",
                ),
            },
        };
        (!is_mended).then(|| words.to_owned())
    }

    fn server(&self) -> Box<dyn ServerView> {
        self.node.mom.server_view(self.deadline)
    }

    fn try_placing(&self, slots: &Slots, exclusive: bool) -> Option<String> {
        let request = Request {
            slots: slots.clone(),
            exclusive,
            ..Request::default()
        };
        // Once np has been lowered, the server won't hand out those slots again.
        let is_past_np = || {
            let np = self
                .server()
                .ask_about_node(&self.node.host)
                .ok()
                .and_then(|it| it.slot_count);
            np.is_some_and(|np| request.slots.last() >= Some(np as u32))
        };
        if self.can_place(&request).unwrap_or(false) || is_past_np() {
            None
        } else if self.node.mom.behaviour().grants_slots {
            // The line goes into a status whose fields are separated by commas.
            Some(format!("a job found no CPUs for slots {}", request.slots).replace(',', " "))
        } else {
            Some(format!("a job found no {} free CPUs", request.slots.len()))
        }
    }

    fn can_place(&self, request: &Request) -> Result<bool> {
        let (node, mut machine) = (self.node, machine::this_machine()?);
        if privilege::is_root() {
            let available = parent::prepare(node, &node.lock(self.deadline)?, self.deadline)?;
            machine.restrict(&available.cpus, &available.mems);
        }
        let holders = node.holders()?;
        let map = node.slot_map(&machine, !holders.is_empty())?;
        Ok(placement::place(&machine, &map, self.node.mom.policy(), request, &holders).is_ok())
    }

    /// Does what a start does, short of moving a process.
    fn probe_kernel(&self, gate: &Gate) -> Result<()> {
        let available = parent::prepare(self.node, gate, self.deadline)?;
        let hierarchy = self.node.hierarchy()?;
        let parent = hierarchy.parent(&self.node.settings.cgroup_parent);
        anyhow::ensure!(
            parent.can_have_members_below()?,
            "the parent has processes of its own"
        );
        let cpuset = parent.child(PROBE);
        let made = cpuset.establish(&available);
        cpuset.remove().and(made)?;
        let needed = [
            (
                self.node.settings.memory().need_the_controller(),
                Controller::Memory,
            ),
            (self.node.settings.hide_gpus, Controller::Devices),
        ];
        let needed = Vec::from_iter(
            needed
                .iter()
                .filter_map(|&(is_needed, it)| is_needed.then_some(it)),
        );
        JobCgroup::at(&hierarchy, &cpuset.name).try_controllers(&needed)
    }
}

/// Under systemd, a sleeping process keeps our scope from being removed: see `cgroup/scope.rs`.
pub fn has_lost_scope_keeper(node: &Node) -> Result<bool> {
    node.cgroups.as_ref().map_or(Ok(false), |hierarchy| {
        hierarchy.has_lost_keep_alive_process()
    })
}

pub fn revive_scope_keeper(node: &Node, deadline: Deadline) -> Result<()> {
    if has_lost_scope_keeper(node)? {
        parent::prepare(node, &node.lock(deadline)?, deadline)?;
    }
    Ok(())
}

/// For how long the node stays out after failures whose cause no probe sees. Each one doubles it.
fn pause_left(failures: &Failures, uptime: u64) -> Option<Duration> {
    let doublings = failures
        .count
        .checked_sub(FAILURES_THAT_COUNT)
        .filter(|_| !failures.is_understood)?;
    let since = Duration::from_nanos(uptime.saturating_sub(failures.last));
    (FIRST_PAUSE * (1 << doublings.min(MAX_DOUBLINGS))).checked_sub(since)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_that_no_probe_explains_keep_the_node_out_for_ever_longer_up_to_a_limit() {
        let left = |count, is_understood, seconds: u64| {
            pause_left(
                &Failures {
                    fault: None,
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
