//! Reads a mom's home directory, which shows the mom's pid and the jobs that the mom has. Only what
//! is the same for Torque and OpenPBS is here.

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
    /// The pids in the moms' lock files. There are several only if moms share a home.
    daemons: OnceLock<Vec<Pid>>,
}

/// The jobs that the mom has. They are known from the mom's files, or from a list that the mom has
/// passed to its hook.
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

    /// Whether a mom's lock file names this pid.
    pub fn is_daemon(&self, pid: Pid) -> bool {
        self.daemons().contains(&pid)
    }

    /// The pids of the moms that are really running. A lock file stays when its mom dies, and
    /// another program can have the pid by now.
    pub fn running_daemons(&self) -> impl Iterator<Item = Pid> + '_ {
        let is_mom = |&pid: &Pid| process::name(pid).is_some_and(|name| name.contains("pbs_mom"));
        self.daemons().iter().copied().filter(is_mom)
    }

    /// The mom's child process through which we were called. That is this process or one of its
    /// ancestors.
    pub fn calling_child(&self) -> Option<Process> {
        process::lineage(process::own_pid()).find(|process| self.is_daemon(process.parent))
    }

    /// The path of the running mom's program.
    pub fn executable(&self) -> Option<PathBuf> {
        self.running_daemons().find_map(process::executable)
    }

    /// The jobs that the mom has any file for. `None` if the mom's directory of jobs can't be read.
    pub fn job_files(&self) -> Option<MomsJobs> {
        let directory = self.jobs_directory();
        let names = files::names(&directory)
            .ok()
            .filter(|_| directory.is_dir())?;
        Some(MomsJobs(names.iter().map(|name| file_key(name)).collect()))
    }

    /// The `.JB` files in which the mom describes the job. Files are matched by the job's number
    /// alone, so the files of another server's job can be among them.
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

    /// Whether this file in the mom's directory of jobs is of one of these jobs.
    pub(crate) fn own(&self, file: &std::path::Path) -> bool {
        let name = file.file_name().unwrap_or_default();
        self.0.contains(&file_key(&name.to_string_lossy()))
    }
}

/// The part of a file's name that identifies the job. Only the job's number is reliable, because a
/// mom can cut the server's name short or add its port. Torque spells `6[1]` as `6-1` in file
/// names.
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
