//! A run, from the `E` record of an accounting log, or the `R` record of a run that OpenPBS requeued.

use anyhow::{Context, Result, ensure};

use super::{Run, VERSION};
use crate::{
    pbs::{Attributes, Job, Shown, asked::L_REQUEST, parse_size},
    saved::AccountingRecord,
};

/// `None` for a job that never ran, such as an array's parent.
pub fn run_of(record: &AccountingRecord) -> Result<Option<Run>> {
    let attributes = record.attributes(wants);
    let ended = value(&attributes, "end", |text| text.parse().ok())?
        .context("it has no end, and may be cut short")?;
    if attributes.get("exec_host").is_empty() {
        return Ok(None);
    }
    read(record, attributes).map(|run| Some(Run { ended, ..run }))
}

/// What a record that changes a run's allocation tells of that run. It has no end.
pub fn phase_of(record: &AccountingRecord) -> Result<Run> {
    let attributes = record.attributes(wants);
    ensure!(
        attributes.has("exec_vnode"),
        "it has no exec_vnode, and may be cut short"
    );
    read(record, attributes)
}

fn wants(name: &str) -> bool {
    Job::wants(name)
        || name.starts_with("resources_used.")
        || matches!(name, "jobname" | "start" | "end")
}

fn read(record: &AccountingRecord, attributes: Attributes) -> Result<Run> {
    let text = |name| Some(attributes.get(name)).filter(|text| !text.is_empty());
    let mut run = Run {
        version: VERSION,
        user: record.user().map(Into::into),
        name: text("jobname").map(Into::into),
        queue: text("queue").map(Into::into),
        started: value(&attributes, "start", |text| text.parse().ok())?.filter(|&start| start > 0),
        walltime: value(&attributes, "resources_used.walltime", seconds)?,
        cpu_seconds: value(&attributes, "resources_used.cput", seconds)?,
        // A mom says 0 of a job that has ended before its first poll.
        memory_peak: value(&attributes, "resources_used.mem", |text| {
            parse_size(text).ok()
        })?
        .filter(|&bytes| bytes > 0),
        request: request(&attributes),
        from_server: true,
        ..Run::default()
    };
    let job = record.job(attributes)?;
    let hosts = &job.exec_host.0;
    let names: Vec<_> = hosts.iter().map(|host| host.name.as_str()).collect();
    (run.id, run.host) = (job.id.as_str().into(), names.join("+").into());
    run.cpu_count = u32::try_from(job.vnode_cpus.unwrap_or(job.exec_host.total_slots())).ok();
    run.memory_request = job.memory_in_all();
    if let [host] = &hosts[..] {
        run.gpus = job.gpus_on(host);
    }
    match &job.shown()[..] {
        [Shown::Published { cpus, mems }] => {
            (run.cpus, run.mems) = (Some(cpus.clone()), mems.clone())
        }
        [Shown::Literal(_)] => run.slots = Some(hosts[0].slots.clone()),
        _ => {}
    }
    Ok(run)
}

fn request(attributes: &Attributes) -> Option<String> {
    let mut parts: Vec<_> = attributes
        .under("Resource_List.")
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    parts.sort();
    parts.extend(
        attributes
            .has(L_REQUEST)
            .then(|| attributes.get(L_REQUEST).into()),
    );
    (!parts.is_empty()).then(|| parts.join(","))
}

fn value<T>(
    attributes: &Attributes,
    name: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>> {
    let text = attributes.get(name);
    let parsed = attributes
        .has(name)
        .then(|| parse(text).with_context(|| format!("bad {name} \"{text:.40}\"")));
    parsed.transpose()
}

/// `01:58:00`; or plain seconds, as Torque 5 writes them. `01:58` is the end of a line that is cut.
fn seconds(text: &str) -> Option<f64> {
    let add = |sum: f64, part: &str| Some(sum * 60.0 + f64::from(part.parse::<u32>().ok()?));
    text.split(':')
        .try_fold(0.0, add)
        .filter(|_| match text.split_once(':') {
            Some((_, rest)) => rest.len() == "58:00".len(),
            None => true,
        })
}
