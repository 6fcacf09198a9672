//! Finds out which cgroup controllers the running mom was built to manage. The mom has no way to
//! tell us, so we search its program for the names of the controllers' files.

use std::fs;

use cpusetctl_linux::{cgroup::Controller, sys::process::Identity};
use cpusetctl_node::store::{Cache, Store};
use cpusetctl_pbs::{MomHome, Server};

/// Whether the running mom manages `controller`. The answer is cached for as long as the same
/// daemon runs.
pub fn include(mom: &MomHome, controller: Controller) -> bool {
    let Some(daemon) = mom.running_daemons().find_map(Identity::of) else {
        return false;
    };
    let store = Store::of_this_node();
    let kept = store.recall::<(Identity, Vec<Controller>)>(Cache::MomsControllers);
    if let Some((_, controllers)) = kept.filter(|(kept, _)| *kept == daemon) {
        return controllers.contains(&controller);
    }
    // Only root may read the mom's program.
    let Ok(program) = fs::read(format!("/proc/{}/exe", daemon.pid)) else {
        return false;
    };
    let is_named =
        |each: &Controller| memchr::memmem::find(&program, each.v1_file().as_bytes()).is_some();
    let controllers: Vec<_> = Controller::ALL.into_iter().filter(is_named).collect();
    store.remember(Cache::MomsControllers, &(daemon, &controllers));
    controllers.contains(&controller)
}

/// Whether the Torque that is installed on this host is known to have neither cpusets nor cgroups.
/// Both daemons contain the options that Torque was configured with, for their `--about`.
pub fn is_built_without_any(server: &Server) -> bool {
    let read = |daemon| fs::read(server.client_path(daemon)?).ok();
    let Some(program) = ["pbs_mom", "pbs_server"].into_iter().find_map(read) else {
        return false;
    };
    let has = |text: &str| memchr::memmem::find(&program, text.as_bytes()).is_some();
    let options = ["cpuset", "cgroups", "numa-support", "geometry-requests"];
    has("onfigure:   %s") && !options.iter().any(|name| has(&format!("--enable-{name}")))
}
