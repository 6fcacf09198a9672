//! Tells whether the node can start jobs. Torque requeues a job at once when its start fails, and
//! does so without limit. So a broken node would take and fail every job in the queue, unless it
//! reports that it is broken. The mom asks us every minute or so.
//!
//! Faults are found in three ways:
//!
//! 1. Most faults can simply be read, such as a full `/run` (`visible_fault`).
//! 2. A start that fails leaves a note of what has failed. Each health check then tries that one
//!    thing again, until it works (`retry.rs`).
//! 3. Starts can go on failing although the retry works. Then only a real start can show that the
//!    fault is mended. So the node reports a fault for a while, and then reports none until a
//!    start fails again.

mod offer;
mod retry;

use std::{
    os::unix::fs::MetadataExt,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use cpusetctl_linux::problem::NodeFault;
use cpusetctl_place::{Mode, Request};

pub use self::offer::OR_BY_ITSELF;
use crate::{
    JobId, LocalJob, Node, Phase, ServerView,
    memory::limit,
    parent, process_limit, reap,
    store::{Failures, Fault},
    sys::{Deadline, privilege, process, syslog},
};

/// How long a health check may take. pbs_mom does nothing else while it waits for the check, and
/// NHC (LBNL's Node Health Check) allows a check 5 s.
pub const TIME_LIMIT: Duration = Duration::from_secs(3);
pub const INVALID_SETTINGS: &str = "the settings are invalid";
const UNREADABLE: &str = "the cpusets or their records are unreadable";
/// A single failed start can be bad luck, such as a server that was being restarted.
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

    /// The health check. Returns what is wrong with the node, or `None` if jobs can start.
    ///
    /// When root calls it, the check also restarts the scope's keeper and ends stuck jobs. This can't
    /// be left to a start, since a node that is out of service gets none.
    ///
    /// The text goes into the node's status on the server. So it has no quotes, and nothing that a
    /// user has written.
    pub fn repair_and_find_fault(&self) -> Option<String> {
        let node = self.node;
        if let Some(fault) = node.mom.broken_wiring() {
            return Some(fault.to_owned());
        }
        if privilege::is_root()
            && let Err(error) = revive_scope_keeper(node, self.deadline)
        {
            syslog::warning(&format!("{error:#}"));
        }
        if node.settings.mode == Mode::Observe {
            return None;
        }
        if let Some(fault) = visible_fault(node) {
            return Some(fault.to_owned());
        }
        let Ok(jobs) = jobs_without_ticket(node) else {
            return Some(UNREADABLE.to_owned());
        };
        if let Some(id) = self.reap_stuck_jobs(&jobs) {
            return Some(format!("job {id} is stuck: its processes survive SIGKILL"));
        }
        self.retry_last_failure()
    }

    /// Tries to end the stuck jobs, and returns the first job that stays stuck.
    fn reap_stuck_jobs<'j>(&self, jobs: &'j [LocalJob]) -> Option<&'j JobId> {
        let reason = "its processes have died at last";
        for job in jobs.iter().filter(|job| job.phase() == Phase::Stuck) {
            let is_gone = privilege::is_root()
                && reap::end_dead_job(self.node, job, reason, self.deadline).is_ok();
            if !is_gone {
                return Some(&job.id);
            }
        }
        None
    }

    /// Returns the fault of the last failed start, if that fault is still there. Otherwise this
    /// takes the fault out of the note.
    fn retry_last_failure(&self) -> Option<String> {
        let store = &self.node.store;
        let mut failures = store.failures();
        let fault = failures.fault.take()?;
        if let Some(words) = self.retry(&fault) {
            return Some(words);
        }
        if let Some(pause) = pause_left(&failures, process::uptime())
            && !self.has_changed_since_failure()
        {
            let (count, seconds) = (failures.count, pause.as_secs());
            return Some(format!(
                "the last {count} starts failed and the next is let through in {seconds} s"
            ));
        }
        // If the cause was never found, the count is kept, so that another failure doubles the pause.
        // These writes fail for an ordinary user. The mom's next check runs as root and repeats them.
        let _ = match failures.was_reproduced {
            true => store.clear_failures(),
            false => store.note_failures(&failures),
        };
        None
    }

    /// Leaves a note for the health check after a start has failed with `error`. `request` is what
    /// the job has asked for, if the start got far enough to know that.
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
            (Some(NodeFault::Offer), _) => Some(Fault::Offer),
            (Some(NodeFault::Permission), _) => Some(Fault::Permission),
            (Some(NodeFault::SecondMom), _) => Some(Fault::SecondMom(node.mom.home().path.clone())),
            _ => Some(Fault::Kernel),
        };
        let mut failures = Failures {
            count,
            last: process::uptime(),
            fault: fault.clone().or(before.fault),
            was_reproduced: false,
        };
        // The note is written before the retry, since this call can be killed during the retry.
        let mut noted = node.store.note_failures(&failures);
        if fault.is_some_and(|fault| self.retry(&fault).is_some()) {
            failures.was_reproduced = true;
            noted = node.store.note_failures(&failures);
        }
        if let Err(error) = noted {
            syslog::error(&format!("{error:#}"));
        }
    }

    /// Whether the settings file or a PBS client has changed since the last failed start. An admin
    /// has then probably mended the fault, so the pause ends at once.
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

    fn server(&self) -> Box<dyn ServerView> {
        self.node.mom.server_view(self.deadline)
    }
}

/// A job's end withdraws its ticket first, so every stuck job is among these. The other jobs aren't
/// read, because a node can have hundreds.
fn jobs_without_ticket(node: &Node) -> Result<Vec<LocalJob>> {
    let mut ids = node.ids()?;
    ids.retain(|id| node.store.ticket(id).is_none());
    ids.iter().map(|id| node.get(id)).collect()
}

/// A fault that shows without trying anything.
fn visible_fault(node: &Node) -> Option<&'static str> {
    let Some(hierarchy) = &node.cgroups else {
        return Some("no cgroup hierarchy has the cpuset controller");
    };
    let rules = node.settings.memory();
    if rules.need_the_controller() && hierarchy.check_has_memory().is_err() {
        return Some("the settings limit memory but there is no memory controller");
    }
    if node.settings.hide_gpus && hierarchy.check_has_devices().is_err() {
        return Some("the settings hide GPUs but there is no devices controller");
    }
    if process_limit::is_set_for_any_queue(node.settings) && hierarchy.check_has_pids().is_err() {
        return Some("the settings limit processes but there is no pids controller");
    }
    let leaves_nothing = |machine| limit::for_all_jobs(&machine, rules).is_err();
    if rules.reserved > 0 && node.store.machine().is_ok_and(leaves_nothing) {
        return Some("reserved_memory leaves nothing for jobs");
    }
    if !node.store.has_room() {
        return Some("/run is full or read-only");
    }
    None
}

/// Whether the scope's keeper has died. The keeper is a sleeping process in our scope. Without it,
/// systemd would remove the scope, with all cpusets in it, as soon as no job has a process.
pub fn has_lost_scope_keeper(node: &Node) -> Result<bool> {
    node.cgroups.as_ref().map_or(Ok(false), |hierarchy| {
        hierarchy.has_lost_keep_alive_process()
    })
}

/// Starts a new keeper if the last one has died.
pub fn revive_scope_keeper(node: &Node, deadline: Deadline) -> Result<()> {
    if has_lost_scope_keeper(node)? {
        parent::prepare(node, &node.lock(deadline)?, deadline)?;
    }
    Ok(())
}

/// How much longer the node reports a fault, after starts have failed for a cause that no retry
/// finds. The pause is a minute after two failures, and doubles with each further failure, up to 16
/// minutes.
fn pause_left(failures: &Failures, uptime: u64) -> Option<Duration> {
    let doublings = failures
        .count
        .checked_sub(FAILURES_THAT_COUNT)
        .filter(|_| !failures.was_reproduced)?;
    let since = Duration::from_nanos(uptime.saturating_sub(failures.last));
    (FIRST_PAUSE * (1 << doublings.min(MAX_DOUBLINGS))).checked_sub(since)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_that_no_probe_explains_keep_the_node_out_for_ever_longer_up_to_a_limit() {
        let left = |count, was_reproduced, seconds: u64| {
            pause_left(
                &Failures {
                    fault: None,
                    count,
                    last: 0,
                    was_reproduced,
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
