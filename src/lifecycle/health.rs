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
    Jobs, LocalJob, Mom, Phase, controllers, gate::Gate, memory::limit, ownership, parent, reap,
};
use crate::{
    cgroup::{Controller, JobCgroup},
    machine,
    pbs::{JobId, MomHome, ServerNode, access::Access},
    placement::{self, Mode, Request},
    problem::NodeFault,
    settings::Settings,
    store::Failures,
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
    jobs: &'a Jobs,
    mom: &'a dyn Mom,
    settings: &'a Settings,
    deadline: Deadline,
}

impl<'a> Health<'a> {
    pub fn within(
        limit: Duration,
        jobs: &'a Jobs,
        mom: &'a dyn Mom,
        settings: &'a Settings,
    ) -> Self {
        Self {
            jobs,
            mom,
            settings,
            deadline: Deadline::after(limit),
        }
    }

    /// Called after a failed start. `request` is there if the start got that far.
    pub fn note_failure(&self, id: &JobId, error: &anyhow::Error, request: Option<&Request>) {
        let store = &self.jobs.store;
        let count = store.failures().count + 1;
        let note = match (NodeFault::of(error), request) {
            (Some(NodeFault::NotThisNode), _) => return,
            (Some(NodeFault::Server), _) if count < FAILURES_THAT_COUNT => None,
            (Some(NodeFault::Clients | NodeFault::Server), _) => Some(format!("clients {id}")),
            (Some(NodeFault::Placement), Some(request)) => {
                let kind = if request.exclusive {
                    "exclusive"
                } else {
                    "slots"
                };
                Some(format!("{kind} {}", request.slots))
            }
            (Some(NodeFault::Name), _) => Some(format!("name {}", self.jobs.host)),
            (Some(NodeFault::Permission), _) => Some("permission".to_owned()),
            (Some(NodeFault::SecondMom), _) => {
                Some(format!("mom {}", self.mom.home().path.display()))
            }
            _ => Some("kernel".to_owned()),
        };
        let noted = note.iter().try_for_each(|note| store.note_fault(note));
        let is_understood = note.is_some_and(|note| self.try_again(&note).is_some());
        let counted = store.note_failures(Failures {
            count,
            last: process::uptime(),
            is_understood,
        });
        if let Err(error) = noted.and(counted) {
            syslog::error(&format!("{error:#}"));
        }
    }

    /// What is wrong, in words that hold no quote and nothing that a user wrote.
    pub fn fault(&self) -> Option<String> {
        if let Some(fault) = self.mom.broken_wiring() {
            return Some(fault.to_owned());
        }
        if privilege::is_root()
            && let Err(error) = revive_scope_keeper(self.jobs, self.deadline)
        {
            syslog::warning(&format!("{error:#}"));
        }
        if self.settings.mode == Mode::Observe {
            return None;
        }
        self.standing_fault().or_else(|| self.fault_of_last_start())
    }

    fn standing_fault(&self) -> Option<String> {
        let jobs = self.jobs;
        let Some(hierarchy) = &jobs.hierarchy else {
            return Some("no cgroup hierarchy has the cpuset controller".to_owned());
        };
        let rules = self.settings.memory;
        if rules.need_the_controller() && controllers::check_has_memory(hierarchy).is_err() {
            return Some("the settings limit memory but there is no memory controller".to_owned());
        }
        if self.settings.hide_gpus && controllers::check_has_devices(hierarchy).is_err() {
            return Some("the settings hide GPUs but there is no devices controller".to_owned());
        }
        let leaves_nothing = |machine| limit::for_all_jobs(&machine, rules).is_err();
        if rules.reserved > 0 && jobs.store.machine().is_ok_and(leaves_nothing) {
            return Some("reserved_memory leaves nothing for jobs".to_owned());
        }
        if !jobs.store.has_room() {
            return Some("/run is full or read-only".to_owned());
        }
        let Ok(local) = jobs.all() else {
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
        let Self {
            jobs,
            mom,
            settings,
            deadline,
        } = *self;
        let reason = "its processes have died at last";
        privilege::is_root()
            && reap::end_dead_job(jobs, mom, settings, job, reason, deadline).is_ok()
    }

    fn fault_of_last_start(&self) -> Option<String> {
        let store = &self.jobs.store;
        if let Some(fault) = self.try_again(&store.noted_fault()?) {
            return Some(fault);
        }
        let failures = store.failures();
        if let Some(pause) =
            pause_left(failures, process::uptime()).filter(|_| !self.has_changed_since_failure())
        {
            let (count, seconds) = (failures.count, pause.as_secs());
            return Some(format!(
                "the last {count} starts failed and the next is let through in {seconds} s"
            ));
        }
        // Only root can clear them, and will when the mom next asks.
        if store.clear_fault().is_ok() && failures.is_understood {
            let _ = store.clear_failures();
        }
        None
    }

    /// A change to the settings or a client is worth a start at once.
    fn has_changed_since_failure(&self) -> bool {
        let Some(failed) = self.jobs.store.last_failure_time() else {
            return false;
        };
        let server = self.mom.server(self.deadline);
        let clients =
            ["qstat", "pbsnodes", "qalter", "momctl"].map(|name| server.client_path(name));
        let paths = clients
            .into_iter()
            .flatten()
            .chain([self.settings.path.clone()]);
        paths.filter_map(|path| path.metadata().ok()).any(|found| {
            let changed = SystemTime::UNIX_EPOCH
                + Duration::new(found.ctime() as u64, found.ctime_nsec() as u32);
            failed < changed && changed <= SystemTime::now()
        })
    }

    /// The fault that `note` is about, if it is still there.
    fn try_again(&self, note: &str) -> Option<String> {
        let (kind, detail) = note.split_once(' ').unwrap_or((note, ""));
        let (is_mended, fault) = match kind {
            "slots" | "exclusive" => return self.try_placing(detail, kind == "exclusive"),
            "name" => (
                self.jobs.host != detail || self.listing().is_ok(),
                "the server has another name for this node",
            ),
            "permission" => (
                !self.settings.publishes()
                    || self.access().is_ok_and(|access| access == Access::Operator),
                "the server refuses to let this node publish layouts",
            ),
            "clients" => {
                let ask_about = |id| self.mom.server(self.deadline).job(&id).is_ok();
                (
                    self.listing().is_ok() && detail.parse().map_or(true, ask_about),
                    "the PBS clients or trqauthd do not work or get no answer",
                )
            }
            "mom" => {
                let check = |local| {
                    ownership::check_sole_mom(self.jobs, &MomHome::at(detail.into()), &local)
                };
                (
                    self.jobs.all().and_then(check).is_ok(),
                    "another mom has jobs in the same state or parent cpuset",
                )
            }
            _ if !privilege::is_root() => (
                false,
                "a start has failed and only root can tell whether its fault is mended",
            ),
            _ => match self.jobs.lock(self.deadline) {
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
        (!is_mended).then(|| fault.to_owned())
    }

    fn listing(&self) -> Result<ServerNode> {
        self.mom.server(self.deadline).node(&self.jobs.host)
    }

    fn access(&self) -> Result<Access> {
        let name = self.listing()?.name;
        Access::of(&self.mom.server(self.deadline).attributes()?, &name)
    }

    fn try_placing(&self, slots: &str, exclusive: bool) -> Option<String> {
        let request = Request {
            slots: slots.parse().unwrap_or_default(),
            exclusive,
            ..Request::default()
        };
        // Once np has been lowered, the server won't hand out those slots again.
        let is_past_np = || {
            let np = self.listing().ok().and_then(|listing| listing.np);
            np.is_some_and(|np| request.slots.last() >= Some(np as u32))
        };
        if self.can_place(&request).unwrap_or(false) || is_past_np() {
            None
        } else if self.mom.habits().grants_slots {
            // The line goes into a status whose fields are separated by commas.
            Some(format!("a job found no CPUs for slots {}", request.slots).replace(',', " "))
        } else {
            Some(format!("a job found no {} free CPUs", request.slots.len()))
        }
    }

    fn can_place(&self, request: &Request) -> Result<bool> {
        let (jobs, mut machine) = (self.jobs, machine::this_machine()?);
        if privilege::is_root() {
            let available = parent::prepare(jobs, &jobs.lock(self.deadline)?, self.deadline)?;
            machine.restrict(&available.cpus, &available.mems);
        }
        let holders = jobs.holders()?;
        let map = jobs.slot_map(self.settings, &machine, !holders.is_empty())?;
        Ok(placement::place(&machine, &map, self.mom.policy(), request, &holders).is_ok())
    }

    /// Does what a start does, short of moving a process.
    fn probe_kernel(&self, gate: &Gate) -> Result<()> {
        let available = parent::prepare(self.jobs, gate, self.deadline)?;
        let hierarchy = self.jobs.hierarchy()?;
        let parent = hierarchy.parent(&self.jobs.parent_name);
        anyhow::ensure!(
            parent.can_have_members_below()?,
            "the parent has processes of its own"
        );
        let cpuset = parent.child(PROBE);
        let made = cpuset.establish(&available);
        cpuset.remove().and(made)?;
        let needed = [
            (
                self.settings.memory.need_the_controller(),
                Controller::Memory,
            ),
            (self.settings.hide_gpus, Controller::Devices),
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
pub fn has_lost_scope_keeper(jobs: &Jobs) -> Result<bool> {
    jobs.hierarchy
        .as_ref()
        .map_or(Ok(false), |hierarchy| hierarchy.has_lost_its_holder())
}

pub fn revive_scope_keeper(jobs: &Jobs, deadline: Deadline) -> Result<()> {
    if has_lost_scope_keeper(jobs)? {
        parent::prepare(jobs, &jobs.lock(deadline)?, deadline)?;
    }
    Ok(())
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
