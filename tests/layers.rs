//! The rules of `docs/architecture.md` that the compiler can't enforce.

use std::{fs, path::Path};

/// The files of the root package that a job's start or end runs through.
const ON_A_JOBS_WAY: [&str; 10] = [
    "call", "commands", "epilogue", "health", "hook", "mod", "moms", "output", "prologue", "report",
];

fn source(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

#[test]
fn nothing_that_starts_or_ends_a_job_imports_the_readers_of_saved_output() {
    for name in ["linux", "place", "settings", "node", "pbs", "moms"] {
        let manifest = source(&format!("src/{name}/Cargo.toml"));
        assert!(!manifest.contains("cpusetctl-inspect"), "{name}");
    }
    for name in ON_A_JOBS_WAY {
        let code = source(&format!("src/cli/{name}.rs"));
        for reader in ["cpusetctl_inspect", "sources::", "reconcile::"] {
            assert!(!code.contains(reader), "{name}.rs has {reader}");
        }
    }
}

#[test]
fn the_nodes_crate_knows_no_scheduler_and_no_command_line() {
    let manifest = source("src/node/Cargo.toml");
    for other in ["cpusetctl-pbs", "cpusetctl-moms", "clap"] {
        assert!(!manifest.contains(other), "{other}");
    }
}
