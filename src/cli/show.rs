//! `cpusetctl show`

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::{
    Call, Outcome,
    output::{self, ALARM, Ink, cell},
    picture,
};
use crate::{
    audit::Kind,
    machine,
    node::{
        Node, Resident,
        inspect::{self, Inspection},
    },
    pbs::{Answer, JobId, Shown},
    problem::Blame,
    sets::{Cpus, Mems, Slots},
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
    is_openpbs: bool,
    verdict: &'static str,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let only: Option<JobId> = args.job.map(|id| id.parse()).transpose()?;
    only.iter().try_for_each(JobId::check_runs)?;
    let node = Node::open(call.settings()?);
    let mut residents = match &only {
        Some(id) => vec![node.find(id)?.ok_or_else(|| {
            Blame::Input.error(
                format!("job {id} is not on this node"),
                "run this on one of the hosts in its exec_host",
            )
        })?],
        None => node.residents()?,
    };
    // The kernel's side is worth showing without the server's.
    let inspection = inspect::inspect(&node, &residents, only.is_none()).unwrap_or_default();
    // A job that began without us has left no trace here.
    for finding in inspection
        .audit
        .findings
        .iter()
        .filter(|finding| finding.kind == Kind::Unconfined)
    {
        if residents.iter().all(|resident| resident.id != finding.job) {
            residents.push(node.resident(&finding.job)?);
        }
    }
    residents.sort_by_cached_key(|resident| resident.id.sort_key());
    let name = node.settings.node_name()?;
    let all = node.residents()?;
    let rows = residents
        .iter()
        .map(|resident| row(resident, &all, &inspection, &name))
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
        node.held_cpus()?
    } else {
        Cpus::default()
    };
    let picture = picture::draw(
        ink,
        &machine::this_machine()?,
        &held,
        &others.union(&node.settings.reserved),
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
            if row.is_openpbs {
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
        )?
    };
    let hierarchy = node
        .hierarchy
        .as_ref()
        .map_or("no cpuset controller".to_owned(), ToString::to_string);
    output::print(&format!("{name}: {hierarchy}\n\n{picture}\n{table}"))?;
    Ok(Outcome::Fine)
}

fn row(
    resident: &Resident,
    all: &[Resident],
    inspection: &Inspection,
    node_name: &str,
) -> Result<Row> {
    let answer = inspection.answers.get(&resident.id);
    let job = answer.and_then(Answer::found);
    let record = resident.record.as_ref();
    let host = record.map_or(node_name, |record| &record.host);
    let entry = job.and_then(|job| Some((job, job.exec_host.host(host).ok()?)));
    let extent = resident
        .cpuset
        .as_ref()
        .map(|cpuset| cpuset.effective())
        .transpose()?
        .unwrap_or_default();
    let shown = entry.map(|(job, host)| job.shown_on(host));
    let verdict =
        match inspection.audit.findings.iter().find(|finding| {
            finding.job == resident.id || finding.other.as_ref() == Some(&resident.id)
        }) {
            Some(finding) => finding.kind.name(),
            None if resident.is_stuck() => "stuck",
            None if resident.cpuset.is_none() => "unconfined",
            None if inspection.audit.checked.contains(&resident.id) => "ok",
            None => "unchecked",
        };
    Ok(Row {
        id: resident.id.clone(),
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
        cpus: extent.cpus,
        mems: extent.mems,
        processes: resident.processes()?.len(),
        state: job.map(|job| job.state.to_string()),
        suspended: resident.is_suspended(answer, inspection.here.as_ref(), all),
        is_openpbs: job.is_some_and(|job| job.is_openpbs),
        verdict,
    })
}
