//! pbs_mom's home directory, and its place among our ancestors.

use std::{
    collections::HashSet,
    fs::File,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use super::{Job, JobId, conf, xml};
use crate::{
    settings::Settings,
    sys::{
        files,
        process::{self, Pid, Process},
    },
    text,
};

const USUAL_HOMES: [&str; 2] = ["/var/spool/torque", "/var/spool/pbs"];

#[derive(Clone, Debug)]
pub struct Mom {
    pub home: PathBuf,
    /// More than one only where moms share a home.
    daemons: OnceLock<Vec<Pid>>,
}

/// The jobs that the mom has any file for.
pub struct JobFiles(HashSet<String>);

impl Mom {
    pub fn at(home: PathBuf) -> Self {
        Self { home, daemons: OnceLock::new() }
    }

    pub fn of(settings: &Settings) -> Self {
        let has_mom = |home: &PathBuf| home.join("mom_priv").exists();
        let [torques, openpbs] = USUAL_HOMES.map(PathBuf::from);
        let home =
            settings.pbs_home.clone().or_else(|| Some(torques.clone()).filter(has_mom)).or_else(|| {
                let named = conf::path("PBS_HOME");
                // The server's own host can have no mom.
                named.clone().into_iter().chain([openpbs]).find(has_mom).or(named)
            });
        Self::at(home.unwrap_or(torques))
    }

    /// The mom that called a hook with this path, `HOME/mom_priv/jobs/NAME.SC`.
    pub fn of_script(script: Option<&Path>, settings: &Settings) -> Self {
        let jobs = script
            .and_then(Path::parent)
            .filter(|jobs| jobs.is_absolute() && jobs.ends_with("mom_priv/jobs"));
        jobs.and_then(|jobs| jobs.ancestors().nth(2))
            .map_or_else(|| Self::of(settings), |home| Self::at(home.to_owned()))
    }

    pub fn is_openpbs(&self) -> bool {
        self.home.join("pbs_version").exists()
            || self.private().join("hooks/tmp").exists()
            || conf::path("PBS_HOME").as_ref() == Some(&self.home)
    }

    pub fn private(&self) -> PathBuf {
        self.home.join("mom_priv")
    }

    pub fn jobs_directory(&self) -> PathBuf {
        self.private().join("jobs")
    }

    fn daemons(&self) -> &[Pid] {
        self.daemons.get_or_init(|| {
            let private = self.private();
            let is_lock = |name: &&String| name.starts_with("mom") && name.ends_with(".lock");
            let pid_in = |name: &String| {
                files::read(&private.join(name)).ok()??.trim_matches(['\0', '\n', ' ']).parse().ok()
            };
            let names = files::names(&private).unwrap_or_default();
            names.iter().filter(is_lock).filter_map(pid_in).filter(|&pid| pid > 0).collect()
        })
    }

    pub fn is_daemon(&self, pid: Pid) -> bool {
        self.daemons().contains(&pid)
    }

    /// A lock file outlives its daemon, and its pid can have passed to another program.
    pub fn running_daemons(&self) -> impl Iterator<Item = Pid> + '_ {
        let is_mom =
            |&pid: &Pid| process::status_field(pid, "Name:").is_some_and(|name| name.contains("pbs_mom"));
        self.daemons().iter().copied().filter(is_mom)
    }

    pub fn executable(&self) -> Option<PathBuf> {
        self.running_daemons().find_map(process::executable)
    }

    /// The fork of the daemon that this hook descends from. A first node's prologue is run by the
    /// fork that becomes the job; a sister's hooks are run by the daemon itself, and have none.
    pub fn calling_fork(&self, lineage: &[Process]) -> Option<Process> {
        let child = lineage.iter().find(|process| self.is_daemon(process.parent))?;
        let program = process::executable(child.pid)?;
        (Some(program) == process::executable(child.parent)).then_some(*child)
    }

    /// `None` if there is no telling.
    pub fn job_files(&self) -> Option<JobFiles> {
        let directory = self.jobs_directory();
        let names = files::names(&directory).ok().filter(|_| directory.is_dir())?;
        Some(JobFiles(names.iter().map(|name| file_key(name)).collect()))
    }

    /// `None` for a file that is missing, half written, or binary as before Torque 4.5.
    pub fn read_job_file(path: &Path) -> Option<Job> {
        xml::read(text::decode(File::open(path).ok()?)).ok()?.jobs.pop()
    }
}

impl JobFiles {
    pub fn include(&self, id: &JobId) -> bool {
        self.0.contains(&file_key(id.sequence()))
    }
}

/// Only the number is reliable: a file's name can be cut short or have the mom's port added, and
/// Torque spells `6[1]` as `6-1` there.
fn file_key(name: &str) -> String {
    name.split('.').next().unwrap_or("").replace('[', "-").replace(']', "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jobs_files_are_found_under_each_of_their_spellings() {
        let names = ["0.tg03630003.JB", "6-1.tg036.SC", "7[2].tg036.JB"];
        let files = JobFiles(names.map(file_key).into());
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
