//! The end of a job: no new tasks, no processes, no cpuset and no record, in that order.

use std::{cell::OnceCell, time::Duration};

use anyhow::Result;

use super::{
    Node, Record, Resident, memory, ownership,
    resident::Run,
    state::{self, Lock},
    strays,
};
use crate::{
    cgroup::Cpuset,
    pbs::JobId,
    problem::Blame,
    sets::Slots,
    sys::{
        Deadline,
        process::{self, Pid, Process},
        syslog,
    },
    ticket::Ticket,
};

const USUAL_EXIT_TIME: Duration = Duration::from_millis(5);
/// After that, a job's processes are killed without the lock. Only removing what is left needs it.
const USUAL_LOCK_TIME: Duration = Duration::from_secs(2);

/// The processes that no clean-up may kill, though they can be in the cpuset: pbs_mom, this call
/// and its ancestors, and what the job that is now starting has forked so far.
pub struct Family<'a> {
    node: &'a Node,
    leader: Option<Process>,
    ancestors: OnceCell<Vec<Pid>>,
}

impl<'a> Family<'a> {
    pub fn new(node: &'a Node, leader: Option<Process>) -> Self {
        Self {
            node,
            leader,
            ancestors: OnceCell::new(),
        }
    }

    fn includes(&self, pid: Pid) -> bool {
        let ancestors = self.ancestors.get_or_init(process::own_lineage);
        ancestors.contains(&pid)
            || self.node.mom.is_daemon(pid)
                && self.node.mom.running_daemons().any(|daemon| daemon == pid)
            || self.leader.is_some_and(|leader| {
                process::lineage(pid).any(|process| process.pid == leader.pid)
            })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    /// Remove everything.
    Gone,
    /// The same, but leave a cpuset that the mom made for the mom to remove.
    HandedBack,
    /// Only get rid of the processes.
    Empty,
}

/// So that a prologue that is killed early doesn't leave the job an earlier run's ticket.
pub fn withdraw_earlier_ticket(node: &Node, id: &JobId) -> Result<()> {
    if Ticket::read(id.as_str()).is_none() {
        return Ok(());
    }
    ownership::check_sole_mom(node, [&node.resident(id)?])?;
    state::withdraw_ready(id)
}

/// Before a run that is only observed.
pub fn end_earlier_run(node: &Node, id: &JobId) -> Result<()> {
    let earlier = node.resident(id)?;
    ownership::check_sole_mom(node, [&earlier])?;
    if earlier.record.is_some() {
        end(node, &earlier, Goal::HandedBack)
    } else {
        Ok(())
    }
}

pub fn end(node: &Node, resident: &Resident, goal: Goal) -> Result<()> {
    if stop(node, resident, goal, &Family::new(node, None))? && resident.run() != Run::None {
        let freed = resident
            .record
            .as_ref()
            .filter(|record| record.cgroup.is_some());
        let freed = freed.map(|record| {
            format!(
                ": cpus {} mems {} are free",
                record.layout.cpus, record.layout.mems
            )
        });
        syslog::info(&format!(
            "job {}: ended{}",
            resident.id,
            freed.unwrap_or_default()
        ));
    }
    Ok(())
}

pub fn reap(node: &Node, resident: &Resident, reason: &str) -> Result<()> {
    if stop(node, resident, Goal::Gone, &Family::new(node, None))? {
        memory::report_kills(node, resident);
        syslog::warning(&format!("job {}: reaped, since {reason}", resident.id));
    }
    Ok(())
}

/// False if another run of the job has taken the place of `resident`, which is then left alone.
pub fn stop(node: &Node, resident: &Resident, goal: Goal, family: &Family) -> Result<bool> {
    let mut deadline = node.deadline.at_most(node.settings.kill_timeout);
    let mut survivors = None;
    // Others get the lock between the passes, so one stuck job doesn't hold up the node.
    loop {
        let lock = Lock::take(node.deadline.at_most(USUAL_LOCK_TIME));
        let current = node.resident(&resident.id)?;
        if current.run() != resident.run() {
            return Ok(false);
        }
        let withdrawn = state::withdraw_ready(&resident.id);
        let made_by_mom = current
            .record
            .as_ref()
            .is_some_and(|record| record.made_by_mom);
        let keeps_cpuset = goal == Goal::Empty || goal == Goal::HandedBack && made_by_mom;
        // A cpuset that such a job has is the mom's alone, with all that is in it.
        let is_not_ours = goal == Goal::HandedBack && current.passes_unconfined();
        let cpuset = current.cpuset.as_ref().filter(|_| !is_not_ours);
        let lock = withdrawn.and(lock);
        let clear = |cpuset| {
            clear(
                node,
                &current,
                cpuset,
                keeps_cpuset || lock.is_err(),
                family,
            )
        };
        let is_clear = cpuset.map_or(Ok(true), clear)?;
        match (lock, cpuset.filter(|_| !is_clear)) {
            (Ok(lock), None) => return finish(&lock, &current, goal),
            (Err(error), None) if Blame::of(&error) != Blame::Passing => return Err(error),
            (Err(error), _) if node.deadline.has_passed() => return Err(error),
            // Already stuck: don't wait `kill_timeout` again.
            (Ok(lock), Some(cpuset)) if current.is_stuck() => {
                return Err(mark_stuck(node, &lock, &current, cpuset));
            }
            (Ok(lock), Some(cpuset)) if deadline.has_passed() || survivors.is_none() => {
                // Hundreds of processes on a few CPUs take their time to die, and that is not being stuck.
                let pids = cpuset.processes()?;
                let is_dying =
                    |&pid: &Pid| Process::find(pid).is_some_and(|process| process.is_runnable);
                let has_shrunk = survivors
                    .replace(pids.len())
                    .is_none_or(|before| pids.len() < before);
                if node.deadline.has_passed() || !has_shrunk && !pids.iter().any(is_dying) {
                    return Err(mark_stuck(node, &lock, &current, cpuset));
                }
                deadline = node.deadline.at_most(node.settings.kill_timeout);
            }
            _ => {}
        }
        deadline.pause();
    }
}

/// One pass. Whether it is done.
fn clear(
    node: &Node,
    job: &Resident,
    cpuset: &Cpuset,
    keeps_cpuset: bool,
    family: &Family,
) -> Result<bool> {
    // They come first, since only the cpuset shows whose some of them are.
    let mut strays = strays::of(node, job)?;
    strays.retain(|&pid| !family.includes(pid));
    strays.iter().try_for_each(|&pid| process::kill(pid))?;
    let keeps_cpuset = keeps_cpuset || !strays.is_empty();
    if !keeps_cpuset && cpuset.remove()? {
        return Ok(true);
    }
    process::hurry();
    let (spared, killed_any) = cpuset.kill_except(|pid| family.includes(pid))?;
    if keeps_cpuset {
        return Ok(!killed_any && strays.is_empty());
    }
    let outside = node.hierarchy()?.outside();
    for pid in spared {
        // The next pass finds any that didn't go.
        let _ = outside.make().and_then(|_| outside.move_in(pid));
    }
    // Most processes are gone in a moment, and waiting for that costs less than another pass.
    let moment = Deadline::after(USUAL_EXIT_TIME);
    while moment.pause() {
        if cpuset.remove()? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn finish(lock: &Lock, resident: &Resident, goal: Goal) -> Result<bool> {
    if goal != Goal::Empty {
        lock.forget(&resident.id)?;
    }
    Ok(true)
}

fn mark_stuck(node: &Node, lock: &Lock, resident: &Resident, cpuset: &Cpuset) -> anyhow::Error {
    let blank = || {
        Record::new(
            "",
            None,
            &node.settings.node_name().unwrap_or_default(),
            &Slots::default(),
            false,
        )
    };
    let record = Record {
        stuck: true,
        cgroup: Some(cpuset.address.cgroup.clone()),
        ..resident.record.clone().unwrap_or_else(blank)
    };
    if let Err(error) = lock.write_record(&resident.id, &record) {
        syslog::error(&format!("job {}: {error:#}", resident.id));
    }
    let pids: Vec<_> = cpuset
        .processes()
        .unwrap_or_default()
        .iter()
        .take(10)
        .map(Pid::to_string)
        .collect();
    Blame::Node.error(
        format!(
            "stuck: processes {} survive SIGKILL, so CPUs {} stay held",
            pids.join(" "),
            cpuset.requested_cpus().unwrap_or_default()
        ),
        "free them (often a hung mount) and run cpusetctl reconcile, or reboot the node",
    )
}
