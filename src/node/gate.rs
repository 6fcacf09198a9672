//! The way to change a job: take the node's lock, and check that the job is still in the same run.
//!
//! The check is needed because a decision can be seconds old when it is applied. The server can be
//! slow, so it is asked without the lock. Meanwhile the job can have ended, or have been started
//! again.
//!
//! Two kinds of change don't need the lock:
//!
//! - An end can withdraw the ticket and kill without it (`stop/`). So a job ends even if another
//!   call hangs with the lock.
//! - A process can be moved into a job without it (`Node::attach`), because an end kills every
//!   process that arrives.

use std::time::Duration;

use anyhow::Result;
use cpusetctl_linux::{sets::Gpus, ticket::Ticket};

use crate::{
    JobId, LocalJob, Node,
    cgroup::{Controller, JobCgroup, Limits},
    store::{Facts, Lock, Record},
    sys::{Deadline, process},
};

/// A ticket has this in place of the leader's pid if the job's script runs on another node.
const SHELL_IS_ELSEWHERE: i32 = 0;

/// The node's lock. Dropping the `Gate` releases the lock.
pub struct Gate<'a> {
    node: &'a Node<'a>,
    lock: Lock<'a>,
}

/// A job as it was read under the lock, and the changes that can be made to it.
pub struct LockedJob<'a> {
    pub job: LocalJob,
    gate: &'a Gate<'a>,
}

impl Node<'_> {
    /// Waits for the node's lock, at most until `deadline`.
    pub fn lock(&self, deadline: Deadline) -> Result<Gate<'_>> {
        Ok(Gate {
            node: self,
            lock: Lock::take(&self.store, deadline)?,
        })
    }

    /// Takes the lock and calls `change` on the job. `seen` is the job as the caller has read it
    /// earlier. If that run has gone since, nothing is changed and the result is `None`.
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
    /// Reads the job again. `None` if the run in `seen` has ended or been replaced.
    pub fn same_run(&self, seen: &LocalJob) -> Result<Option<LockedJob<'_>>> {
        Ok(Some(self.read_locked(&seen.id)?).filter(|current| current.job.run == seen.run))
    }

    /// Reads the job, whichever run it is in. Use this only for a change that is decided from this
    /// very reading. For a decision that was made before the lock was taken, use `same_run`.
    pub fn read_locked(&self, id: &JobId) -> Result<LockedJob<'_>> {
        Ok(self.locked(self.node.get(id)?))
    }

    /// The same as `read_locked`, for a job that the caller has already read while holding this
    /// gate.
    pub(crate) fn locked(&self, job: LocalJob) -> LockedJob<'_> {
        LockedJob { job, gate: self }
    }

    /// Changes what is stored about the node as a whole.
    pub fn amend_facts(&self, amend: impl FnOnce(&mut Facts)) -> Result<()> {
        self.lock.amend_facts(amend)
    }

    /// Notes the process that is going to remove the user's leftovers. The user's next job kills it.
    pub(crate) fn note_sweeper(&self, uid: u32, sweeper: process::Identity) -> Result<()> {
        self.node.store.note_sweeper(uid, sweeper)
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        self.lock.check_writable()
    }
}

impl LockedJob<'_> {
    pub fn write_record(&self, record: &Record) -> Result<()> {
        let Gate { node, lock } = self.gate;
        // A job's record is written before the job runs. So nothing is removed under a new job.
        if let Some(uid) = record.run.uid {
            node.store.stop_sweeper(uid)?;
        }
        lock.write_record(&self.job.id, record, node.settings.show_other_users)
    }

    /// Changes the job's record. Nothing happens if the job has no record.
    pub fn amend_record(&self, amend: impl FnOnce(&mut Record)) -> Result<()> {
        let Some(mut record) = self.job.record.clone() else {
            return Ok(());
        };
        amend(&mut record);
        self.write_record(&record)
    }

    /// Writes `limits` to the job's cgroup, and with `hide_gpus` lets the job open only its own GPUs.
    /// The cgroup is made if it doesn't exist.
    pub fn apply(&self, record: &Record, limits: &Limits) -> Result<()> {
        let node = self.gate.node;
        let cgroup = node.cgroup_for(&self.job.id, Some(record))?;
        cgroup.apply(limits, &record.run.controllers)?;
        if record.run.controllers.contains(&Controller::Cpu) {
            cgroup.set_weight(record.owned_cpus())?;
        }
        if let Some(max) = record.run.max_processes {
            cgroup.limit_processes(max)?;
        }
        match record.only_gpus().filter(|_| node.settings.hide_gpus) {
            Some(own) => cgroup.hide_gpus(node.gpus()?, own),
            None => Ok(()),
        }
    }

    /// Gives a running job the weight that `apply` would give it.
    pub(crate) fn set_weight(&self) -> Result<()> {
        match self.job.cgroup.as_ref().zip(self.job.record.as_ref()) {
            Some((cgroup, record)) => cgroup.set_weight(record.owned_cpus()),
            None => Ok(()),
        }
    }

    /// Lets the job's tasks start.
    pub fn issue_ticket(&self, record: &Record) -> Result<()> {
        let (node, id) = (self.gate.node, &self.job.id);
        let cgroup = record
            .placement
            .cgroup
            .is_some()
            .then(|| node.cgroup_for(id, Some(record)))
            .transpose()?;
        let shell = match record.run.leader {
            Some(leader) => Some(leader.pid),
            // Torque's prologue finds the leader among the mom's children. If we know the mom's pid
            // and still found no leader, this node is taken for a sister. Runs that never have a
            // leader come here too: those under OpenPBS, from a checkpoint, or made by hand.
            None if node.mom.home().running_daemons().next().is_some() => Some(SHELL_IS_ELSEWHERE),
            None => None,
        };
        let ticket = Ticket {
            uid: record.run.uid,
            shell,
            gpus: record.only_gpus().map(Gpus::len),
            gpu_uuids: record
                .uuids_for_cuda(node.settings.cuda_uuids)
                .map(|uuids| uuids.join(",")),
            cpuset: cgroup.as_ref().map(JobCgroup::address),
        };
        self.gate.lock.write_ticket(id, &ticket)
    }

    /// Gives the job a directory of its own for the sockets of tmux and screen.
    pub(crate) fn make_socket_directory(&self) -> Result<()> {
        self.gate.lock.make_socket_directory(&self.job.id)
    }

    /// Marks the job as one that the mom has no file for, unless it is already marked. Returns the
    /// age of the mark.
    pub(crate) fn note_missing(&self) -> Duration {
        let (now, id) = (process::uptime(), self.job.id.to_string());
        let mut since = now;
        // On a full `/run` the mark is lost. That can only delay the job's reaping.
        let _ = self
            .gate
            .amend_facts(|facts| since = *facts.missing.entry(id).or_insert(now));
        Duration::from_nanos(now.saturating_sub(since))
    }

    /// Adds to the node's count of processes that the kernel has killed for memory.
    pub(crate) fn add_oom_kills(&self, count: u64) -> Result<()> {
        self.gate.amend_facts(|facts| facts.oom_kills += count)
    }

    /// Notes that the job's epilogue has been here (see `Facts::endings`). A failure is ignored,
    /// since the job has to end anyway.
    pub(crate) fn note_ending(&self) {
        let _ = self
            .gate
            .amend_facts(|facts| facts.add_ending(&self.job.id, process::uptime()));
    }

    /// Removes the job's record and its other files from the store. The ticket has been withdrawn
    /// before.
    pub(crate) fn forget(&self) -> Result<()> {
        self.gate.lock.forget(&self.job.id)
    }
}

#[cfg(test)]
mod tests {
    use cpusetctl_linux::problem::ErrorKind;
    use cpusetctl_place::Policy;
    use cpusetctl_settings::Settings;

    use super::*;
    use crate::{
        Mom, MomBehaviour, MomHome, ServerView,
        memory::kills::Killed,
        store::Store,
        testing::{EXACT, HOST, SLOTS, id},
    };

    struct IdleMom(MomHome);

    impl Mom for IdleMom {
        fn home(&self) -> &MomHome {
            &self.0
        }
        fn behaviour(&self) -> MomBehaviour {
            SLOTS
        }
        fn policy(&self) -> Policy {
            EXACT
        }
        fn server_view(&self, _: Deadline) -> Box<dyn ServerView> {
            panic!("the gate never asks the server")
        }
        fn other_manager(&self, _: Controller) -> Option<String> {
            None
        }
        fn broken_wiring(&self) -> Option<&'static str> {
            None
        }
        fn explain_kill(&self, _: &Killed) -> String {
            String::new()
        }
    }

    fn node_in<'a>(
        directory: &temp_dir::TempDir,
        mom: &'a IdleMom,
        settings: &'a Settings,
    ) -> Node<'a> {
        Node {
            store: Store::at(directory.path().join("store").to_str().unwrap()),
            cgroups: None,
            mom,
            settings,
            host: HOST.to_owned(),
            inventory: Default::default(),
        }
    }

    #[test]
    fn a_change_reaches_a_job_that_was_moved_but_not_one_that_has_ended_or_been_rerun() {
        let (directory, deadline) = (
            temp_dir::TempDir::new().unwrap(),
            Deadline::after(Duration::ZERO),
        );
        let (mom, settings) = (IdleMom(MomHome::at("/nowhere".into())), Settings::default());
        let node = node_in(&directory, &mom, &settings);
        let write = |created, first_created| {
            let mut record = Record::new("user", None, HOST, created);
            record.run.began = Option::unwrap_or(first_created, created);
            node.lock(deadline)
                .unwrap()
                .read_locked(&id(1))
                .unwrap()
                .write_record(&record)
                .unwrap();
        };
        write(10, None);
        let seen = node.get(&id(1)).unwrap();
        let is_reached = || node.change(&seen, deadline, |_| Ok(())).unwrap().is_some();

        write(20, Some(10));
        assert!(is_reached());
        node.change(&seen, deadline, |job| job.forget()).unwrap();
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
        let (mom, settings) = (IdleMom(MomHome::at("/nowhere".into())), Settings::default());
        let node = node_in(&directory, &mom, &settings);
        let _held = node.lock(deadline).unwrap();
        let record = Record::new("user", None, HOST, 1);
        let error = node
            .change(&LocalJob::absent(&id(1)), deadline, |job| {
                job.write_record(&record)
            })
            .unwrap_err();
        assert_eq!(ErrorKind::of(&error), ErrorKind::Transient);
        assert!(node.ids().unwrap().is_empty());
    }
}
