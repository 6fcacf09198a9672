//! cpusetctl: a cpuset manager for pbs_mom. See `docs/architecture.md` for the way through the code.

// Rust's own start-up reads /proc/self/maps to guard the stack, which is a tenth of a short call.
#![cfg_attr(not(test), no_main)]

mod audit;
mod cgroup;
mod cli;
mod doctor;
mod machine;
mod node;
mod pbs;
mod placement;
mod problem;
mod sets;
mod settings;
mod setup;
mod sys;
mod task_notes;
mod text;
mod ticket;

#[allow(unsafe_code)]
#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn main() -> std::ffi::c_int {
    sys::privilege::secure_standard_streams();
    cli::main().into()
}
