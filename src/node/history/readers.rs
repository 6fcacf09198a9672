//! Controls who can read this node's history.
//!
//! With `show_other_users`, everyone can read `history.jsonl`. Without that setting only root can,
//! and each user's lines are copied to `users/UID/history.jsonl`. The directory `users/UID` belongs
//! to root, and has an ACL that opens it to that one user.
//!
//! `users` is built under another name and then renamed. So if `users` exists, it is complete.

use std::{
    collections::HashMap,
    fs::{self, DirBuilder, File, Permissions},
    io::{BufRead, Write},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use compact_str::CompactString;

use super::{Line, file};
use crate::sys::{acl, files, input, syslog};

const USERS: &str = "users";
const FOR_EVERYONE: u32 = 0o644;
const FOR_ROOT: u32 = 0o600;

/// The history in `directory`. The caller makes sure that no other process writes to it meanwhile.
pub(super) struct HistoryFiles<'a> {
    pub directory: &'a Path,
    /// The setting `show_other_users`.
    pub is_public: bool,
    /// Finds a user's uid. The lines that are already in the history have only the user's name.
    pub uid_of: &'a dyn Fn(&str) -> Option<u32>,
}

/// The directory with that user's own lines. `None` if there are no such copies, as when the main
/// files are open to everyone.
pub fn directory_of_user(directory: &Path, uid: u32) -> Option<PathBuf> {
    let users = directory.join(USERS);
    users.exists().then(|| users.join(uid.to_string()))
}

impl HistoryFiles<'_> {
    /// Adds a run to the main file. If that file is closed to users, the run is also added to the
    /// file of its owner `uid`.
    pub fn append(&self, run: &Line, uid: Option<u32>) -> Result<()> {
        let users = self.directory.join(USERS);
        files::make_directory(self.directory)?;
        let is_as_set = users.exists() != self.is_public;
        let arranged = if is_as_set { Ok(()) } else { self.arrange() };
        let mode = if self.is_public {
            FOR_EVERYONE
        } else {
            FOR_ROOT
        };
        file::append(self.directory, run, mode)?;
        arranged?;
        match uid.filter(|_| !self.is_public) {
            Some(uid) => file::append(&make_users_directory(&users, uid)?, run, FOR_EVERYONE),
            None => Ok(()),
        }
    }

    /// Opens or closes the existing files to other users, as the setting says. This also removes or
    /// makes the users' copies.
    pub(crate) fn arrange(&self) -> Result<()> {
        let (users, paths) = (self.directory.join(USERS), file::paths(self.directory)?);
        for path in &paths {
            // Only the bits for "others" are changed, since a site can have opened the files to a
            // group.
            let change = |mode: u32| {
                if self.is_public {
                    mode | 0o004
                } else {
                    mode & !0o007
                }
            };
            let mode = fs::metadata(path).map(|found| change(found.permissions().mode()));
            let changed =
                mode.and_then(|mode| fs::set_permissions(path, Permissions::from_mode(mode)));
            files::optional(changed, "change the mode of", path)?;
        }
        let draft = files::draft_of(&users);
        if self.is_public {
            // `users` is renamed before it is removed. A removal that is cut short must not leave
            // an incomplete `users`.
            remove_tree(&draft)?;
            files::optional(fs::rename(&users, &draft), "rename", &users)?;
            remove_tree(&draft)
        } else if !users.exists() && self.directory.exists() {
            remove_tree(&draft)?;
            self.copy_by_user(&paths, &draft)
                .and_then(|()| Ok(fs::rename(&draft, &users)?))
                .with_context(|| format!("can't make {}", users.display()))
        } else {
            Ok(())
        }
    }

    fn copy_by_user(&self, paths: &[PathBuf], users: &Path) -> Result<()> {
        // With this mode a user can reach their own directory, but can't list the other users.
        DirBuilder::new().mode(0o711).create(users)?;
        let mut uids = HashMap::new();
        for path in paths {
            for (name, lines) in lines_by_user(path) {
                let uid = uids
                    .entry(name.clone())
                    .or_insert_with(|| (self.uid_of)(&name));
                let Some(uid) = *uid else { continue };
                let path = make_users_directory(users, uid)?.join(file::NAME);
                let mut copy = File::options().append(true).create(true).open(path)?;
                copy.write_all(lines.as_bytes())?;
            }
        }
        Ok(())
    }
}

/// The lines of one history file, grouped by user. A line that can't be parsed is skipped. If
/// reading fails, the rest of that file is skipped.
fn lines_by_user(path: &Path) -> HashMap<CompactString, String> {
    let mut by_user = HashMap::<_, String>::new();
    let Ok((_, text)) = input::open(path, "a history") else {
        return by_user;
    };
    for line in text.lines().map_while(Result::ok) {
        if let Ok(Line {
            user: Some(user), ..
        }) = serde_json::from_str(&line)
        {
            by_user
                .entry(user)
                .or_default()
                .extend([line.as_str(), "\n"]);
        }
    }
    by_user
}

fn make_users_directory(users: &Path, uid: u32) -> Result<PathBuf> {
    let path = users.join(uid.to_string());
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&path);
    let directory = made
        .and_then(|()| File::open(&path))
        .with_context(|| format!("can't create {}", path.display()))?;
    if let Err(error) = acl::open_to_one_user(&directory, uid, acl::READ_AND_SEARCH) {
        syslog::warning(&format!(
            "only root can read {}, since it takes no ACL: {error}",
            path.display()
        ));
    }
    Ok(path)
}

fn remove_tree(path: &Path) -> Result<()> {
    files::optional(fs::remove_dir_all(path), "remove", path).map(drop)
}
