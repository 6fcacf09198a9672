//! One cgroup of one hierarchy, whatever its controllers: a directory and its control files.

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
/// With room for a control file's name.
const USUAL_PATH_BYTES: usize = 160;

#[derive(Clone, Debug)]
pub struct Cgroup {
    pub(super) version: Version,
    pub(super) mount: Arc<Path>,
    /// As in `/proc/PID/cgroup`, so it starts with a slash.
    pub name: Arc<Path>,
}

impl Cgroup {
    pub fn child(&self, name: impl AsRef<Path>) -> Self {
        self.named(self.name.join(name))
    }

    /// The cgroup that this one is in.
    pub fn above(&self) -> Self {
        self.named(self.name.parent().unwrap_or(&self.name))
    }

    /// That of its hierarchy.
    pub fn root(&self) -> Self {
        self.named(Path::new("/"))
    }

    /// Another one of the same hierarchy.
    pub(super) fn named(&self, name: impl Into<Arc<Path>>) -> Self {
        Self {
            name: name.into(),
            ..self.clone()
        }
    }

    /// The one of the same name in another hierarchy of v1.
    pub(super) fn in_mount(&self, mount: Arc<Path>) -> Self {
        Self {
            version: Version::V1,
            mount,
            name: self.name.clone(),
        }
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

    /// Tells this cgroup from a later one of the same name.
    pub fn inode(&self) -> Option<u64> {
        fs::metadata(self.path()).ok().map(|found| found.ino())
    }

    /// Returns whether the cgroup had to be made.
    pub fn make(&self) -> Result<bool> {
        files::make_directory(&self.path())
    }

    /// For v1's other hierarchies, where a new cgroup needs no settings.
    pub(super) fn make_with_parents(&self) -> Result<()> {
        let above = self.above();
        if self.make().is_err() && above.name != self.name {
            above.make_with_parents()?;
            // Only an empty cgroup takes it, and one that isn't empty is somebody else's.
            let _ = super::memory::count_children(&above);
            self.make()?;
        }
        Ok(())
    }

    /// Only v1 can. It stays in the same parent.
    pub(super) fn rename(&self, name: &str) -> Result<Self> {
        let renamed = self.above().child(name);
        fs::rename(self.path(), renamed.path())
            .with_context(|| format!("can't rename {}", self.path().display()))?;
        Ok(renamed)
    }

    pub fn child_names(&self) -> Result<Vec<String>> {
        // Each child adds a link, and most cgroups have none. That spares listing their control
        // files.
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

    /// This cgroup and all below it, each parent before its children.
    pub(super) fn tree(&self) -> Result<Vec<Self>> {
        let mut tree = vec![self.clone()];
        let mut next = 0;
        while let Some(parent) = tree.get(next).cloned() {
            tree.extend(parent.child_names()?.iter().map(|name| parent.child(name)));
            next += 1;
        }
        Ok(tree)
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
                .try_fold(false, |_, cgroup| cgroup.remove_alone())?)
    }

    fn remove_alone(&self) -> Result<bool> {
        let path = self.path();
        match fs::remove_dir(&path) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Ok(false),
            // A read-only mount refuses before it looks.
            Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem && !self.exists() => {
                Ok(true)
            }
            other => files::optional(other, "remove", &path).map(|_| true),
        }
    }

    /// On v2 a cgroup has a controller's files only if its parent says so.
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

    pub(super) fn lists(&self, file: &str, word: &str) -> Result<bool> {
        Ok(self.read(file)?.split_whitespace().any(|each| each == word))
    }

    /// Empty if there is no such file.
    pub(super) fn read(&self, file: &str) -> Result<String> {
        Ok(files::read(&self.path_of(file))?.unwrap_or_default())
    }

    /// `None` if there is no such file. `max` is `u64::MAX`.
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

    /// Each in a call of its own, as a control file takes them.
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

    /// For a file that only some kernels have.
    pub(super) fn write_if_offered(&self, file: &str, value: &str) -> Result<()> {
        match self.write(file, value) {
            Err(_) if !self.path_of(file).exists() => Ok(()),
            written => written,
        }
    }
}

/// From a file of `NAME NUMBER` lines.
pub(super) fn counter(text: &str, name: &str) -> Option<u64> {
    text.lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}
