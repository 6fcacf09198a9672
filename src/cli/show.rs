//! `cpusetctl show`

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::{
    Call, Outcome,
    moms::AnyMom,
    output::{self, ALARM, Ink, cell},
    picture,
};
use crate::{
    audit::Kind,
    lifecycle::{
        Habits, Jobs, LocalJob, Phase,
        reconcile::inspect::{self, Inspection},
    },
    machine,
    pbs::{Answer, Flavor, JobId, Shown},
    problem::ErrorKind,
    sets::{Cpus, Mems, Slots},
    text,
};

#[derive(clap::Args)]
pub struct Args {
    /// Only this job; 113051 finds 113051.server
    #[arg(value_name = "JOBID")]
    job: Option<String>,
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
    processes: usize,
    /// The server's letter, where it tells.
    state: Option<String>,
    suspended: bool,
    #[serde(skip)]
    flavor: Flavor,
    verdict: &'static str,
    memory_limit: Option<u64>,
    memory_used: Option<u64>,
    memory_peak: Option<u64>,
    oom_kills: Option<u64>,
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
    let rows = shown_jobs
        .iter()
        .map(|local| row(local, &all, &inspection, name, mom.get().habits()))
        .collect::<Result<Vec<_>>>()?;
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
    )?;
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
            cell(&row.mems),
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
            "\tJOB\tUSER\tSLOTS\tPUBLISHED\tCPUS\tMEMS\tPROCS\tVERDICT",
            lines,
        )? + "\n"
            + &use_table(ink, &rows)?
    };
    let hierarchy = jobs
        .hierarchy
        .as_ref()
        .map_or("no cpuset controller".to_owned(), ToString::to_string);
    output::print(&format!("{name}: {hierarchy}\n\n{picture}\n{table}"))?;
    Ok(Outcome::Fine)
}

fn use_table(ink: Ink, rows: &[Row]) -> Result<String> {
    let size = |bytes: Option<u64>| bytes.map_or("unknown".to_owned(), text::size);
    let lines = rows.iter().enumerate().map(|(index, row)| {
        vec![
            picture::mark(ink, index),
            size(row.memory_used),
            size(row.memory_peak),
            row.memory_limit.map_or("none".to_owned(), text::size),
            row.oom_kills
                .map_or("unknown".to_owned(), |count| count.to_string()),
        ]
    });
    output::table("\tMEMORY\tPEAK\tLIMIT\tOOM KILLS", lines)
}

fn row(
    local: &LocalJob,
    all: &[LocalJob],
    inspection: &Inspection,
    node_name: &str,
    habits: Habits,
) -> Result<Row> {
    let answer = inspection.answers.get(&local.id);
    let job = answer.and_then(Answer::found);
    let record = local.record.as_ref();
    let host = record.map_or(node_name, |record| &record.host);
    let entry = job.and_then(|job| Some((job, job.exec_host.host(host).ok()?)));
    let (limits, memory) = (local.read_limits()?, local.read_memory_usage()?);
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
        processes: local.read_processes()?.len(),
        state: job.map(|job| job.state.to_string()),
        suspended: local.is_suspended(habits, answer, inspection.listing.as_ref(), all),
        flavor: job.map(|job| job.flavor).unwrap_or_default(),
        verdict,
        memory_limit: limits.memory.map(|limit| limit.bytes),
        memory_used: memory.used,
        memory_peak: memory.peak,
        oom_kills: memory.oom_kills,
    })
}
