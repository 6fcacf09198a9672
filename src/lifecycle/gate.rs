//! The one way to change a job: take the node's lock, and see that the job is still in the same
//! run.
//!
//! A decision can be seconds old when it is applied, since the server is never asked under the
//! lock. By then the job can have ended, or have been started again. Three things need no lock:
//!
//! - withdrawing a ticket and killing, so that a job can end whoever holds the lock (`stop/`);
//! - attaching a process, since an end kills whatever arrives (`Jobs::attach`);
//! - clearing the mark that the mom lacks a job, which can only put a reaping off.

use std::time::Duration;

use anyhow::Result;

use super::{Jobs, LocalJob};
use crate::{
    cgroup::{JobCgroup, Limits},
    machine::SlotMap,
    pbs::{JobId, MomHome},
    sets::Gpus,
    store::{Lock, Record},
    sys::Deadline,
    task_notes::TaskNotes,
    ticket::Ticket,
};

/// In the task notes, in place of the pid of the job's shell.
const SHELL_IS_ELSEWHERE: i32 = 0;

/// The node's lock, for as long as this lives.
pub struct Gate<'a> {
    jobs: &'a Jobs,
    lock: Lock<'a>,
}

/// A job as it was read under the lock, and the changes that can be made to it.
pub struct LockedJob<'a> {
    pub job: LocalJob,
    gate: &'a Gate<'a>,
}

impl Jobs {
    pub fn lock(&self, deadline: Deadline) -> Result<Gate<'_>> {
        Ok(Gate {
            jobs: self,
            lock: Lock::take(&self.store, deadline)?,
        })
    }

    /// Makes `change` under the lock. `None` if the run in `seen` has gone, and then nothing is
    /// changed.
    pub fn change<T>(
        &self,
        seen: &LocalJob,
        deadline: Deadline,
        change: impl FnOnce(&LockedJob) -> Result<T>,
    ) -> Result<Option<T>> {
        let gate = self.lock(deadline)?;
        gate.same_run(seen)?.as_ref().map(change).transpose()
    }
}

impl Gate<'_> {
    /// `None` if the run in `seen` has gone.
    pub fn same_run(&self, seen: &LocalJob) -> Result<Option<LockedJob<'_>>> {
        Ok(Some(self.read_locked(&seen.id)?).filter(|current| current.job.run == seen.run))
    }

    /// Whichever run is there. It checks none, so it is only for a change that is decided from this
    /// very reading, with the lock held throughout.
    pub fn read_locked(&self, id: &JobId) -> Result<LockedJob<'_>> {
        Ok(LockedJob {
            job: self.jobs.get(id)?,
            gate: self,
        })
    }

    pub fn keep_slot_map(&self, map: &SlotMap) -> Result<()> {
        self.lock.keep_slot_map(map)
    }

    pub fn check_writable(&self) -> Result<()> {
        self.lock.check_writable()
    }
}

impl LockedJob<'_> {
    pub fn write_record(&self, record: &Record) -> Result<()> {
        let Gate { jobs, lock } = self.gate;
        lock.write_record(&self.job.id, record, jobs.shows_other_users)
    }

    /// Does nothing for a job without a record.
    pub fn amend_record(&self, amend: impl FnOnce(&mut Record)) -> Result<()> {
        let Some(mut record) = self.job.record.clone() else {
            return Ok(());
        };
        amend(&mut record);
        self.write_record(&record)
    }

    /// Creates its cgroup if that is missing.
    pub fn apply(&self, record: &Record, limits: &Limits) -> Result<()> {
        let jobs = self.gate.jobs;
        let cgroup = jobs.cgroup_for(&self.job.id, Some(record))?;
        cgroup.apply(limits, &record.run.controllers)?;
        match record.only_gpus().filter(|_| jobs.hides_gpus) {
            Some(own) => cgroup.hide_gpus(&jobs.gpus()?, own),
            None => Ok(()),
        }
    }

    /// Lets the job's tasks start.
    pub fn issue_ticket(&self, record: &Record, mom: &MomHome) -> Result<()> {
        let (jobs, id) = (self.gate.jobs, &self.job.id);
        let cgroup = record
            .placement
            .cgroup
            .is_some()
            .then(|| jobs.cgroup_for(id, Some(record)))
            .transpose()?;
        let ticket = Ticket {
            uid: record.run.uid,
            cpuset: cgroup.as_ref().map(JobCgroup::address),
        };
        let shell = match record.run.leader {
            Some(leader) => Some(leader.pid),
            // With the daemon known, the prologue would have found a shell that is on this node.
            None if mom.running_daemons().next().is_some() => Some(SHELL_IS_ELSEWHERE),
            None => None,
        };
        self.gate.lock.write_ticket(
            id,
            &ticket,
            TaskNotes {
                shell,
                gpus: record.only_gpus().map(Gpus::len),
                other_mounts: cgroup
                    .map(|cgroup| cgroup.other_mounts())
                    .unwrap_or_default(),
                ..TaskNotes::default()
            },
        )
    }

    /// Gives the job a directory of its own for the sockets of tmux and screen.
    pub fn make_socket_directory(&self) -> Result<()> {
        self.gate.lock.make_socket_directory(&self.job.id)
    }

    /// For how long the mom has been known to have no file for the job, counting from the first
    /// call.
    pub fn note_missing(&self) -> Result<Duration> {
        self.gate.lock.note_missing(&self.job.id)
    }

    pub fn add_oom_kills(&self, count: u64) -> Result<()> {
        self.gate.lock.add_oom_kills(count)
    }

    /// It ends whether or not this works.
    pub fn note_ending(&self) {
        let _ = self.gate.lock.note_ending(&self.job.id);
    }

    /// Removes all that the store has about it.
    pub fn forget(&self) -> Result<()> {
        self.gate.lock.forget(&self.job.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        lifecycle::testing::{HOST, id},
        problem::ErrorKind,
        store::Store,
    };

    fn jobs_in(directory: &temp_dir::TempDir) -> Jobs {
        let store = Store::at(directory.path().join("store").to_str().unwrap());
        Jobs {
            store,
            hierarchy: None,
            parent_name: "torque".into(),
            host: HOST.to_owned(),
            gpu_addresses: Vec::new(),
            hides_gpus: false,
            shows_other_users: false,
            inventory: Default::default(),
        }
    }

    #[test]
    fn a_change_reaches_a_job_that_was_moved_but_not_one_that_has_ended_or_been_rerun() {
        let (directory, deadline) = (
            temp_dir::TempDir::new().unwrap(),
            Deadline::after(Duration::ZERO),
        );
        let jobs = jobs_in(&directory);
        let write = |created, first_created| {
            let mut record = Record::new("user", None, HOST, created);
            record.run.began = Option::unwrap_or(first_created, created);
            jobs.lock(deadline)
                .unwrap()
                .read_locked(&id(1))
                .unwrap()
                .write_record(&record)
                .unwrap();
        };
        write(10, None);
        let seen = jobs.get(&id(1)).unwrap();
        let is_reached = || jobs.change(&seen, deadline, |_| Ok(())).unwrap().is_some();

        write(20, Some(10));
        assert!(is_reached());
        jobs.change(&seen, deadline, |job| job.forget()).unwrap();
        assert!(!is_reached());
        write(30, None);
        assert!(!is_reached());
    }

    #[test]
    fn a_lock_that_is_held_is_a_transient_error_and_nothing_is_changed() {
        let (directory, deadline) = (
            temp_dir::TempDir::new().unwrap(),
            Deadline::after(Duration::ZERO),
        );
        let jobs = jobs_in(&directory);
        let _held = jobs.lock(deadline).unwrap();
        let record = Record::new("user", None, HOST, 1);
        let error = jobs
            .change(&LocalJob::absent(&id(1)), deadline, |job| {
                job.write_record(&record)
            })
            .unwrap_err();
        assert_eq!(ErrorKind::of(&error), ErrorKind::Transient);
        assert!(jobs.ids().unwrap().is_empty());
    }
}
