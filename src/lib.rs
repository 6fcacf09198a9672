//! The code of the `cpusetctl` program. It is a library only so that `hooks/packaging/manuals.rs`
//! can read the definition of the command line. It offers no API to others.

// ALIASES
#[allow(unused_imports)]
use cpusetctl_inspect::{audit, history, saved};
#[allow(unused_imports)]
use cpusetctl_linux::{cgroup, machine, problem, sets, sys, text, ticket};
#[allow(unused_imports)]
use cpusetctl_moms::{openpbs, torque};
#[allow(unused_imports)]
use cpusetctl_node::{self as lifecycle, store};
#[allow(unused_imports)]
use cpusetctl_pbs as pbs;
#[allow(unused_imports)]
use cpusetctl_place as placement;
#[allow(unused_imports)]
use cpusetctl_settings as settings;
// END

mod adopt;
mod cli;
mod doctor;
mod reconcile;
mod setup;
#[cfg(test)]
mod tests;

pub use self::cli::{main, public_program};
