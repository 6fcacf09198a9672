//! `cpusetctl show`

mod used;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use self::used::Used;
use super::{
    Call, Outcome,
    moms::AnyMom,
    output::{self, ALARM, Ink, cell, known},
    picture,
};
use crate::{
    audit::Kind,
    lifecycle::{
        Habits, Jobs, LocalJob, Phase, load,
        reconcile::inspect::{self, Inspection},
    },
    machine,
    pbs::{Answer, Flavor, JobId, Shown},
    problem::ErrorKind,
    sets::{Cpus, Gpus, Mems, Slots},
    store::Record,
};

#[derive(clap::Args)]
pub struct Args {
    /// Only this job; 113051 finds 113051.server
    #[arg(value_name = "JOBID")]
    job: Option<String>,
    /// Watch for a second, draw how busy each CPU is, and say what is wrong
    #[arg(long)]
    load: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    id: JobId,
    host: String,
    user: String,
    slots: Slots,
    published: Option<Cpus>,
    cpus: Cpus,
    mems: Mems,
    /// `None` where nobody has said which it has.
    gpus: Option<Gpus>,
    processes: usize,
    /// The server's letter, where it tells.
    state: Option<String>,
    suspended: bool,
    #[serde(skip)]
    flavor: Flavor,
    verdict: &'static str,
    #[serde(flatten)]
    used: Used,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let only: Option<JobId> = args.job.map(|id| id.parse()).transpose()?;
    only.iter().try_for_each(JobId::check_runs)?;
    let settings = &call.settings()?;
    let (jobs, mom) = (&Jobs::on_this_node(settings)?, AnyMom::detect(settings));

    let mut shown_jobs = match &only {
        Some(id) => vec![jobs.find(id)?.ok_or_else(|| {
            ErrorKind::Input.error(
                format!("job {id} is not on this node"),
                "run this on one of the hosts in its exec_host",
            )
        })?],
        None => jobs.all()?,
    };
    // The kernel's side is worth showing without the server's.
    let inspection = inspect::inspect(
        jobs,
        mom.get(),
        settings,
        &shown_jobs,
        only.is_none(),
        settings.start_deadline(),
    )
    .unwrap_or_default();
    // A job that began without us has left no trace here.
    for finding in inspection
        .audit
        .findings
        .iter()
        .filter(|finding| finding.kind == Kind::Unconfined)
    {
        if shown_jobs.iter().all(|local| local.id != finding.job) {
            shown_jobs.push(jobs.get(&finding.job)?);
        }
    }
    shown_jobs.sort_by_cached_key(|local| local.id.sort_key());
    let name = &jobs.host;
    let all = jobs.all()?;
    let mut rows = shown_jobs
        .iter()
        .map(|local| row(jobs, local, &all, &inspection, mom.get().habits()))
        .collect::<Result<Vec<_>>>()?;
    let load = args.load.then(|| load::watch(&shown_jobs)).transpose()?;
    if let Some(load) = &load {
        let machine = machine::this_machine()?;
        for ((row, local), &of_job) in rows.iter_mut().zip(&shown_jobs).zip(&load.jobs) {
            let count = local
                .record
                .as_ref()
                .map_or(row.cpus.len(), Record::cpu_count);
            let remarks = match row.suspended || row.cpus.is_empty() {
                true => Vec::new(),
                false => load::remarks(
                    &machine,
                    &load.cpus,
                    of_job,
                    (&row.cpus, count),
                    &row.used.memory_by_node,
                ),
            };
            row.used.add_load(of_job, remarks);
        }
    }
    if args.json {
        output::json(&json!({ "jobs": rows }))?;
        return Ok(Outcome::Fine);
    }

    let ink = Ink::for_stdout();
    let none = Cpus::default();
    let held: Vec<_> = rows
        .iter()
        .map(|row| if row.suspended { &none } else { &row.cpus })
        .collect();
    let others = if only.is_some() {
        jobs.held_cpus()?
    } else {
        Cpus::default()
    };
    let picture = picture::draw(
        ink,
        &machine::this_machine()?,
        &held,
        &others.union(&settings.reserved),
        load.as_ref().map(|load| &load.cpus),
    )?;
    let has_gpus = rows.iter().any(|row| row.gpus > Some(Gpus::default()));
    let gpus_of = |row: &Row| match has_gpus {
        true => format!("\t{}", known(row.gpus.as_ref(), cell)),
        false => String::new(),
    };
    let lines = rows.iter().enumerate().map(|(index, row)| {
        let published = cell(&row.published.clone().unwrap_or_default());
        let verdict = ink.paint(
            if matches!(row.verdict, "ok" | "unchecked") {
                ""
            } else {
                ALARM
            },
            row.verdict,
        );
        vec![
            picture::mark(ink, index),
            cell(&row.id),
            cell(&row.user),
            // OpenPBS's numbers are no cores.
            if row.flavor == Flavor::OpenPbs {
                cell(&"")
            } else {
                cell(&row.slots)
            },
            published,
            cell(&row.cpus),
            cell(&row.mems) + &gpus_of(row),
            cell(&row.processes),
            if row.suspended {
                format!("{verdict}, suspended")
            } else {
                verdict
            },
        ]
    });
    let table = if rows.is_empty() {
        "no jobs\n".to_owned()
    } else {
        output::table(
            &format!(
                "\tJOB\tUSER\tSLOTS\tPUBLISHED\tCPUS\tMEMS{}\tPROCS\tVERDICT",
                if has_gpus { "\tGPUS" } else { "" }
            ),
            lines,
        )? + "\n"
            + &used::table(ink, rows.iter().map(|row| (&row.id, &row.used)))?
    };
    let hierarchy = jobs
        .hierarchy
        .as_ref()
        .map_or("no cpuset controller".to_owned(), ToString::to_string);
    output::print(&format!("{name}: {hierarchy}\n\n{picture}\n{table}"))?;
    Ok(Outcome::Fine)
}

fn row(
    jobs: &Jobs,
    local: &LocalJob,
    all: &[LocalJob],
    inspection: &Inspection,

    habits: Habits,
) -> Result<Row> {
    let answer = inspection.answers.get(&local.id);
    let job = answer.and_then(Answer::found);
    let record = local.record.as_ref();
    let host = record.map_or(&jobs.host, |record| &record.host);
    let entry = job.and_then(|job| Some((job, job.exec_host.host(host).ok()?)));
    let limits = local.read_limits()?;
    let shown = entry.map(|(job, host)| job.shown_on(host));
    let verdict = match inspection
        .audit
        .findings
        .iter()
        .find(|finding| finding.job == local.id || finding.other.as_ref() == Some(&local.id))
    {
        Some(finding) => finding.kind.name(),
        None if local.phase() == Phase::Stuck => "stuck",
        None if local.cgroup.is_none() => "unconfined",
        None if inspection.audit.checked.contains(&local.id) => "ok",
        None => "unchecked",
    };
    Ok(Row {
        id: local.id.clone(),
        host: host.to_owned(),
        user: record
            .map(|record| record.user.clone())
            .or(job.map(|job| job.user.to_string()))
            .unwrap_or_default(),
        slots: entry
            .map(|(_, host)| host.slots.clone())
            .or(record.map(|record| record.slots.clone()))
            .unwrap_or_default(),
        published: if let Some(Shown::Published { cpus, .. }) = shown {
            Some(cpus)
        } else {
            None
        },
        cpus: limits.cpus,
        mems: limits.mems,
        gpus: jobs
            .open_gpus(local)?
            .or(record.and_then(|record| record.gpus.clone())),
        processes: local.read_processes()?.len(),
        state: job.map(|job| job.state.to_string()),
        suspended: local.is_suspended(habits, answer, inspection.listing.as_ref(), all),
        flavor: job.map(|job| job.flavor).unwrap_or_default(),
        verdict,
        used: Used::read(local, limits.memory)?,
    })
}
