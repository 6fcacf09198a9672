//! Which controllers the running mom was built to manage. Nothing but its program tells: it has the
//! names of their control files.

use std::fs;

use crate::{cgroup::Controller, pbs::MomHome, store::Cache, store::Store, sys::process::Identity};

pub fn include(mom: &MomHome, controller: Controller) -> bool {
    let Some(daemon) = mom.running_daemons().find_map(Identity::of) else {
        return false;
    };
    let store = Store::of_this_node();
    let kept = store.recall::<(Identity, Vec<Controller>)>(Cache::MomsControllers);
    if let Some((_, controllers)) = kept.filter(|(kept, _)| *kept == daemon) {
        return controllers.contains(&controller);
    }
    // Only root may read it.
    let Ok(program) = fs::read(format!("/proc/{}/exe", daemon.pid)) else {
        return false;
    };
    let is_named =
        |each: &Controller| memchr::memmem::find(&program, each.v1_file().as_bytes()).is_some();
    let controllers: Vec<_> = Controller::ALL.into_iter().filter(is_named).collect();
    store.remember(Cache::MomsControllers, &(daemon, &controllers));
    controllers.contains(&controller)
}
