//! The decisions of a job's end: which run an epilogue means, what is done to the cgroup, and what
//! follows each round. This file does no I/O.

use crate::{
    LocalJob, Phase,
    store::Record,
    sys::process::{Pid, tick_of},
};

/// How much of a job the caller wants removed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cleanup {
    /// Remove everything, even a cgroup that the mom has made. Reaping and `cpusetctl destroy` do
    /// this.
    Everything,
    /// Remove everything, except for a cgroup that the mom has made and will remove. An unconfined
    /// job's processes are not killed. An epilogue does this.
    KeepMomsCgroup,
    /// Like `KeepMomsCgroup`, but the job has never run, so it gets no report.
    FailedStart,
    /// Kill an earlier run's processes. Its cpuset stays, because the mom has handed that cpuset to
    /// the new run.
    ProcessesOnly,
}

/// What is done to the job's cgroup.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Treatment {
    /// Leave the cgroup and its processes alone.
    Leave,
    /// Kill the cgroup's processes.
    Empty,
    /// Kill the cgroup's processes, and remove the cgroup.
    Remove,
}

/// Whether a round has got the node's lock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LockState {
    Held,
    /// Another call holds the lock.
    Busy,
    /// The lock can't be taken at all, or the ticket can't be withdrawn. A read-only `/run` does
    /// that.
    Broken,
}

/// The state of the processes that a round has left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Remains {
    /// The processes may still die.
    Dying,
    /// No process has died for a whole `kill_timeout`, and none is about to.
    Surviving,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Kill again.
    Repeat,
    /// Note in the record that the job is ending, and kill again. A job that dies in its first
    /// round is spared this write.
    MarkEnding,
    /// Give up, and note in the record that the job is stuck.
    MarkStuck,
}

/// What an epilogue tells about which run of the job has ended. A field is `None` if this mom
/// doesn't tell it.
#[derive(Clone, Copy, Debug, Default)]
pub struct EndNotice {
    /// The session id of the job's script, which is the leader's pid.
    pub session: Option<Pid>,
    /// When the mom began this epilogue, in clock ticks since boot.
    pub sent: Option<u64>,
    /// The server's count of the job's starts.
    pub run_count: Option<u32>,
}

/// Whether the notice has come too late: the job has been started again, and `record` belongs to
/// the new run. `living_leader` is the pid of the record's leader, if that process is still alive.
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

/// What a round does to the job's cgroup. A round without the lock may kill, but may not remove the
/// cgroup.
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

/// Judges a job whose number of processes has gone from `before` to `now` during one
/// `kill_timeout`. A process that is runnable only waits for a CPU on which to die. Hundreds of
/// processes on a few CPUs take a long time for that, and are not stuck.
pub fn remains_after_timeout(before: usize, now: usize, any_is_runnable: bool) -> Remains {
    if now < before || any_is_runnable {
        Remains::Dying
    } else {
        Remains::Surviving
    }
}
