//! All that this crate knows about the mom that calls it. The crate `cpusetctl-moms` implements
//! `Mom` once for Torque and once for OpenPBS.

use cpusetctl_place::Policy;

use crate::{MomHome, ServerView, cgroup::Controller, memory::kills::Killed, sys::Deadline};

pub trait Mom {
    /// The mom's home directory, from which we learn the mom's pid and its jobs.
    fn home(&self) -> &MomHome;

    fn behaviour(&self) -> MomBehaviour;

    /// How this mom's jobs are placed under the present settings.
    fn policy(&self) -> Policy;

    /// A way to ask the mom's server. Every question gives up at `deadline`.
    fn server_view(&self, deadline: Deadline) -> Box<dyn ServerView>;

    /// On cgroup v1: the name of another program that puts this mom's jobs into cgroups of that
    /// controller, if there is one. The name is for messages.
    fn other_manager(&self, controller: Controller) -> Option<String>;

    /// A description of any damage to the scripts and hooks that `setup` has installed for the mom,
    /// if that damage keeps jobs from starting.
    fn broken_wiring(&self) -> Option<&'static str>;

    /// One line that tells a job's owner of a kill for memory, and what to ask for next time.
    fn explain_kill(&self, job: &Killed) -> String;
}

/// The differences between Torque's mom and OpenPBS's that our decisions depend on.
#[derive(Clone, Copy, Debug)]
pub struct MomBehaviour {
    /// The server grants numbered slots, and a suspended job keeps its numbers (Torque). Otherwise
    /// the server grants a count of CPUs (OpenPBS).
    pub grants_slots: bool,
    /// The mom tells us when it suspends a job, so the job's record shows that (OpenPBS).
    pub reports_suspension: bool,
    /// The mom may have made a job's cgroup before it calls us, and then also removes that cgroup
    /// (Torque, when it is built with cgroups).
    pub may_make_cgroups: bool,
    /// The mom's periodic hook publishes every job's layout again (OpenPBS).
    pub republishes: bool,
}
