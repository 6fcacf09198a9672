//! Jobs whose tasks the starter lets pass: those of observe mode, and those that ran before `setup`.
//!
//! They have records all the same, so that no later job is given the CPUs that the server shows for them.

use std::{os::unix::fs::MetadataExt, path::PathBuf};

use anyhow::Result;

use super::{Node, Record, allocation, state::Lock};
use crate::{
    machine,
    pbs::{Answer, Job, JobId, Mom},
    placement,
    sets::Slots,
    sys::{files, process::Identity, syslog},
};

/// Gives the job a ticket. Without one, the starter has to ask for the mode before each task.
pub fn let_pass(
    node: &Node,
    id: &JobId,
    user: &str,
    uid: Option<u32>,
    leader: Option<Identity>,
) -> Result<()> {
    let lock = Lock::take(node.deadline.at_most(node.settings.client_timeout))?;
    let record = Record {
        leader,
        ..Record::new(
            user,
            uid,
            &node.settings.node_name()?,
            &Slots::default(),
            false,
        )
    };
    // The off switch has to work with a full /run, where a ticket still fits.
    if let Err(error) = lock.write_record(id, &record) {
        syslog::warning(&format!("job {id}: {error:#}"));
    }
    node.mark_ready(&lock, id, &record)
}

/// Notes what a job holds, and logs what exact mode would have done with it.
pub fn observe(node: &Node, job: &Job) -> Result<()> {
    let host = job.exec_host.host(&node.settings.node_name()?)?;
    let machine = machine::this_machine()?;
    let map = node.slot_map(&machine, false)?;
    let record = Record {
        published: false,
        ..node.resident(&job.id)?.rebuilt_record(job, host, &map)?
    };
    Lock::take(node.deadline)?.write_record(&job.id, &record)?;

    let request = allocation::request(job, host, &node.settings);
    let placed = placement::place(&machine, &map, node.settings.policy(), &request, &[]);
    let layout = placed
        .map_err(|refusal| refusal.explain(&host.name, &machine, &map))?
        .layout;
    syslog::info(&format!(
        "job {}: observed for {} on slots {}: exact mode would give it cpus {} mems {}",
        job.id, job.user, host.slots, layout.cpus, layout.mems
    ));
    Ok(())
}

/// The jobs that the mom has files for and that we know nothing of.
pub fn running_before_setup(node: &Node) -> Result<Vec<Job>> {
    let directory = node.mom.jobs_directory();
    let mut paths: Vec<PathBuf> = files::names(&directory)?
        .iter()
        .map(|name| directory.join(name))
        .collect();
    // A one-node job has only its script for the first seconds.
    paths.retain(|path| {
        path.extension()
            .is_some_and(|kind| kind == "JB" || kind == "SC" && !path.with_extension("JB").exists())
    });
    paths.sort();
    let from_name = |path: &PathBuf| {
        let name = path.file_stem()?.to_str()?;
        let (number, server) = name.split_once('.').unwrap_or((name, ""));
        let number = number
            .split_once('-')
            .map_or(number.to_owned(), |(number, index)| {
                format!("{number}[{index}]")
            });
        let mut job = Job::new(
            format!("{number}.{server}")
                .trim_end_matches('.')
                .parse()
                .ok()?,
        );
        // The script is its user's.
        job.uid = path
            .with_extension("SC")
            .metadata()
            .ok()
            .map(|script| script.uid())
            .filter(|&uid| uid != 0);
        Some(job)
    };
    let mut jobs = Vec::new();
    for job in paths.iter().filter_map(|path| {
        Mom::read_job_file(&path.with_extension("JB")).or_else(|| from_name(path))
    }) {
        let resident = node.resident(&job.id)?;
        if resident.record.is_none() && !resident.is_ready() {
            jobs.push(job);
        }
    }
    Ok(jobs)
}

pub fn admit_running(node: &Node, jobs: &[Job]) -> Result<()> {
    if jobs.is_empty() {
        return Ok(());
    }
    let map = node.slot_map(&machine::this_machine()?, true)?;
    let node_name = node.settings.node_name()?;
    let unknown: Vec<_> = jobs
        .iter()
        .filter(|job| job.exec_host.0.is_empty())
        .map(|job| &job.id)
        .collect();
    let from_server = node.server().answers(&unknown).unwrap_or_default();
    let lock = Lock::take(node.deadline)?;
    for job in jobs {
        let resident = node.resident(&job.id)?;
        if resident.record.is_some() {
            continue;
        }
        let known = from_server
            .get(&job.id)
            .and_then(Answer::found)
            .unwrap_or(job);
        let mut record = match known.exec_host.host(&node_name) {
            Ok(host) => resident.rebuilt_record(known, host, &map)?,
            Err(_) => Record::new(&job.user, None, &node_name, &Slots::default(), false),
        };
        record.uid = job.uid;
        record.made_by_mom = resident.cpuset.is_some();
        lock.write_record(&job.id, &record)?;
        node.mark_ready(&lock, &job.id, &record)?;
    }
    Ok(())
}
