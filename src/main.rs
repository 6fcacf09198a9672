//! cpusetctl: a cpuset manager for pbs_mom. See `docs/architecture.md` for the way through the
//! code.

mod audit;
mod cgroup;
mod cli;
mod doctor;
mod history;
mod lifecycle;
mod machine;
mod openpbs;
mod pbs;
mod placement;
mod problem;
mod saved;
mod sets;
mod settings;
mod setup;
mod store;
mod sys;
#[path = "../hooks/ticket/task_notes.rs"]
mod task_notes;
#[cfg(test)]
mod tests;
mod text;
#[path = "../hooks/ticket/mod.rs"]
mod ticket;
mod torque;

fn main() -> std::process::ExitCode {
    cli::main().into()
}
