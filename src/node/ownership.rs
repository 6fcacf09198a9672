//! Keeps two moms on one kernel from touching each other's jobs. Each mom needs its own parent
//! cpuset and its own `/run/cpusetctl`. If two moms share either, a start is refused.
//!
//! - Moms that share `/run` are told apart by the records, since each record names its mom's home.
//! - Moms that share only the parent can't see each other's records. So the parent's owner is named
//!   by a *mark*: an empty cpuset beside the parent, such as `.torque@n1-var-spool-torque`. The
//!   mark is a cpuset because no ordinary file can be made in cgroupfs.

use std::path::Path;

use anyhow::Result;
use cpusetctl_linux::{
    host_name::short_name,
    problem::{ErrorKind, NodeFault},
    text::shell_word,
};

use crate::{LocalJob, MomHome, Node, cgroup::Cgroup, sys::process};

pub struct OtherMom {
    description: String,
    /// The command to run if that mom is gone for good.
    cure: String,
}

/// The other mom that owns this job. `None` if the job is our mom's, or nobody's.
pub fn other_mom(node: &Node, job: &LocalJob) -> Option<OtherMom> {
    owner_other_than(node, node.mom.home(), job)
}

/// The mom that the job belongs to, if that is not `mom`.
fn owner_other_than(node: &Node, mom: &MomHome, job: &LocalJob) -> Option<OtherMom> {
    if let Some(record) = &job.record {
        // If `pbs_home` is not set, a command that an admin runs has to guess the mom's home. A
        // guess that doesn't exist must not make every job look like another mom's.
        let home = record
            .run
            .mom
            .as_ref()
            .filter(|home| **home != mom.path && mom.private().is_dir())?;
        return Some(OtherMom {
            description: format!(
                "the mom in {}, which keeps its records in this /run",
                home.display()
            ),
            cure: format!("cpusetctl destroy {}, which kills the job", job.id),
        });
    }
    if job.cgroup.is_none() || job.ticket.is_some() {
        return None;
    }
    let path = others_marks(node, mom)
        .first()?
        .path()
        .to_string_lossy()
        .into_owned();
    Some(OtherMom {
        description: format!("the one that {path} names"),
        cure: format!("rmdir {}", shell_word(&path)),
    })
}

/// Fails if any of these jobs belongs to another mom.
pub fn check_sole_mom<'a>(
    node: &Node,
    among: impl IntoIterator<Item = &'a LocalJob>,
) -> Result<()> {
    check_no_owner_but(node, node.mom.home(), among)
}

/// The same check for the mom with the given home.
pub(crate) fn check_no_owner_but<'a>(
    node: &Node,
    mom: &MomHome,
    among: impl IntoIterator<Item = &'a LocalJob>,
) -> Result<()> {
    for job in among {
        if let Some(OtherMom { description, cure }) = owner_other_than(node, mom, job) {
            return Err(NodeFault::SecondMom.mark(ErrorKind::Node.error(
                format!("job {} here belongs to another mom: {description}", job.id),
                format!("give each mom its own cgroup_parent, and its own /run/cpusetctl in a mount namespace; if that mom is gone for good, {cure}"),
            )));
        }
    }
    Ok(())
}

/// Marks the parent as our mom's, and removes other moms' marks. The caller has checked that no
/// other mom has a job in the parent.
pub(crate) fn mark_parent(node: &Node) -> Result<()> {
    let mom = node.mom.home();
    let Some(own) = own_mark(node, mom).filter(|own| !own.exists()) else {
        return Ok(());
    };
    for other in others_marks(node, mom) {
        other.remove()?;
    }
    own.make().map(drop)
}

/// Whether the job's cgroup has only the mom's child process, still busy with the prologue. Torque,
/// when it is built with cgroups, moves that child into the cgroup before the prologue. The child
/// runs the mom's program, and all processes are root's until the job's script starts.
pub fn has_only_moms_fork(mom: &MomHome, job: &LocalJob) -> bool {
    let (pids, program) = (job.read_processes().unwrap_or_default(), mom.executable());
    program.is_some()
        && pids.iter().any(|&pid| process::executable(pid) == program)
        && pids
            .iter()
            .all(|&pid| process::real_uid(pid).is_none_or(|uid| uid == 0))
}

/// Whether cpusetctl has started a job in this cpuset since the boot, for any mom.
pub fn is_a_moms_parent(cpuset: &Cgroup) -> bool {
    let (names, prefix) = (cpuset.above().child_names(), mark_prefix(&cpuset.name));
    names.is_ok_and(|names| names.iter().any(|name| name.starts_with(&prefix)))
}

fn mark_prefix(parent: &Path) -> String {
    format!(".{}@", parent.file_name().unwrap_or_default().display())
}

fn own_mark(node: &Node, mom: &MomHome) -> Option<Cgroup> {
    let name =
        format!("{}{}", short_name(&node.host), mom.path.display()).replace(['/', '\n'], "-");
    Some(node.parent()?.above().child(format!(
        "{}{name:.160}",
        mark_prefix(&node.settings.cgroup_parent)
    )))
}

/// Other moms' marks on the parent. They are ignored if our mom's mark is there too.
fn others_marks(node: &Node, mom: &MomHome) -> Vec<Cgroup> {
    let Some(own) = own_mark(node, mom).filter(|own| !own.exists()) else {
        return Vec::new();
    };
    let (above, prefix) = (own.above(), mark_prefix(&node.settings.cgroup_parent));
    let mut names = above.child_names().unwrap_or_default();
    names.retain(|name| name.starts_with(&prefix));
    names.iter().map(|name| above.child(name)).collect()
}
