//! Turns one record of an accounting log into a run.

use anyhow::{Context, Result, ensure};
use compact_str::CompactString;
use cpusetctl_pbs::{Attributes, Flavor, Job, Shown, asked::L_REQUEST, ending, parse_size};

use super::{Ending, Line, VERSION};
use crate::saved::{AccountingRecord, Event};

const WALLTIME: &str = "resources_used.walltime";

/// Reads an `E` record, or the `R` record of a run that OpenPBS requeued. Returns `None` for a job
/// that never ran, such as an array's parent. `has_newline` says that the line ended with one.
pub fn run_of(record: &AccountingRecord, has_newline: bool) -> Result<Option<Line>> {
    let attributes = record.attributes(wants);
    let ended = value(&attributes, "end", |text| text.parse().ok())?
        .context("it has no end, and may be cut short")?;
    if attributes.get("exec_host").is_empty() {
        return Ok(None);
    }
    let has_figures = attributes.under("resources_used.").next().is_some();
    let mut run = Line {
        ended,
        ..read(record, attributes)?
    };
    if record.event() == Event::Requeued {
        run.ending = Some(Ending::Requeued);
    }
    ensure!(
        !is_cut(record, &run, has_figures, has_newline),
        "it is cut short"
    );
    Ok(Some(run))
}

/// Whether the record has lost its end, as can happen when it is pasted. A number that is cut is
/// still a number, so only the record's last field can show that.
fn is_cut(record: &AccountingRecord, run: &Line, has_figures: bool, has_newline: bool) -> bool {
    let (name, value) = record.last_field();
    let plain_number = value.parse::<u64>().ok();
    let elapsed = run.ended.checked_sub(run.started.unwrap_or(0));
    match (name, plain_number) {
        // OpenPBS ends each record with this field.
        ("run_count", _) => false,
        // Torque ends a record with the mom's figures, in any order. The walltime is always one.
        _ if run.walltime.is_none() && (has_figures || !has_newline) => true,
        ("end", _) => elapsed.is_none(),
        // A mom writes its memory in `kb`.
        ("resources_used.mem", _) => !value.ends_with('b'),
        ("resources_used.cput", Some(_)) => !has_newline,
        // Torque 5 writes plain seconds. But `01`, in a run of an hour or more, is cut from `01:58:00`.
        (WALLTIME, Some(number)) => {
            !has_newline || value.len() > 1 && elapsed >= Some(number.saturating_mul(3600))
        }
        _ => false,
    }
}

/// Reads an `S` record. The run has no end and no figures.
pub fn start_of(record: &AccountingRecord) -> Result<Line> {
    let attributes = record.attributes(wants);
    ensure!(
        attributes.has("exec_host"),
        "it has no exec_host, and may be cut short"
    );
    read(record, attributes)
}

/// Reads a record that changes a run's allocation. The run has no end.
pub fn phase_of(record: &AccountingRecord) -> Result<Line> {
    let attributes = record.attributes(wants);
    ensure!(
        attributes.has("exec_vnode"),
        "it has no exec_vnode, and may be cut short"
    );
    read(record, attributes)
}

pub(super) fn wants(name: &str) -> bool {
    Job::wants(name)
        || name.starts_with("resources_used.")
        || matches!(
            name,
            "jobname" | "group" | "start" | "end" | "Exit_status" | "Resource_List.walltime"
        )
}

fn read(record: &AccountingRecord, attributes: Attributes) -> Result<Line> {
    let started = value(&attributes, "start", |text| text.parse().ok())?;
    Ok(Line {
        started: started.filter(|&start| start > 0),
        ..servers_line(attributes, |attributes| record.job(attributes))?
    })
}

/// The server's line of a run, without its times. The attributes are those of a record or of `qstat`,
/// which have other names for a few things. `read_job` turns them into a job.
pub(super) fn servers_line(
    attributes: Attributes,
    read_job: impl FnOnce(Attributes) -> Result<Job>,
) -> Result<Line> {
    let text = |names: &[&str]| {
        let mut values = names.iter().map(|name| attributes.get(name));
        values
            .find(|text| !text.is_empty())
            .map(CompactString::from)
    };
    let is_at_walltime = ending::is_at_walltime(
        attributes.get(WALLTIME),
        attributes.get("Resource_List.walltime"),
    );
    let mut run = Line {
        version: VERSION,
        name: text(&["jobname", "Job_Name"]),
        group: text(&["group", "egroup"]),
        queue: text(&["queue"]),
        exit_status: text(&["Exit_status", "exit_status"]).and_then(|text| text.parse().ok()),
        walltime: value(&attributes, WALLTIME, seconds)?,
        cpu_seconds: value(&attributes, "resources_used.cput", seconds)?,
        // A mom reports 0 for a job that has ended before the mom's first poll.
        memory_peak: value(&attributes, "resources_used.mem", |text| {
            parse_size(text).ok()
        })?
        .filter(|&bytes| bytes > 0),
        request: request(&attributes),
        from_server: true,
        cpu_count_is_at_least: (attributes.get("Resource_List.place").split(':'))
            .any(|word| word.starts_with("excl")),
        ..Line::default()
    };
    let was_killed = ["resources_used.diag_messages", "comment"]
        .iter()
        .any(|name| attributes.get(name).contains(ending::KILLED_FOR_MEMORY));
    let job = read_job(attributes)?;
    run.user = Some(job.user.as_str().into()).filter(|_| !job.user.is_empty());
    // OpenPBS's mom has a status of its own for a job that is out of time.
    let is_at_walltime = is_at_walltime && job.flavor == Flavor::Torque;
    run.ending =
        (run.exit_status).map(|status| ending::of_status(status, job.flavor, is_at_walltime));
    run.ending = was_killed.then_some(Ending::OutOfMemory).or(run.ending);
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

/// All that the job asked for, such as `mem=1gb,nodes=2:ppn=4`.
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

/// Parses a field. A field that is absent is `None`, and a field that doesn't parse is an error.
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

/// Parses `01:58:00`, or plain seconds as Torque 5 writes them. `01:58` is refused, because it can
/// only be the end of a line that was cut.
fn seconds(text: &str) -> Option<f64> {
    let add = |sum: f64, part: &str| Some(sum * 60.0 + f64::from(part.parse::<u32>().ok()?));
    text.split(':')
        .try_fold(0.0, add)
        .filter(|_| match text.split_once(':') {
            Some((_, rest)) => rest.len() == "58:00".len(),
            None => true,
        })
}
