//! Recognizes the builds of pbs_mom that cpusetctl can't serve. `setup` and `doctor` refuse them.

use anyhow::Result;
use cpusetctl_linux::{problem::ErrorKind, sys::files};
use cpusetctl_pbs::MomHome;

/// Refuses a mom that runs tasks without the job starter. Torque's `start_process` does so before
/// 4.1.6, and in 4.2.0 and 4.2.1.
pub fn check_version(version: &str) -> Result<()> {
    if !matches!(
        numbers(version)[..],
        [..=3, ..] | [4, 0, ..] | [4, 1, ..=5, ..] | [4, 2, ..=1, ..]
    ) {
        return Ok(());
    }
    Err(ErrorKind::Node.error(
        format!(
            "pbs_mom {version} starts the tasks of pbsdsh and MPI without the job starter, so they would escape their job"
        ),
        "upgrade Torque to 4.2.2 or later",
    ))
}

/// Splits a version into its numbers. A version such as `master` has none, and is taken to be new.
pub fn numbers(version: &str) -> Vec<u32> {
    version
        .split(['.', '-'])
        .map_while(|number| number.parse().ok())
        .collect()
}

/// Refuses a host that is divided into NUMA boards. The server treats each board as a node of its
/// own, whose slots count from 0.
pub fn check_boards(mom: &MomHome) -> Result<()> {
    let path = mom.private().join("mom.layout");
    let layout = files::read(&path)?.unwrap_or_default();
    let boards = boards(&layout);
    if boards.len() < 2 {
        return Ok(());
    }
    Err(ErrorKind::Node.error(
        format!(
            "{} divides this host into {} NUMA boards, and cpusetctl can serve only one",
            path.display(),
            boards.len()
        ),
        format!(
            "drain the node, make nodes={} the file's only line, give the node num_node_boards=1 in the server's nodes file, \
             and restart both daemons; or remove the file, if pbs_mom is built without NUMA support",
            boards.join(",")
        ),
    ))
}

/// Returns each board's NUMA nodes. A board's line has `nodes=LIST` among other pairs, with any
/// spacing.
fn boards(layout: &str) -> Vec<&str> {
    let lines = layout.lines().filter_map(|line| line.split('#').next());
    lines
        .filter_map(|line| {
            let mut words = line.split([' ', '\t', '=']).filter(|word| !word.is_empty());
            words.find(|&word| word == "nodes").and(words.next())
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_versions_that_give_tasks_no_starter_are_refused() {
        for version in ["2.5.13", "3.0.6", "4.0.2", "4.1.5.1", "4.2.0-snap", "4.2.1"] {
            assert!(check_version(version).is_err(), "{version}");
        }
        for version in ["4.1.6", "4.2.2", "4.2.10", "5.0.0", "6.1.3.h5", "master"] {
            assert!(check_version(version).is_ok(), "{version}");
        }
    }

    #[test]
    fn each_line_of_a_layout_that_names_nodes_is_a_board() {
        let layout = "# nodes=9\r\nnodes=0-1 # two\r\n\r\ncpus=8-15\tnodes = 2,3 memsize=4gb\r\n";
        assert_eq!(boards(layout), ["0-1", "2,3"]);
    }
}
