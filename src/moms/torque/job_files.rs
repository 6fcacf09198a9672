//! The mom's own copies of its jobs, in `mom_priv/jobs`. Only root can read them.

use std::{fs::File, os::unix::fs::MetadataExt, path::Path};

use anyhow::Result;

use crate::{
    pbs::{Job, JobId, MomHome, xml},
    sys::files,
};

/// `None` for a `.JB` file that is missing, half written, or binary as before Torque 4.5.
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

/// Of a job whose file can't be read, only the id and the uid are known.
pub fn all(mom: &MomHome) -> Result<Vec<Job>> {
    let directory = mom.jobs_directory();
    let mut names = files::names(&directory)?;
    names.sort();
    let mut jobs = Vec::new();
    for name in names {
        let description = directory.join(&name).with_extension("JB");
        // A one-node job has only its script for the first seconds.
        if name.ends_with(".JB") || name.ends_with(".SC") && !description.exists() {
            jobs.extend(read(&description).or_else(|| from_name(&description)));
        }
    }
    Ok(jobs)
}

/// `6[1].server` has the files `6-1.server.JB` and `6-1.server.SC`.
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
