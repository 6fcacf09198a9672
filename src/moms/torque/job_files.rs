//! Reads the mom's own descriptions of its jobs, the `.JB` files in `mom_priv/jobs`. Only root can
//! read them.

use std::{fs::File, os::unix::fs::MetadataExt, path::Path};

use anyhow::Result;
use cpusetctl_linux::sys::files;
use cpusetctl_pbs::{Job, JobId, MomHome, xml};

/// Returns `None` if the file is missing, half written, or binary. Torque wrote binary files before
/// 4.5.
pub fn read(path: &Path) -> Option<Job> {
    xml::read(File::open(path).ok()?).ok()?.jobs.pop()
}

pub fn find(mom: &MomHome, id: &JobId) -> Option<Job> {
    let paths = mom.files_describing(id);
    paths
        .iter()
        .filter_map(|path| read(path))
        .find(|job| job.id == *id)
}

/// Lists all the mom's jobs. If a job's `.JB` file can't be read, only the job's id and uid are
/// filled in.
pub fn all(mom: &MomHome) -> Result<Vec<Job>> {
    let directory = mom.jobs_directory();
    let mut names = files::names(&directory)?;
    names.sort();
    let mut jobs = Vec::new();
    for name in names {
        let description = directory.join(&name).with_extension("JB");
        // For its first seconds, a one-node job has its script (`.SC`) but no `.JB` file.
        if name.ends_with(".JB") || name.ends_with(".SC") && !description.exists() {
            jobs.extend(read(&description).or_else(|| from_name(&description)));
        }
    }
    Ok(jobs)
}

/// Works out a job's id from the name of its file. For example, the job `6[1].server` has the files
/// `6-1.server.JB` and `6-1.server.SC`.
fn from_name(path: &Path) -> Option<Job> {
    let name = path.file_stem()?.to_str()?;
    let (sequence, server) = name.split_once('.').unwrap_or((name, ""));
    let id = match sequence.split_once('-') {
        Some((number, index)) => format!("{number}[{index}].{server}"),
        None => format!("{sequence}.{server}"),
    };
    let mut job = Job::new(id.trim_end_matches('.').parse().ok()?);
    // The script belongs to the job's user.
    let script = path.with_extension("SC").metadata().ok();
    job.uid = script.map(|script| script.uid()).filter(|&uid| uid != 0);
    Some(job)
}
