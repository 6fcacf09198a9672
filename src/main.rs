//! cpusetctl: a cpuset manager for pbs_mom. See `docs/architecture.md` for the way through the
//! code.

// ALIASES
#[allow(unused_imports)]
use cpusetctl_inspect::{audit, history, saved};
#[allow(unused_imports)]
use cpusetctl_linux::{cgroup, machine, problem, sets, sys, text, ticket};
#[allow(unused_imports)]
use cpusetctl_moms::{openpbs, setup, torque};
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
#[cfg(test)]
mod tests;

fn main() -> std::process::ExitCode {
    cli::main().into()
}
