//! One change to one path. A change can be printed, for `--dry-run`, as well as made.

use std::{
    fs::{self, OpenOptions, Permissions},
    io::Write,
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use cpusetctl_linux::{sys::files, text::printable};

/// What is at a path.
#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    Absent,
    Directory,
    Link(PathBuf),
    File {
        content: Vec<u8>,
        mode: u32,
        owner: (u32, u32),
    },
}

impl Entry {
    pub fn at(path: &Path) -> Result<Self> {
        let Some(found) = files::optional(path.symlink_metadata(), "examine", path)? else {
            return Ok(Self::Absent);
        };
        let entry = if found.is_dir() {
            Ok(Self::Directory)
        } else if found.is_symlink() {
            fs::read_link(path).map(Self::Link)
        } else {
            fs::read(path).map(|content| Self::File {
                content,
                mode: found.mode() & 0o7777,
                owner: (found.uid(), found.gid()),
            })
        };
        entry.with_context(|| format!("can't read {}", path.display()))
    }

    /// A file that belongs to the user who runs this program.
    pub fn file(content: impl Into<Vec<u8>>, mode: u32) -> Self {
        let owner = (
            nix::unistd::geteuid().as_raw(),
            nix::unistd::getegid().as_raw(),
        );
        Self::File {
            content: content.into(),
            mode,
            owner,
        }
    }

    pub fn content(&self) -> Option<&[u8]> {
        if let Self::File { content, .. } = self {
            Some(content)
        } else {
            None
        }
    }
}

#[derive(Debug)]
pub struct Change {
    pub path: PathBuf,
    before: Entry,
    after: Entry,
    /// Printed in place of the file's changed lines, for example if the file is only moved.
    note: Option<String>,
}

impl Change {
    /// Returns the change that puts `after` at `path`, or `None` if that is there already.
    pub fn to(path: PathBuf, after: Entry) -> Result<Option<Self>> {
        let before = Entry::at(&path)?;
        Ok((before != after).then_some(Self {
            path,
            before,
            after,
            note: None,
        }))
    }

    pub fn noted(self, note: impl Into<String>) -> Self {
        Self {
            note: Some(note.into()),
            ..self
        }
    }

    pub fn is_of_mode_alone(&self) -> bool {
        self.before.content().is_some() && self.before.content() == self.after.content()
    }

    pub fn action(&self) -> &'static str {
        match (&self.before, &self.after) {
            (_, Entry::Absent) => "remove",
            (Entry::Absent, _) => "create",
            _ => "replace",
        }
    }

    pub fn summary(&self) -> String {
        let detail = match (&self.note, &self.after) {
            (Some(note), _) => format!(" ({note})"),
            (None, Entry::Link(target)) => format!(" -> {}", target.display()),
            _ => String::new(),
        };
        printable(&format!(
            "{} {}{detail}",
            self.action(),
            self.path.display()
        ))
    }

    /// The lines that the change removes and adds, marked as in a diff.
    pub fn differences(&self) -> Vec<String> {
        let (None, Some(after)) = (&self.note, self.after.content()) else {
            return Vec::new();
        };
        let (before, after) = (
            String::from_utf8_lossy(self.before.content().unwrap_or_default()),
            String::from_utf8_lossy(after),
        );
        let differences = similar::TextDiff::from_lines(&before, &after);
        let changed = differences
            .iter_all_changes()
            .filter(|line| line.tag() != similar::ChangeTag::Equal);
        changed
            .map(|line| {
                format!(
                    "{} {}",
                    line.tag(),
                    printable(&line.value().trim_end().replace('\t', " "))
                )
            })
            .collect()
    }

    /// Makes the change. A file is replaced in one rename, because pbs_mom can run a hook at any
    /// moment and must find either the old hook or the new hook.
    pub fn apply(&self) -> Result<()> {
        match (&self.before, &self.after) {
            (Entry::Directory, Entry::Absent) => fs::remove_dir(&self.path)
                .with_context(|| format!("can't remove {}", self.path.display())),
            (_, Entry::Absent) => files::remove(&self.path),
            (_, Entry::Directory) => files::make_directory(&self.path).map(drop),
            (_, Entry::Link(target)) => {
                files::replace_with(&self.path, |draft| symlink(target, draft))
            }
            (
                _,
                Entry::File {
                    content,
                    mode,
                    owner,
                },
            ) => files::replace_with(&self.path, |draft| {
                let mut file = OpenOptions::new()
                    .write(true)
                    .create_new(true)
                    .mode(0o600)
                    .open(draft)?;
                file.write_all(content)?;
                fchown(&file, Some(owner.0), Some(owner.1))?;
                file.set_permissions(Permissions::from_mode(*mode))?;
                file.sync_all()
            }),
        }
    }
}
