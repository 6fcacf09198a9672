//! One cgroup in one hierarchy: a directory and its control files. What is specific to a controller
//! is in that controller's file.

use std::{
    ffi::OsString,
    fs::{self, OpenOptions},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};

use super::Version;
use crate::sys::files;

pub(super) const SUBTREE_CONTROL: &str = "cgroup.subtree_control";
/// Enough for the usual path of a cgroup, and a control file's name after it.
const USUAL_PATH_BYTES: usize = 160;

#[derive(Clone, Debug)]
pub struct Cgroup {
    pub(super) version: Version,
    pub(super) mount: Arc<Path>,
    /// The cgroup's path in its hierarchy, as in `/proc/PID/cgroup`. It starts with a slash.
    pub name: Arc<Path>,
}

impl Cgroup {
    pub fn child(&self, name: impl AsRef<Path>) -> Self {
        self.named(self.name.join(name))
    }

    /// The parent cgroup. The root is its own parent.
    pub fn above(&self) -> Self {
        self.named(self.name.parent().unwrap_or(&self.name))
    }

    /// The root cgroup of the same hierarchy.
    pub fn root(&self) -> Self {
        self.named(Path::new("/"))
    }

    /// The cgroup with another path in the same hierarchy.
    pub(super) fn named(&self, name: impl Into<Arc<Path>>) -> Self {
        Self {
            name: name.into(),
            ..self.clone()
        }
    }

    /// The cgroup with the same path in another v1 hierarchy.
    pub(super) fn in_mount(&self, mount: Arc<Path>) -> Self {
        Self {
            version: Version::V1,
            mount,
            name: self.name.clone(),
        }
    }

    /// Whether both cgroups are in one hierarchy, which can have several paths. systemd mounts
    /// `cpu,cpuacct`, and makes `cpu` and `cpuacct` links to it.
    pub(super) fn shares_hierarchy_with(&self, other: &Self) -> bool {
        let identity = |mount| fs::metadata(mount).ok().map(|it| (it.dev(), it.ino()));
        self.mount == other.mount
            || identity(&self.mount).is_some_and(|own| identity(&other.mount) == Some(own))
    }

    pub fn path(&self) -> PathBuf {
        let mut path = OsString::with_capacity(USUAL_PATH_BYTES);
        path.extend([self.mount.as_os_str(), self.name.as_os_str()]);
        path.into()
    }

    pub(super) fn path_of(&self, file: &str) -> PathBuf {
        let mut path = self.path();
        path.push(file);
        path
    }

    pub fn exists(&self) -> bool {
        self.inode().is_some()
    }

    /// The directory's inode number, or `None` if the cgroup doesn't exist. A cgroup that is
    /// removed and made again gets a new number.
    pub fn inode(&self) -> Option<u64> {
        fs::metadata(self.path()).ok().map(|found| found.ino())
    }

    /// Makes the cgroup unless it exists. Returns whether the cgroup is new.
    pub fn make(&self) -> Result<bool> {
        files::make_directory(&self.path())
    }

    /// Makes the cgroup and any missing parents. Not for v1's cpusets, where each new parent would
    /// need CPUs and memory nodes.
    pub(super) fn make_with_parents(&self) -> Result<()> {
        let above = self.above();
        if self.make().is_err() && above.name != self.name {
            above.make_with_parents()?;
            // This fails if the parent already has children. Such a parent is someone else's, and
            // is left as it is.
            let _ = super::memory::count_children(&above);
            self.make()?;
        }
        Ok(())
    }

    /// Renames the cgroup within its parent. Only v1 allows that.
    pub(super) fn rename(&self, name: &str) -> Result<Self> {
        let renamed = self.above().child(name);
        fs::rename(self.path(), renamed.path())
            .with_context(|| format!("can't rename {}", self.path().display()))?;
        Ok(renamed)
    }

    pub fn child_names(&self) -> Result<Vec<String>> {
        // A directory without subdirectories has a link count of 2. Most cgroups have no children,
        // so this check saves listing all their control files.
        let path = self.path();
        if fs::metadata(&path).is_ok_and(|found| found.nlink() == 2) {
            return Ok(Vec::new());
        }
        let entries = files::optional(fs::read_dir(&path), "list", &path)?;
        let directories = entries
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        Ok(directories
            .map(|entry| entry.file_name().to_string_lossy().into_owned())
            .collect())
    }

    /// This cgroup and all its descendants. Each parent comes before its children.
    pub(super) fn tree(&self) -> Result<Vec<Self>> {
        let mut tree = vec![self.clone()];
        let mut next = 0;
        while let Some(parent) = tree.get(next).cloned() {
            tree.extend(parent.child_names()?.iter().map(|name| parent.child(name)));
            next += 1;
        }
        Ok(tree)
    }

    /// Removes the cgroup and its descendants. Returns false if it still has processes.
    pub fn remove(&self) -> Result<bool> {
        // Most jobs leave no child cgroups, so try a single rmdir first.
        if self.remove_alone()? {
            return Ok(true);
        }
        let tree = self.tree()?;
        Ok(tree.len() > 1
            && tree
                .iter()
                .rev()
                .try_fold(false, |_, cgroup| cgroup.remove_alone())?)
    }

    fn remove_alone(&self) -> Result<bool> {
        let path = self.path();
        match fs::remove_dir(&path) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Ok(false),
            // On a read-only mount, rmdir fails this way even if the directory doesn't exist.
            Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem && !self.exists() => {
                Ok(true)
            }
            other => files::optional(other, "remove", &path).map(|_| true),
        }
    }

    /// On v2, enables a controller for this cgroup's children, which otherwise lack its files.
    pub(super) fn enable_for_children(&self, controller: &str) -> Result<()> {
        if self.version == Version::V2 && !self.lists(SUBTREE_CONTROL, controller)? {
            self.write(SUBTREE_CONTROL, &format!("+{controller}"))?;
            anyhow::ensure!(
                self.lists(SUBTREE_CONTROL, controller)?,
                "the {controller} controller didn't stay enabled in {}",
                self.path().display()
            );
        }
        Ok(())
    }

    /// Whether a control file contains this word.
    pub(super) fn lists(&self, file: &str, word: &str) -> Result<bool> {
        Ok(self.read(file)?.split_whitespace().any(|each| each == word))
    }

    /// Reads a control file. A missing file counts as empty.
    pub(super) fn read(&self, file: &str) -> Result<String> {
        Ok(files::read(&self.path_of(file))?.unwrap_or_default())
    }

    /// Reads a control file that holds one number. `max` is read as `u64::MAX`, and a missing file
    /// gives `None`.
    pub(super) fn read_number(&self, file: &str) -> Result<Option<u64>> {
        match self.read(file)?.trim() {
            "" => Ok(None),
            "max" => Ok(Some(u64::MAX)),
            number => number
                .parse()
                .map(Some)
                .with_context(|| format!("can't read {}", self.path_of(file).display())),
        }
    }

    pub(super) fn write(&self, file: &str, value: &str) -> Result<()> {
        self.write_each(file, [value])
    }

    /// Writes several values to a control file. The kernel takes only one value for each write.
    pub(super) fn write_each(
        &self,
        file: &str,
        values: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<()> {
        let path = self.path_of(file);
        let opened = OpenOptions::new().write(true).open(&path);
        let mut file = opened.with_context(|| format!("can't write to {}", path.display()))?;
        values.into_iter().try_for_each(|value| {
            let value = value.as_ref();
            let written = file.write_all(value.as_bytes());
            written.with_context(|| format!("can't write {value} to {}", path.display()))
        })
    }

    /// Writes to a control file that only some kernels have. A missing file is not an error.
    pub(super) fn write_if_exists(&self, file: &str, value: &str) -> Result<()> {
        match self.write(file, value) {
            Err(_) if !self.path_of(file).exists() => Ok(()),
            written => written,
        }
    }
}

/// Finds a number by its name, in a file of `NAME NUMBER` lines such as `memory.stat`.
pub(super) fn counter(text: &str, name: &str) -> Option<u64> {
    text.lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}
