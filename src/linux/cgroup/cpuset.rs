//! The cpuset controller: a cgroup's CPUs and memory nodes.

use anyhow::{Context, Result};
use cgroups_rs::fs::cpuset::CpuSetController;

use super::{Cgroup, Version};
use crate::{
    problem::ErrorKind,
    sets::{Cpus, Mems, Set},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CpusAndMems {
    pub cpus: Cpus,
    pub mems: Mems,
}

impl CpusAndMems {
    pub fn is_unset(&self) -> bool {
        self.cpus.is_empty() || self.mems.is_empty()
    }

    fn union(&self, other: &Self) -> Self {
        Self {
            cpus: self.cpus.union(&other.cpus),
            mems: self.mems.union(&other.mems),
        }
    }
}

impl Cgroup {
    /// The CPUs that were last written to the cpuset. On v2 this includes CPUs that are now
    /// offline.
    pub fn requested_cpus(&self) -> Result<Cpus> {
        self.read_list(&self.file("cpus"))
    }

    fn requested(&self) -> Result<CpusAndMems> {
        Ok(CpusAndMems {
            cpus: self.requested_cpus()?,
            mems: self.read_list(&self.file("mems"))?,
        })
    }

    /// The CPUs and memory nodes that the cpuset's processes really get. Both are empty if the
    /// cpuset doesn't exist.
    pub fn effective(&self) -> Result<CpusAndMems> {
        // v1 refuses a value that it can't give, so the written value is the real one. (Its
        // `effective` files are missing before Linux 3.17.) v2 accepts any value, and may silently
        // give something else.
        if self.version != Version::V2 {
            return self.requested();
        }
        Ok(CpusAndMems {
            cpus: self.read_list("cpuset.cpus.effective")?,
            mems: self.read_list("cpuset.mems.effective")?,
        })
    }

    /// Sets the CPUs and memory nodes, and reads them back. A value that is already right isn't
    /// written again, because a write resets the affinity of every process, and so unpins a job's
    /// MPI ranks.
    pub fn set(&self, wanted: &CpusAndMems) -> Result<()> {
        let current = self.requested()?;
        if current == *wanted && self.version != Version::V2 {
            return Ok(());
        }
        self.change(&current, wanted)
    }

    /// Creates the cpuset with these CPUs and memory nodes, or changes it if it exists. Returns
    /// whether the cpuset is new.
    pub fn establish(&self, wanted: &CpusAndMems) -> Result<bool> {
        let is_new = self.make()?;
        if is_new {
            self.change(&CpusAndMems::default(), wanted)?;
        } else {
            self.rewrite(wanted)?;
        }
        Ok(is_new)
    }

    fn change(&self, current: &CpusAndMems, wanted: &CpusAndMems) -> Result<()> {
        if current.cpus != wanted.cpus {
            self.write_list("cpus", &wanted.cpus, CpuSetController::set_cpus)?;
        }
        if current.mems != wanted.mems {
            self.write_list("mems", &wanted.mems, CpuSetController::set_mems)?;
        }
        let given = self.effective()?;
        if given == *wanted {
            return Ok(());
        }
        Err(ErrorKind::Node.error(
            format!(
                "{} was set to CPUs {} and memory nodes {}, but the kernel gives it {} and {}",
                self.path().display(),
                wanted.cpus,
                wanted.mems,
                given.cpus,
                given.mems
            ),
            "bring those CPUs online, and widen the cpusets above it",
        ))
    }

    /// Changes a cpuset that may have processes and child cpusets.
    ///
    /// On v1, a child must be a subset of its parent at every moment. So each cpuset is first
    /// widened to both its old and its new CPUs, parents first. Then each is narrowed to its new
    /// CPUs, children first.
    fn rewrite(&self, wanted: &CpusAndMems) -> Result<()> {
        if self.version == Version::V2 {
            return self.set(wanted);
        }
        let (tree, before) = (self.tree()?, self.requested()?);
        if before == *wanted {
            return Ok(());
        }
        let mut shares = Vec::new();
        for cpuset in &tree {
            // v2 always moves a job's pages to its new memory nodes. v1 does so only when asked.
            cpuset.write(&self.file("memory_migrate"), "1")?;
            let mut share = wanted.clone();
            if tree.len() > 1 {
                let own = cpuset.requested()?;
                share.cpus = same_positions(&own.cpus, &before.cpus, &wanted.cpus);
                cpuset.set(&own.union(wanted))?;
            }
            shares.push((cpuset, share));
        }
        shares
            .iter()
            .rev()
            .try_for_each(|(cpuset, share)| cpuset.set(share))
    }

    /// The CPUs and memory nodes that a new child can have on v1. That leaves out whatever an
    /// exclusive child has, and the CPUs of a site's `boot` cpuset.
    pub(super) fn left_for_child(&self) -> Result<CpusAndMems> {
        let mut left = self.effective()?;
        for name in self.child_names()? {
            let child = self.child(&name);
            let is_set = |flag| {
                child
                    .read(&child.file(flag))
                    .map(|value| value.trim() == "1")
            };
            if name == "boot" || is_set("cpu_exclusive")? {
                left.cpus = left.cpus.without(&child.effective()?.cpus);
            }
            if is_set("mem_exclusive")? {
                left.mems = left.mems.without(&child.effective()?.mems);
            }
        }
        Ok(left)
    }

    fn write_list<K>(
        &self,
        name: &str,
        list: &Set<K>,
        write: fn(&CpuSetController, &str) -> cgroups_rs::fs::error::Result<()>,
    ) -> Result<()> {
        let (file, list) = (self.file(name), list.to_string());
        // cgroups-rs doesn't know the legacy file names, which have no `cpuset.` in front.
        if self.version == Version::Legacy {
            return self.write(&file, &list);
        }
        write(&self.controller(), &list)
            .map_err(system_error)
            .with_context(|| format!("can't write {list} to {}", self.path_of(&file).display()))
    }

    /// The cgroups-rs handle for this cpuset. We give it the path ourselves, because the crate's
    /// own search treats a missing mount as success, and enables every controller.
    pub(super) fn controller(&self) -> CpuSetController {
        CpuSetController::new(
            self.path(),
            self.mount.to_path_buf(),
            self.version == Version::V2,
        )
    }

    fn file(&self, name: &str) -> String {
        if self.version == Version::Legacy {
            name.to_owned()
        } else {
            format!("cpuset.{name}")
        }
    }

    fn read_list<K>(&self, file: &str) -> Result<Set<K>> {
        self.read(file)?
            .parse()
            .with_context(|| format!("can't read {}", self.path_of(file).display()))
    }
}

/// The new CPUs of a child cpuset, when its job moves from the CPUs `before` to the CPUs `after`.
///
/// The child keeps its positions in the job's list of CPUs. For example, when a job moves from 8-11
/// to 4-7, a child on 10-11 moves to 6-7. So the cpusets that Torque makes for a job's tasks keep
/// their sizes, and overlap only if `after` is too small. A child that had all of the job's CPUs,
/// or none yet, gets all of `after`.
fn same_positions(part: &Cpus, before: &Cpus, after: &Cpus) -> Cpus {
    if part.is_empty() || part == before {
        return after.clone();
    }
    let places = before
        .iter()
        .zip(Vec::from_iter(after.iter()).into_iter().cycle());
    places
        .filter_map(|(old, new)| part.contains(old).then_some(new))
        .collect()
}

/// Reduces an error of cgroups-rs to the system's error. The rest of the crate's message would
/// repeat the path and the value, which we add ourselves.
pub(super) fn system_error(error: cgroups_rs::fs::error::Error) -> anyhow::Error {
    anyhow::anyhow!(
        std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_keeps_its_places_among_the_jobs_cpus() {
        for (part, before, after, expected) in [
            ("8-9", "8-11", "4-7", "4-5"),
            ("10-11", "8-11", "4-7", "6-7"),
            ("1-3", "0-3", "1,5-6,9", "5-6,9"),
            ("2-3", "0-3", "0-15", "2-3"),
            ("2-3", "0-3", "5-7", "5,7"),
            ("0-3", "0-3", "0-15", "0-15"),
            ("", "0-3", "4-7", "4-7"),
        ] {
            let [part, before, after] = [part, before, after].map(|list| list.parse().unwrap());
            assert_eq!(same_positions(&part, &before, &after).to_string(), expected);
        }
    }
}
