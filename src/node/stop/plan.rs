//! Decides the end of a job: whether it is meant, what goes, and what follows each round of
//! killing. Pure.

use crate::{
    LocalJob, Phase,
    store::Record,
    sys::process::{Pid, tick_of},
};

/// How much of a job the caller wants gone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cleanup {
    Everything,
    /// Everything but a cgroup that the mom has made, and will remove.
    KeepMomsCgroup,
    /// The same, for a job that has never run.
    FailedStart,
    /// For an earlier run, whose cgroup the mom has handed to the new run.
    ProcessesOnly,
}

/// What is done to the job's cgroup.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Treatment {
    Leave,
    /// Kill its processes.
    Empty,
    /// Kill its processes, and remove it.
    Remove,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LockState {
    Held,
    /// Another call has it.
    Busy,
    /// It can't be taken, or the ticket can't be withdrawn, as on a read-only `/run`.
    Broken,
}

/// What a round of killing has left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Remains {
    /// Processes that may still go.
    Dying,
    /// Processes that have made no move towards going for a whole `kill_timeout`.
    Surviving,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Kill again.
    Repeat,
    /// Note in the record that the job is ending, and kill again. A job that goes in one round
    /// never needs it.
    MarkEnding,
    /// Give up, and note in the record that the job keeps its CPUs.
    MarkStuck,
}

/// The mom's word that a job is over, as far as it shows which run it means. `None` where it
/// doesn't tell.
#[derive(Clone, Copy, Debug, Default)]
pub struct EndNotice {
    /// The session of the job's script.
    pub session: Option<Pid>,
    /// When the mom began to tell us, in clock ticks since boot.
    pub sent: Option<u64>,
    pub run_count: Option<u32>,
}

/// Whether the notice comes too late: the job has been started again, and `record` is the new
/// run's. `living_leader` is the record's session leader, if that is still alive.
pub fn is_of_earlier_run(notice: EndNotice, record: &Record, living_leader: Option<Pid>) -> bool {
    let has_other_session = notice
        .session
        .zip(living_leader)
        .is_some_and(|(session, leader)| session != leader);
    let began_since = notice
        .sent
        .is_some_and(|sent| tick_of(record.run.began) > sent);
    let has_higher_count =
        notice.run_count.is_some() && record.placement.run_count > notice.run_count;
    has_other_session || began_since || has_higher_count
}

/// Killing needs no lock, but removing does.
pub fn treatment(job: &LocalJob, cleanup: Cleanup, lock: LockState) -> Treatment {
    let made_by_mom = job
        .record
        .as_ref()
        .is_some_and(|record| record.run.made_by_mom);
    match cleanup {
        Cleanup::KeepMomsCgroup | Cleanup::FailedStart if job.is_recorded_as_unconfined() => {
            Treatment::Leave
        }
        Cleanup::KeepMomsCgroup | Cleanup::FailedStart if made_by_mom => Treatment::Empty,
        Cleanup::ProcessesOnly => Treatment::Empty,
        _ if lock == LockState::Held => Treatment::Remove,
        _ => Treatment::Empty,
    }
}

/// Whether an end that lacks the lock fails now. A busy lock is waited for until the deadline. With
/// a broken lock, nothing more can be done once the job is empty.
pub fn gives_up_without_lock(lock: LockState, is_empty: bool, is_out_of_time: bool) -> bool {
    is_out_of_time || lock == LockState::Broken && is_empty
}

/// What follows a round that had the lock and has left processes behind.
pub fn next_step(phase: Phase, remains: Remains, is_out_of_time: bool) -> Step {
    match (remains, phase) {
        // A job that is already stuck doesn't get another `kill_timeout`.
        (Remains::Surviving, _) | (_, Phase::Stuck) => Step::MarkStuck,
        _ if is_out_of_time => Step::MarkStuck,
        (Remains::Dying, Phase::Ending | Phase::Unrecorded) => Step::Repeat,
        (Remains::Dying, _) => Step::MarkEnding,
    }
}

/// After a `kill_timeout` in which `before` processes have become `now`. Hundreds of processes on a
/// few CPUs take their time to die, and that is not being stuck.
pub fn remains_after_timeout(before: usize, now: usize, any_is_runnable: bool) -> Remains {
    if now < before || any_is_runnable {
        Remains::Dying
    } else {
        Remains::Surviving
    }
}
