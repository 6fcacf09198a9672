//! A pbs_mom's home directory, as far as Torque's and OpenPBS's are alike: its daemons and its
//! jobs' files.

use std::{collections::HashSet, path::PathBuf, sync::OnceLock};

use crate::{
    JobId,
    sys::{
        files,
        process::{self, Pid, Process},
    },
};

#[derive(Clone, Debug)]
pub struct MomHome {
    pub path: PathBuf,
    /// More than one only where moms share a home.
    daemons: OnceLock<Vec<Pid>>,
}

/// The jobs that the mom has any file for, or has listed.
pub struct MomsJobs(HashSet<String>);

impl MomHome {
    pub fn at(path: PathBuf) -> Self {
        Self {
            path,
            daemons: OnceLock::new(),
        }
    }

    pub fn private(&self) -> PathBuf {
        self.path.join("mom_priv")
    }

    pub fn jobs_directory(&self) -> PathBuf {
        self.private().join("jobs")
    }

    fn daemons(&self) -> &[Pid] {
        self.daemons.get_or_init(|| {
            let private = self.private();
            let is_lock = |name: &&String| name.starts_with("mom") && name.ends_with(".lock");
            let pid_in = |name: &String| {
                files::read(&private.join(name))
                    .ok()??
                    .trim_matches(['\0', '\n', ' '])
                    .parse()
                    .ok()
            };
            let names = files::names(&private).unwrap_or_default();
            names
                .iter()
                .filter(is_lock)
                .filter_map(pid_in)
                .filter(|&pid| pid > 0)
                .collect()
        })
    }

    pub fn is_daemon(&self, pid: Pid) -> bool {
        self.daemons().contains(&pid)
    }

    /// A lock file outlives its daemon, and its pid can have passed to another program.
    pub fn running_daemons(&self) -> impl Iterator<Item = Pid> + '_ {
        let is_mom = |&pid: &Pid| process::name(pid).is_some_and(|name| name.contains("pbs_mom"));
        self.daemons().iter().copied().filter(is_mom)
    }

    /// The daemon's child that this call descends from, or is.
    pub fn calling_child(&self) -> Option<Process> {
        process::lineage(process::own_pid()).find(|process| self.is_daemon(process.parent))
    }

    pub fn executable(&self) -> Option<PathBuf> {
        self.running_daemons().find_map(process::executable)
    }

    /// `None` if there is no telling.
    pub fn job_files(&self) -> Option<MomsJobs> {
        let directory = self.jobs_directory();
        let names = files::names(&directory)
            .ok()
            .filter(|_| directory.is_dir())?;
        Some(MomsJobs(names.iter().map(|name| file_key(name)).collect()))
    }

    /// The job's own `.JB` files, and perhaps those of another server's job of the same number.
    pub fn files_describing(&self, id: &JobId) -> Vec<PathBuf> {
        let directory = self.jobs_directory();
        let mut names = files::names(&directory).unwrap_or_default();
        names.retain(|name| name.ends_with(".JB") && file_key(name) == file_key(id.sequence()));
        names.iter().map(|name| directory.join(name)).collect()
    }
}

impl MomsJobs {
    pub fn listed(ids: &[JobId]) -> Self {
        Self(ids.iter().map(|id| file_key(id.sequence())).collect())
    }

    pub fn include(&self, id: &JobId) -> bool {
        self.0.contains(&file_key(id.sequence()))
    }
}

/// Only the number is reliable: a file's name can be cut short or have the mom's port added, and
/// Torque spells `6[1]` as `6-1` there.
fn file_key(name: &str) -> String {
    name.split('.')
        .next()
        .unwrap_or("")
        .replace('[', "-")
        .replace(']', "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jobs_files_are_found_under_each_of_their_spellings() {
        let names = ["0.tg03630003.JB", "6-1.tg036.SC", "7[2].tg036.JB"];
        let files = MomsJobs(names.map(file_key).into());
        for (id, expected) in [
            ("0.tg036", true),
            ("6[1].tg036", true),
            ("7[2].tg036", true),
            ("6[10].tg036", false),
            ("6.tg036", false),
        ] {
            assert_eq!(files.include(&id.parse().unwrap()), expected, "{id}");
        }
    }
}
