//! The start of a job. It succeeds whole, or leaves nothing behind.

use anyhow::{Context, Result};

use super::{
    Node, Record, Resident,
    claim::{Claim, claim},
    ownership, publish,
    resident::Run,
    state::{self, Failures, Lock},
    stop::{self, Family, Goal},
};
use crate::{
    cgroup::Cpuset,
    pbs::JobId,
    placement::Request,
    problem::{Blame, Lasting},
    sys::{Deadline, process::Process, syslog},
};

pub struct Order {
    pub id: JobId,
    pub user: String,
    pub uid: u32,
    /// This node's name in `exec_host`.
    pub host: String,
    pub request: Request,
    pub caller: Caller,
    /// `run_count`, for a job of OpenPBS's. Its request's slots are then only a count.
    pub openpbs_run: Option<u32>,
}

pub enum Caller {
    /// The mom starts a new run, which ends any earlier one. `leader` will become the job.
    Mom { leader: Option<Process> },
    /// An admin, who may well be repeating a command for a job that runs.
    Admin,
    /// The job runs, and is to be placed anew as if the jobs in `ignoring` held nothing.
    Again { ignoring: Vec<JobId> },
}

impl Order {
    pub(super) fn leader(&self) -> Option<Process> {
        match self.caller {
            Caller::Mom { leader } => leader,
            Caller::Admin | Caller::Again { .. } => None,
        }
    }

    pub(super) fn is_moms(&self) -> bool {
        matches!(self.caller, Caller::Mom { .. })
    }

    pub(super) fn ignores(&self, id: &JobId) -> bool {
        *id == self.id
            || matches!(&self.caller, Caller::Again { ignoring } if ignoring.contains(id))
    }
}

/// `publish` is called without the lock, once the cpuset is there and before any task can start.
pub fn start(
    node: &mut Node,
    order: &Order,
    publish: impl FnOnce(&Node, &Record) -> Result<()>,
) -> Result<Record> {
    node.hierarchy()?;
    let machine = state::machine()?;
    let earlier = node.resident(&order.id)?;
    let in_use = deal_with_earlier_run(node, order, &earlier)?;

    let mut claimed = earlier.run();
    let started = claim(node, order, machine, &earlier, &mut claimed).and_then(|claim| {
        let Claim {
            record: claimed,
            cpuset,
            why,
            mut widened,
        } = claim;
        let admitted = publish(node, &claimed).and_then(|()| admit(node, order, &claimed, &cpuset));
        // Another start can have widened this job before its layout was there to be corrected.
        widened.extend(
            admitted
                .iter()
                .filter(|record| record.layout.mems != claimed.layout.mems)
                .map(|_| order.id.clone()),
        );
        publish::follow_memory_nodes(node, &widened);
        let record = admitted?;
        let (layout, verb) = (
            &record.layout,
            if in_use { "placed again" } else { "started" },
        );
        let slots = if record.slots.is_empty() {
            String::new()
        } else {
            format!(" on slots {}", record.slots)
        };
        syslog::info(&format!(
            "job {}: {verb} for {}{slots}: cpus {} mems {} ({why})",
            order.id, order.user, layout.cpus, layout.mems
        ));
        Ok(record)
    });
    if started.is_ok() && order.is_moms() {
        let _ = Failures::clear();
    }
    if started.is_err() && !in_use {
        node.deadline = Deadline::after(node.settings.kill_timeout);
        if let Err(error) = take_back(node, order, claimed) {
            syslog::error(&format!(
                "job {}: can't take back its failed start: {error:#}",
                order.id
            ));
        }
    }
    started
}

/// Whether the job is in use and stays so, in which case a failure must not take it away.
fn deal_with_earlier_run(node: &Node, order: &Order, earlier: &Resident) -> Result<bool> {
    match order.caller {
        Caller::Mom { .. } if earlier.run() == Run::None => Ok(false),
        Caller::Mom { leader } => {
            ownership::check_sole_mom(node, [earlier])?;
            stop::stop(node, earlier, Goal::Empty, &Family::new(node, leader))
                .context("its earlier run")?;
            Ok(false)
        }
        Caller::Again { .. } => Ok(true),
        Caller::Admin => {
            let has_processes = !earlier.processes()?.is_empty();
            match &earlier.record {
                Some(record) if has_processes && (record.slots != order.request.slots || record.stuck) => {
                    Err(Blame::Input.error(
                        format!("it has processes here already, on slots {}", record.slots),
                        "give those slots, or requeue the job with others; cpusetctl reconcile --move gives it those that the server shows",
                    ))
                }
                _ => Ok(has_processes || earlier.is_ready()),
            }
        }
    }
}

/// Lets the job in. The ticket is the last step, so its presence proves all the others.
fn admit(node: &Node, order: &Order, record: &Record, cpuset: &Cpuset) -> Result<Record> {
    if let Some(leader) = order.leader() {
        cpuset.attach(leader.pid)?;
    }
    let lock = Lock::take(node.deadline)?;
    // Two calls can start one job at once, and then the later one's record stands for both.
    let is_same = |current: &Record| {
        (&current.layout.cpus, &current.layout.units) == (&record.layout.cpus, &record.layout.units)
    };
    let current = state::record(&order.id)?
        .filter(|current| is_same(current) && cpuset.exists())
        .ok_or_else(|| {
            Lasting::No.mark(Blame::Node.error(
                "it was ended or started anew meanwhile",
                "check the job with qstat -f",
            ))
        })?;
    node.mark_ready(&lock, &order.id, &current)?;
    Ok(current)
}

fn take_back(node: &Node, order: &Order, claimed: Run) -> Result<()> {
    let current = node.resident(&order.id)?;
    // A cpuset without a record is the mom's.
    if current.record.is_some() && current.run() == claimed {
        stop::stop(
            node,
            &current,
            Goal::HandedBack,
            &Family::new(node, order.leader()),
        )?;
    }
    Ok(())
}
