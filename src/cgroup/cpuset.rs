//! One cpuset: its directory, its CPUs and its memory nodes.

use std::{
    fs::{self, OpenOptions},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use cgroups_rs::fs::cpuset::CpuSetController;

use super::{Hierarchy, Version};
use crate::{
    problem::ErrorKind,
    sets::{Cpus, Mems, Set},
    sys::files,
    ticket::Address,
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

#[derive(Clone, Debug)]
pub struct Cpuset {
    pub address: Address,
    pub(super) version: Version,
    pub(super) path: PathBuf,
}

impl Cpuset {
    pub(super) fn new(hierarchy: &Hierarchy, cgroup: PathBuf) -> Self {
        let path = hierarchy
            .mount
            .join(cgroup.strip_prefix("/").unwrap_or(&cgroup));
        Self {
            address: Address {
                cgroup,
                mount: hierarchy.mount.clone(),
            },
            version: hierarchy.version,
            path,
        }
    }

    pub fn child(&self, name: impl AsRef<Path>) -> Self {
        let address = Address {
            cgroup: self.address.cgroup.join(&name),
            mount: self.address.mount.clone(),
        };
        Self {
            address,
            version: self.version,
            path: self.path.join(name),
        }
    }

    /// The cpuset that this one is in.
    pub fn above(&self) -> Self {
        let mut above = self.clone();
        if above.address.cgroup.pop() {
            above.path.pop();
        }
        above
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn exists(&self) -> bool {
        self.inode().is_some()
    }

    /// Tells this cpuset from a later one of the same name.
    pub fn inode(&self) -> Option<u64> {
        fs::metadata(&self.path).ok().map(|found| found.ino())
    }

    /// Returns whether the cpuset had to be made.
    pub fn make(&self) -> Result<bool> {
        files::make_directory(&self.path)
    }

    pub fn child_names(&self) -> Result<Vec<String>> {
        // Each child adds a link, and most cpusets have none. That spares listing their control
        // files.
        if fs::metadata(&self.path).is_ok_and(|found| found.nlink() == 2) {
            return Ok(Vec::new());
        }
        let entries = files::optional(fs::read_dir(&self.path), "list", &self.path)?;
        let directories = entries
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        Ok(directories
            .map(|entry| entry.file_name().to_string_lossy().into_owned())
            .collect())
    }

    /// This cpuset and all below it, each parent before its children.
    pub(super) fn tree(&self) -> Result<Vec<Self>> {
        let mut tree = vec![self.clone()];
        let mut next = 0;
        while let Some(parent) = tree.get(next).cloned() {
            tree.extend(parent.child_names()?.iter().map(|name| parent.child(name)));
            next += 1;
        }
        Ok(tree)
    }

    /// What was last written, which on v2 includes CPUs that are offline for now.
    pub fn requested_cpus(&self) -> Result<Cpus> {
        self.read_list(&self.file("cpus"))
    }

    fn requested(&self) -> Result<CpusAndMems> {
        Ok(CpusAndMems {
            cpus: self.requested_cpus()?,
            mems: self.read_list(&self.file("mems"))?,
        })
    }

    /// What its processes really get. Empty if the cpuset is gone.
    pub fn effective(&self) -> Result<CpusAndMems> {
        // v1 refuses what it can't give, so there the files that were written are the truth, on
        // kernels before 3.17 too. v2 accepts anything, and silently gives something else.
        if self.version != Version::V2 {
            return self.requested();
        }
        Ok(CpusAndMems {
            cpus: self.read_list("cpuset.cpus.effective")?,
            mems: self.read_list("cpuset.mems.effective")?,
        })
    }

    /// Writes only what differs, since a write wipes the pinning of a job's ranks, and reads back.
    pub fn set(&self, wanted: &CpusAndMems) -> Result<()> {
        let current = self.requested()?;
        if current == *wanted && self.version != Version::V2 {
            return Ok(());
        }
        self.change(&current, wanted)
    }

    /// Makes it, or rewrites the one that is there.
    pub fn establish(&self, wanted: &CpusAndMems) -> Result<()> {
        if self.make()? {
            self.change(&CpusAndMems::default(), wanted)
        } else {
            self.rewrite(wanted)
        }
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
                self.path.display(),
                wanted.cpus,
                wanted.mems,
                given.cpus,
                given.mems
            ),
            "bring those CPUs online, and widen the cpusets above it",
        ))
    }

    /// Changes a cpuset that is in use. On v1 a child has to fit its parent at every moment, so all
    /// are widened from the top, and then narrowed from the bottom.
    fn rewrite(&self, wanted: &CpusAndMems) -> Result<()> {
        if self.version == Version::V2 {
            return self.set(wanted);
        }
        let tree = self.tree()?;
        if self.requested()? == *wanted {
            return Ok(());
        }
        for cpuset in &tree {
            // v2 moves a job's pages along with it, and v1 only when asked.
            cpuset.write(&self.file("memory_migrate"), "1")?;
            if tree.len() > 1 {
                cpuset.set(&cpuset.requested()?.union(wanted))?;
            }
        }
        tree.iter().rev().try_for_each(|cpuset| cpuset.set(wanted))
    }

    /// Leaves the CPUs as they are. No page moves, since no node is taken away.
    pub fn add_mems(&self, mems: &Mems) -> Result<()> {
        // On v2 a child has its parent's nodes, unless it has chosen its own.
        let tree = if self.version == Version::V2 {
            vec![self.clone()]
        } else {
            self.tree()?
        };
        for cpuset in tree {
            cpuset.write_list(
                "mems",
                &cpuset.requested()?.mems.union(mems),
                CpuSetController::set_mems,
            )?;
        }
        let given = self.effective()?.mems;
        anyhow::ensure!(
            mems.is_subset(&given),
            "{} got memory nodes {given}, not {mems}",
            self.path.display()
        );
        Ok(())
    }

    /// What a new child can have on v1: all but what an exclusive child, or a site's `boot`, keeps
    /// for itself.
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

    /// Removes it and all below it. False while it still has processes.
    pub fn remove(&self) -> Result<bool> {
        // One call is enough for a job that has left nothing behind.
        if self.remove_alone()? {
            return Ok(true);
        }
        let tree = self.tree()?;
        Ok(tree.len() > 1
            && tree
                .iter()
                .rev()
                .try_fold(false, |_, cpuset| cpuset.remove_alone())?)
    }

    fn remove_alone(&self) -> Result<bool> {
        match fs::remove_dir(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Ok(false),
            other => files::optional(other, "remove", &self.path).map(|_| true),
        }
    }

    /// On v2, a cgroup has cpuset files only if its parent says so.
    pub(super) fn enable_for_children(&self) -> Result<()> {
        const CONTROL: &str = "cgroup.subtree_control";
        let is_enabled = || {
            anyhow::Ok(
                self.read(CONTROL)?
                    .split_whitespace()
                    .any(|name| name == "cpuset"),
            )
        };
        if self.version == Version::V2 && !is_enabled()? {
            self.write(CONTROL, "+cpuset")?;
            anyhow::ensure!(
                is_enabled()?,
                "the cpuset controller didn't stay enabled in {}",
                self.path.display()
            );
        }
        Ok(())
    }

    fn write_list<K>(
        &self,
        name: &str,
        list: &Set<K>,
        write: fn(&CpuSetController, &str) -> cgroups_rs::fs::error::Result<()>,
    ) -> Result<()> {
        let (file, list) = (self.file(name), list.to_string());
        // cgroups-rs doesn't know the legacy names.
        if self.version == Version::Legacy {
            return self.write(&file, &list);
        }
        write(&self.controller(), &list)
            .map_err(kernels_answer)
            .with_context(|| format!("can't write {list} to {}", self.path.join(file).display()))
    }

    /// Made from a path that we have checked: the crate's own discovery takes a missing mount for
    /// success, and enables every controller.
    pub(super) fn controller(&self) -> CpuSetController {
        CpuSetController::new(
            self.path.clone(),
            self.address.mount.clone(),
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

    pub(super) fn read(&self, file: &str) -> Result<String> {
        Ok(files::read(&self.path.join(file))?.unwrap_or_default())
    }

    fn read_list<K>(&self, file: &str) -> Result<Set<K>> {
        self.read(file)?
            .parse()
            .with_context(|| format!("can't read {}", self.path.join(file).display()))
    }

    pub(super) fn write(&self, file: &str, value: &str) -> Result<()> {
        let path = self.path.join(file);
        let written = OpenOptions::new()
            .write(true)
            .open(&path)
            .and_then(|mut file| file.write_all(value.as_bytes()));
        written.with_context(|| format!("can't write {value} to {}", path.display()))
    }
}

/// The errno alone, where the crate's message would repeat ours.
pub(super) fn kernels_answer(error: cgroups_rs::fs::error::Error) -> anyhow::Error {
    anyhow::anyhow!(
        std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)
    )
}
