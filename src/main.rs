//! cpusetctl: a cpuset manager for pbs_mom. See `docs/architecture.md` for the way through the code.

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
mod text;
mod ticket;

fn main() -> std::process::ExitCode {
    cli::main()
}
