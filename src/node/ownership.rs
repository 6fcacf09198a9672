//! Whose jobs are whose, where two moms share a kernel. Each needs a parent cpuset and a `/run` of its own.
//!
//! A record names its mom. Moms that share a parent needn't share `/run`, and cgroupfs takes no files, so
//! the parent's mom is named by an empty cpuset beside it: `.torque@n1-var-spool-torque`.

use anyhow::Result;

use super::{Node, Resident};
use crate::{
    cgroup::Cpuset,
    pbs::short_name,
    problem::{Blame, Lasting},
    text::shell_word,
};

/// The start of the name of any mom's mark, and this mom's mark.
fn mark(node: &Node) -> Option<(String, Cpuset)> {
    let prefix = format!(".{}@", node.settings.cgroup_parent.file_name()?.display());
    let mom = format!(
        "{}{}",
        short_name(&node.settings.node_name().ok()?),
        node.mom.home.display()
    );
    let own = node
        .parent()?
        .above()
        .child(format!("{prefix}{:.160}", mom.replace(['/', '\n'], "-")));
    Some((prefix, own))
}

/// The marks that other moms have put on this mom's parent.
fn others_marks(node: &Node) -> Vec<Cpuset> {
    let Some((prefix, own)) = mark(node).filter(|(_, own)| !own.exists()) else {
        return Vec::new();
    };
    let names = own.above().child_names().unwrap_or_default();
    names
        .iter()
        .filter(|name| name.starts_with(&prefix))
        .map(|name| own.above().child(name))
        .collect()
}

/// Which other mom's job it is, if any's, and the command that disowns it.
pub fn other_mom(node: &Node, resident: &Resident) -> Option<(String, String)> {
    match &resident.record {
        // Without `pbs_home`, a command that no mom has called can have guessed a home that isn't there.
        Some(record) => (record.mom.as_ref())
            .filter(|home| **home != node.mom.home && node.mom.private().is_dir())
            .map(|home| {
                let mom = format!(
                    "the mom in {}, which keeps its records in this /run",
                    home.display()
                );
                (mom, format!("cpusetctl destroy {}", resident.id))
            }),
        None if resident.cpuset.is_none() || resident.is_ready() => None,
        None => (others_marks(node).first()).map(|mark| {
            let path = mark.path().to_string_lossy();
            (
                format!("the one that {path} names"),
                format!("rmdir {}", shell_word(&path)),
            )
        }),
    }
}

pub fn check_sole_mom<'a>(
    node: &Node,
    residents: impl IntoIterator<Item = &'a Resident>,
) -> Result<()> {
    match residents.into_iter().find_map(|job| Some((&job.id, other_mom(node, job)?))) {
        Some((id, (other, disown))) => Err(Lasting::SecondMom.mark(Blame::Node.error(
            format!("job {id} here belongs to another mom: {other}"),
            format!(
                "give each mom its own cgroup_parent, and its own /run/cpusetctl in a mount namespace; if that mom is gone for good, {disown}"
            ),
        ))),
        None => Ok(()),
    }
}

/// For a parent that has no other mom's job.
pub fn mark_parent(node: &Node) -> Result<()> {
    let Some((_, own)) = mark(node).filter(|(_, own)| !own.exists()) else {
        return Ok(());
    };
    others_marks(node)
        .iter()
        .try_for_each(|other| other.remove().map(drop))?;
    own.make().map(drop)
}
