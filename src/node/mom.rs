//! All that this crate knows of the mom that it serves. The crate `cpusetctl-moms` implements it,
//! once for Torque and once for OpenPBS.

use crate::{
    MomHome, ServerView, cgroup::Controller, memory::kills::Killed, placement::Policy,
    sys::Deadline,
};

pub trait Mom {
    /// The mom's home directory, which tells its daemons and its jobs.
    fn home(&self) -> &MomHome;

    fn behaviour(&self) -> MomBehaviour;

    /// How this mom's jobs are placed under the present settings.
    fn policy(&self) -> Policy;

    /// The mom's server. No question to it lasts past `deadline`.
    fn server_view(&self, deadline: Deadline) -> Box<dyn ServerView>;

    /// On v1: who else puts the mom's jobs into cgroups of that controller, in words for a message.
    fn other_manager(&self, controller: Controller) -> Option<String>;

    /// What is wrong with the hooks that `setup` has given the mom, if that keeps jobs from starting.
    fn broken_wiring(&self) -> Option<&'static str>;

    /// One line that tells a job's owner of a kill for memory, and what to ask for next time.
    fn explain_kill(&self, job: &Killed) -> String;
}

/// The ways in which moms differ that a decision depends on.
#[derive(Clone, Copy, Debug)]
pub struct MomBehaviour {
    /// Its server grants numbered slots, which a job keeps while it is suspended. Otherwise it
    /// grants a count.
    pub grants_slots: bool,
    /// It tells us of a suspension, so the job's record shows that.
    pub reports_suspension: bool,
    /// It can have made a job's cgroup before it calls us, and then removes that too.
    pub may_make_cgroups: bool,
    /// It publishes every job's layout anew from time to time.
    pub republishes: bool,
}
