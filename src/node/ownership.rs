//! Whose jobs are whose, where two moms share a kernel. Each needs a parent cpuset and a `/run` of
//! its own.
//!
//! A record names its mom. Moms that share a parent needn't share `/run`, and cgroupfs takes no
//! files, so the parent's mom is named by a mark: an empty cpuset beside it, such as
//! `.torque@n1-var-spool-torque`.

use anyhow::Result;

use crate::{
    LocalJob, MomHome, Node,
    cgroup::Cgroup,
    problem::{ErrorKind, NodeFault},
    short_name,
    sys::process,
    text::shell_word,
};

pub struct OtherMom {
    description: String,
    /// The command that disowns its job.
    cure: String,
}

/// Which other mom's job it is, if any's.
pub fn other_mom(node: &Node, job: &LocalJob) -> Option<OtherMom> {
    owner_other_than(node, node.mom.home(), job)
}

fn owner_other_than(node: &Node, mom: &MomHome, job: &LocalJob) -> Option<OtherMom> {
    if let Some(record) = &job.record {
        // Without `pbs_home`, a command that no mom has called can have guessed a home that isn't
        // there.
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

pub fn check_sole_mom<'a>(
    node: &Node,
    among: impl IntoIterator<Item = &'a LocalJob>,
) -> Result<()> {
    check_no_owner_but(node, node.mom.home(), among)
}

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

/// For a parent that has no other mom's job.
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

/// Torque built with cgroups moves its fork into the job's cgroup first. For as long as all that is
/// in there is root's, that fork is still running the prologue.
pub fn has_only_moms_fork(mom: &MomHome, job: &LocalJob) -> bool {
    let (pids, program) = (job.read_processes().unwrap_or_default(), mom.executable());
    program.is_some()
        && pids.iter().any(|&pid| process::executable(pid) == program)
        && pids
            .iter()
            .all(|&pid| process::real_uid(pid).is_none_or(|uid| uid == 0))
}

fn mark_prefix(node: &Node) -> String {
    format!(
        ".{}@",
        node.settings
            .cgroup_parent
            .file_name()
            .unwrap_or_default()
            .display()
    )
}

fn own_mark(node: &Node, mom: &MomHome) -> Option<Cgroup> {
    let name =
        format!("{}{}", short_name(&node.host), mom.path.display()).replace(['/', '\n'], "-");
    Some(
        node.parent()?
            .above()
            .child(format!("{}{name:.160}", mark_prefix(node))),
    )
}

fn others_marks(node: &Node, mom: &MomHome) -> Vec<Cgroup> {
    let Some(own) = own_mark(node, mom).filter(|own| !own.exists()) else {
        return Vec::new();
    };
    let (above, prefix) = (own.above(), mark_prefix(node));
    let mut names = above.child_names().unwrap_or_default();
    names.retain(|name| name.starts_with(&prefix));
    names.iter().map(|name| above.child(name)).collect()
}
