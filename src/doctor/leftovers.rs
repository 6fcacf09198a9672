//! Checks what ended jobs have left on the node: memory in tmpfs and SysV IPC, and the cgroups that
//! the kernel keeps for the sake of that memory.

use std::{cmp::Reverse, process::Command, time::Duration};

use anyhow::Result;
use cpusetctl_linux::{
    machine,
    sys::{
        child,
        leftovers::{self, Amount},
        privilege,
    },
    text::size,
};
use cpusetctl_node::memory::{joint, limit};
use nix::unistd::getuid;

use super::{Check, Doctor, Verdict, advice, fine, memory::NOTABLE_PART, skipped};

/// A busy node always has some dying cgroups, since the file cache of ended jobs keeps them too.
const MANY_DYING: u64 = 1000;
/// How long `/dev/shm` is searched, and how long the users' names are waited for.
const PATIENCE: Duration = Duration::from_secs(2);
const USERS_NAMED: usize = 5;

pub fn checks(doctor: &Doctor) -> [Check; 2] {
    [
        Check::of("tmpfs", left_in_tmpfs(doctor)),
        Check::of("dying cgroups", dying_cgroups(doctor)),
    ]
}

/// Says how much memory is still charged to jobs that have ended, and who has left it.
fn left_in_tmpfs(doctor: &Doctor) -> Result<Verdict> {
    let node = doctor.node;
    if node.settings.remove_leftovers {
        leftovers::check_can_tell_open_files()?;
    }
    let charged = joint::left_by_ended_jobs(node)?;
    let mut detail = match charged {
        _ if joint::parent(node).is_none() => {
            "there is no memory controller to count with".to_owned()
        }
        0 => "no memory is charged to jobs that have ended".to_owned(),
        _ => format!(
            "jobs that have ended still hold {} of memory, as files in tmpfs or as shared memory",
            size(charged)
        ),
    };
    let (owners, is_complete) = owners(doctor)?;
    if !owners.is_empty() {
        let deadline = doctor.deadline.at_most(PATIENCE);
        let name_of = |uid: u32| {
            let entry = child::run(
                Command::new("getent").args(["passwd", &uid.to_string()]),
                deadline,
            );
            entry
                .ok()
                .and_then(|entry| Some(entry.output.split_once(':')?.0.to_owned()))
        };
        let rough = if is_complete { "" } else { ", at least" };
        detail += &format!(
            "; left in /dev/shm and SysV IPC by users with no job here{rough}: {}",
            in_words(&owners, name_of)
        );
    }
    let capacity = machine::this_machine()?
        .ordinary_memory()
        .saturating_sub(node.settings.reserved_memory);
    let owned = owners.iter().map(|(_, amount)| amount.bytes).sum();
    if charged.max(owned) <= capacity.max(limit::FLOOR) / NOTABLE_PART {
        return fine(detail);
    }
    advice(detail, cure_for_tmpfs(doctor))
}

fn cure_for_tmpfs(doctor: &Doctor) -> String {
    let for_later = match doctor.node.settings.remove_leftovers {
        true => "journalctl -t cpusetctl says what remove_leftovers has kept",
        false => "remove_leftovers = true does that after later jobs",
    };
    format!(
        "list what is left with du -sh /dev/shm/*, df -t tmpfs and ipcs -m, and remove only what belongs to users who have no job here ({for_later})"
    )
}

/// The users who have leftovers but no job here, with the largest amount first, and whether all was
/// counted. A caller who may not see other users' use gets only their own.
fn owners(doctor: &Doctor) -> Result<(Vec<(u32, Amount)>, bool)> {
    let (node, survey) = (
        doctor.node,
        leftovers::survey(doctor.deadline.at_most(PATIENCE))?,
    );
    let jobs = node.all()?;
    let sees_all = privilege::is_root() || node.settings.show_other_users;
    let mut owners: Vec<_> = survey.by_uid.into_iter().collect();
    owners.retain(|&(uid, _)| {
        (sees_all || uid == getuid().as_raw())
            && leftovers::is_ordinary_user(uid)
            && jobs.iter().all(|job| job.uid() != Some(uid))
    });
    owners.sort_by_key(|(_, amount)| Reverse((amount.bytes, amount.count)));
    Ok((owners, survey.is_complete))
}

fn in_words(owners: &[(u32, Amount)], name_of: impl Fn(u32) -> Option<String>) -> String {
    let describe = |&(uid, amount): &(u32, Amount)| {
        format!(
            "{} {amount}",
            name_of(uid).unwrap_or_else(|| format!("uid {uid}"))
        )
    };
    let mut parts: Vec<_> = owners.iter().take(USERS_NAMED).map(describe).collect();
    if owners.len() > USERS_NAMED {
        parts.push(format!("and {} more", owners.len() - USERS_NAMED));
    }
    parts.join(", ")
}

/// The kernel keeps a removed cgroup for as long as one page is charged to it. Each takes kernel
/// memory for every CPU, and slows reclaim and the reading of memory figures.
fn dying_cgroups(doctor: &Doctor) -> Result<Verdict> {
    let Some((hierarchy, parent)) = doctor.node.cgroups.as_ref().zip(doctor.node.parent()) else {
        return skipped("there is no hierarchy");
    };
    match hierarchy.dying_cgroups(&parent)? {
        None => fine("the kernel counts none"),
        Some(count @ ..MANY_DYING) => fine(format!("{count}, which is harmless")),
        Some(count) => advice(
            format!(
                "the kernel keeps {count} removed cgroups, because files in tmpfs or the file cache are still charged to them"
            ),
            format!(
                "{}; if they stay, run sync; echo 3 >/proc/sys/vm/drop_caches, after which running jobs read their files again",
                cure_for_tmpfs(doctor)
            ),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_users_are_named_and_the_rest_counted() {
        let owners: Vec<_> = (1..=7)
            .map(|uid| {
                (
                    uid,
                    Amount {
                        count: uid.into(),
                        bytes: 500 << 20,
                    },
                )
            })
            .collect();
        let text = in_words(&owners, |uid| (uid == 1).then(|| "ann".to_owned()));
        assert!(
            text.starts_with("ann 500mb in 1 item, uid 2 500mb in 2 items, "),
            "{text}"
        );
        assert!(
            text.ends_with("uid 5 500mb in 5 items, and 2 more"),
            "{text}"
        );
    }
}
