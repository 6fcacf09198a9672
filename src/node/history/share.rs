//! Copies the history to `history_dir`, a directory that all nodes and the login nodes share.
//!
//! ```text
//! all/110000/n1.jsonl           n1's lines for the jobs 110000 to 119999
//! users/2001/110000/n1.jsonl    the same lines of one user, which belong to that user
//! ```
//!
//! Each file has one writer, because appending from two hosts loses lines on NFS. The job's number
//! names the directory, so a reader finds a job without an index. A user's copy is written with that
//! user's rights, so it needs neither ACLs nor a share that trusts root.
//!
//! The share can hang, fill or be away. So a line first goes into a local outbox, as one file for each
//! copy. A child process that nobody waits for then sends it. A line that is sent twice is harmless,
//! since readers count it once.

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder, File, Permissions},
    io::ErrorKind,
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use cpusetctl_linux::text;
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};

use super::{Line, file};
use crate::{
    Node,
    store::{Cache, Turn},
    sys::{
        Deadline,
        background::{self, Background},
        files, privilege, syslog,
    },
};

pub const ALL: &str = "all";
pub const USERS: &str = "users";
const JOBS_IN_A_DIRECTORY: u64 = 10_000;
/// How long a sender waits for the one before it. The next health check sends what is left.
const PATIENCE: Duration = Duration::from_secs(5);
/// A sender that is still there after this long is killed, so that the next can have its turn.
const LONGEST_SENDING: Duration = Duration::from_secs(600);

/// The name of the directory that has the lines of the job with this id.
pub fn directory_for(id: &str) -> String {
    let digits = id.split(|sign: char| !sign.is_ascii_digit()).next();
    let number: u64 = digits.and_then(|digits| digits.parse().ok()).unwrap_or(0);
    (number - number % JOBS_IN_A_DIRECTORY).to_string()
}

pub fn outbox() -> PathBuf {
    Path::new(file::DIRECTORY).join("outbox")
}

/// Puts the run's two copies into the outbox, as `ID@TIME@all` and `ID@TIME@UID`.
pub(super) fn queue(run: &Line, uid: Option<u32>) -> Result<()> {
    let (outbox, line) = (outbox(), text::json(run)? + "\n");
    make_directory(&outbox, 0o700)?;
    let name = format!("{}@{}-{}", run.id, run.ended, run.run.unwrap_or(0));
    for copy in [ALL.to_owned()]
        .into_iter()
        .chain(uid.map(|uid| uid.to_string()))
    {
        files::replace(&outbox.join(format!("{name}@{copy}")), line.as_bytes())?;
    }
    Ok(())
}

/// Starts a child process that sends the outbox, if the settings name a share. Nobody waits for it.
pub fn send_later(node: &Node) {
    let Some(directory) = &node.settings.history_dir else {
        return;
    };
    let send_in_turn = || {
        background::die_after(LONGEST_SENDING);
        match node
            .store
            .take_turn(Turn::SharedHistory, Deadline::after(PATIENCE))?
        {
            Some(_turn) => Share::of(node, directory).send(&outbox()),
            None => Ok(()),
        }
    };
    let warn = |error| {
        syslog::warning(&format!(
            "the lines for history_dir have to wait: {error:#}"
        ))
    };
    let started = Background::start(None, || send_in_turn().unwrap_or_else(warn));
    started.map(drop).unwrap_or_else(warn);
}

/// Makes the share's two directories, if they are missing. `directory` itself is never made, since it
/// is missing when the share isn't mounted. This can hang.
pub fn prepare(directory: &Path) -> Result<()> {
    make_directory(&directory.join(ALL), 0o755)?;
    // Each user can add a directory here, but can't list or remove the others'.
    make_directory(&directory.join(USERS), 0o1733)
}

struct Share<'a> {
    node: &'a Node<'a>,
    directory: &'a Path,
    /// The name of each of this node's files.
    file_name: String,
}

impl<'a> Share<'a> {
    fn of(node: &'a Node, directory: &'a Path) -> Self {
        let file_name = format!("{}.jsonl", node.host);
        Self {
            node,
            directory,
            file_name,
        }
    }

    /// Sends each copy in `outbox`. A user whose copy fails, as when their quota is used up, doesn't
    /// keep anyone else's from being sent.
    fn send(&self, outbox: &Path) -> Result<()> {
        self.follow_show_other_users()?;
        let mut names = files::names(outbox)?;
        names.retain(|name| !name.starts_with('.'));
        if !names.is_empty() {
            prepare(self.directory)?;
        }
        let uid_of = |name: &str| name.rsplit('@').next()?.parse::<u32>().ok();
        names.sort_by_key(|name| uid_of(name));
        let (mut failed, mut result) = (BTreeSet::new(), Ok(()));
        for (name, uid) in names.iter().map(|name| (name, uid_of(name))) {
            let path = outbox.join(name);
            let line = files::read(&path)?.unwrap_or_default();
            match uid {
                None => append(
                    &self.directory.join(ALL),
                    self.place(name),
                    &line,
                    self.mode(),
                )?,
                Some(uid) if failed.contains(&uid) => continue,
                Some(uid) => {
                    if let Err(error) = self.append_for_user(uid, name, &line) {
                        failed.insert(uid);
                        result = Err(error);
                        continue;
                    }
                }
            }
            files::remove(&path)?;
        }
        result
    }

    fn append_for_user(&self, uid: u32, id: &str, line: &str) -> Result<()> {
        let own = self.directory.join(USERS).join(uid.to_string());
        privilege::with_users_files(uid, || {
            make_directory(&own, 0o700)?;
            check_is_users(&own, uid)?;
            append(&own, self.place(id), line, 0o600)
        })
    }

    /// Where this node's lines of that job are, below `all` or below a user's directory.
    fn place(&self, id: &str) -> PathBuf {
        Path::new(&directory_for(id)).join(&self.file_name)
    }

    fn mode(&self) -> u32 {
        if self.node.settings.show_other_users {
            0o644
        } else {
            0o600
        }
    }

    /// Opens or closes this node's earlier files, after a change of the setting.
    fn follow_show_other_users(&self) -> Result<()> {
        let (store, wanted) = (&self.node.store, (self.directory.to_owned(), self.mode()));
        if store.recall(Cache::SharedPrivacy).as_ref() == Some(&wanted) {
            return Ok(());
        }
        prepare(self.directory)?;
        let all = self.directory.join(ALL);
        for name in files::names(&all)? {
            let path = all.join(name).join(&self.file_name);
            let file = File::options()
                .read(true)
                .custom_flags(O_NOFOLLOW | O_NONBLOCK)
                .open(&path);
            let changed =
                file.and_then(|file| file.set_permissions(Permissions::from_mode(wanted.1)));
            files::optional(changed, "change the mode of", &path)?;
        }
        store.remember(Cache::SharedPrivacy, &wanted);
        Ok(())
    }
}

/// Fails if another user has made this directory first, and could so read or forge the user's lines.
pub fn check_is_users(directory: &Path, uid: u32) -> Result<()> {
    let found = files::optional(fs::symlink_metadata(directory), "look at", directory)?;
    let owner = found.map_or(uid, |found| found.uid());
    let path = directory.display();
    ensure!(
        owner == uid,
        "{path} belongs to user {owner}, so an admin has to remove it"
    );
    Ok(())
}

/// The line is flushed, because NFS reports a full disk only then.
fn append(root: &Path, place: PathBuf, line: &str, mode: u32) -> Result<()> {
    let path = root.join(place);
    make_directory(path.parent().unwrap_or(root), 0o755)?;
    let file = file::append_line(&path, line, mode)?;
    file.sync_data()
        .with_context(|| format!("can't add it to {}", path.display()))
}

fn make_directory(path: &Path, mode: u32) -> Result<()> {
    match DirBuilder::new().mode(mode).create(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        // The umask has taken some of the bits away.
        Ok(()) => fs::set_permissions(path, Permissions::from_mode(mode)),
        failed => failed,
    }
    .with_context(|| format!("can't create {}", path.display()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_job_and_the_members_of_its_array_are_in_the_directory_of_their_number() {
        let ids = [
            "7.head",
            "113051",
            "119999[20000].head",
            "120000-4.head",
            "x",
        ];
        assert_eq!(
            ids.map(super::directory_for),
            ["0", "110000", "110000", "120000", "0"]
        );
    }
}
