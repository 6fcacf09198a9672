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

const TORQUES_HOME: &str = "/var/spool/torque";
const OPENPBS_HOME: &str = "/var/spool/pbs";

#[derive(Clone, Debug)]
pub struct Mom {
    pub home: PathBuf,
    /// More than one only where moms share a home.
    daemons: OnceLock<Vec<Pid>>,
}

/// The jobs that the mom has any file for, or has listed.
pub struct MomsJobs(HashSet<String>);

impl Mom {
    pub fn at(home: PathBuf) -> Self {
        Self {
            home,
            daemons: OnceLock::new(),
        }
    }

    /// For a command that no mom has called.
    pub fn of(settings: &Settings) -> Self {
        if let Some(home) = &settings.pbs_home {
            return Self::at(home.clone());
        }
        let (torque, openpbs) = (Self::at(TORQUES_HOME.into()), Self::of_openpbs(settings));
        let is_named = || conf::path("PBS_HOME").is_some();
        // A site that has changed over often keeps the old home.
        let signs_of_use = |mom: &Self| {
            (
                mom.running_daemons().next().is_some(),
                mom.is_wired(),
                mom.is_openpbs() == is_named(),
            )
        };
        let is_openpbs = match (torque.private().exists(), openpbs.private().exists()) {
            (true, true) => signs_of_use(&openpbs) > signs_of_use(&torque),
            (true, false) => false,
            // The server's own host can have no mom.
            (false, has_mom) => has_mom || is_named(),
        };
        if is_openpbs { openpbs } else { torque }
    }

    pub fn of_openpbs(settings: &Settings) -> Self {
        let named = settings.pbs_home.clone().or_else(|| conf::path("PBS_HOME"));
        Self::at(named.unwrap_or_else(|| OPENPBS_HOME.into()))
    }

    /// The mom that called a hook with this path, `HOME/mom_priv/jobs/NAME.SC`.
    pub fn of_script(script: Option<&Path>) -> Option<Self> {
        let jobs = script?
            .parent()
            .filter(|jobs| jobs.is_absolute() && jobs.ends_with("mom_priv/jobs"))?;
        Some(Self::at(jobs.ancestors().nth(2)?.to_owned()))
    }

    /// Another usual home that has a mom's files, and could be taken for this one.
    pub fn other_home(&self) -> Option<PathBuf> {
        let homes = [
            TORQUES_HOME.into(),
            Self::of_openpbs(&Settings::default()).home,
        ];
        homes
            .into_iter()
            .find(|home| *home != self.home && home.join("mom_priv").exists())
    }

    /// Whether `setup` has given it our hooks.
    pub fn is_wired(&self) -> bool {
        ["cpusetctl-health", "hooks/cpusetctl.HK"]
            .iter()
            .any(|name| self.private().join(name).exists())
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
        let is_mom = |&pid: &Pid| {
            process::status_field(pid, "Name:").is_some_and(|name| name.contains("pbs_mom"))
        };
        self.daemons().iter().copied().filter(is_mom)
    }

    pub fn executable(&self) -> Option<PathBuf> {
        self.running_daemons().find_map(process::executable)
    }

    /// The fork of the daemon that this hook descends from. A first node's prologue is run by the
    /// fork that becomes the job; a sister's hooks are run by the daemon itself, and have none.
    pub fn calling_fork(&self, lineage: &[Process]) -> Option<Process> {
        let child = lineage
            .iter()
            .find(|process| self.is_daemon(process.parent))?;
        let program = process::executable(child.pid)?;
        (Some(program) == process::executable(child.parent)).then_some(*child)
    }

    /// `None` if there is no telling.
    pub fn job_files(&self) -> Option<MomsJobs> {
        let directory = self.jobs_directory();
        let names = files::names(&directory)
            .ok()
            .filter(|_| directory.is_dir())?;
        Some(MomsJobs(names.iter().map(|name| file_key(name)).collect()))
    }

    /// From its file, which takes root and a Torque from 4.5 on.
    pub fn job(&self, id: &JobId) -> Option<Job> {
        let directory = self.jobs_directory();
        let names = files::names(&directory).ok()?;
        let own = names
            .iter()
            .filter(|name| name.ends_with(".JB") && file_key(name) == file_key(id.sequence()));
        own.filter_map(|name| Self::read_job_file(&directory.join(name)))
            .find(|job| job.id == *id)
    }

    /// `None` for a file that is missing, half written, or binary as before Torque 4.5.
    pub fn read_job_file(path: &Path) -> Option<Job> {
        xml::read(text::decode(File::open(path).ok()?))
            .ok()?
            .jobs
            .pop()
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
