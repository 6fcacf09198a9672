//! cpusetctl: a cpuset manager for pbs_mom. See `docs/architecture.md` for the way through the
//! code.

fn main() -> std::process::ExitCode {
    cpusetctl::main().into()
}
