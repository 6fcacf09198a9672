//! The part of `show` that is about this node.

use std::path::PathBuf;

use anyhow::Result;
use cpusetctl_inspect::audit::Kind;
use cpusetctl_linux::{
    machine::Machine,
    sets::{Cpus, Gpus, Mems, Slots},
};
use cpusetctl_moms::{PbsNode, described, lookups::JobProcesses};
use cpusetctl_node::{LocalJob, MomBehaviour, Phase, store::Record};
use cpusetctl_pbs::{Answer, JobId, Shown};
use serde::Serialize;

use super::{
    status::Status,
    used::{self, Used},
};
use crate::{
    cli::{
        output::{self, ALARM, Ink, cell, known},
        picture,
        show::{
            load::{self, Load},
            pinning::{self, Member},
        },
    },
    reconcile::inspect::Inspection,
};

#[derive(Serialize)]
pub struct Row {
    pub id: JobId,
    host: String,
    /// `None` for another user's job, unless the server shows that job to the caller.
    user: Option<String>,
    slots: Slots,
    published: Option<Cpus>,
    cpus: Cpus,
    mems: Mems,
    /// The job's cgroup, as `/proc/PID/cgroup` names it. `None` for a job without a cpuset.
    cgroup: Option<PathBuf>,
    /// `None` if neither the kernel nor the job's record says which GPUs the job has.
    gpus: Option<Gpus>,
    /// The UUIDs of the GPUs that the job was given, in the order of their numbers.
    gpu_uuids: Option<Vec<String>>,
    /// `None` for another user's job, and for a job without a cpuset.
    processes: Option<usize>,
    /// The server's letter for the job's state, if the server has answered.
    state: Option<String>,
    suspended: bool,
    /// The numbers in OpenPBS's `exec_host` aren't CPU numbers, so the table leaves them out.
    #[serde(skip)]
    has_slots: bool,
    verdict: &'static str,
    status: Status,
    source: &'static str,
    /// The job's CPUs that the settings have reserved since the job started.
    on_reserved: Cpus,
    /// The job's processes. They are listed only for a job that was named on the command line.
    #[serde(flatten)]
    pinning: Option<Pinning>,
    #[serde(flatten)]
    used: Used,
}

#[derive(Serialize)]
struct Pinning {
    members: Vec<Member>,
    crowding: Option<String>,
}

impl Row {
    pub fn add_pinning(&mut self, job: &LocalJob) -> Result<()> {
        if self.used.hidden {
            return Ok(());
        }
        let members = pinning::members(job)?;
        let crowding = pinning::crowding(&members, &self.cpus);
        self.pinning = Some(Pinning { members, crowding });
        Ok(())
    }

    /// `index` is the job's position among the jobs that were watched.
    pub fn add_load(&mut self, job: &LocalJob, machine: &Machine, load: &Load, index: usize) {
        if self.used.hidden {
            return;
        }
        let count = job
            .record
            .as_ref()
            .map_or(self.cpus.len(), Record::cpu_count);
        let remarks = match self.status != Status::Running || self.cpus.is_empty() {
            true => Vec::new(),
            false => load::remarks(
                machine,
                &load.cpus,
                load.jobs[index],
                (&self.cpus, count),
                &self.used.memory_by_node,
            ),
        };
        self.used.add_load(load.jobs[index], remarks);
    }
}

pub fn tables(ink: Ink, rows: &[Row]) -> Result<String> {
    if rows.is_empty() {
        return Ok("no jobs\n".to_owned());
    }
    let has_gpus = rows.iter().any(|row| row.gpus > Some(Gpus::default()));
    let gpus_of = |row: &Row| match has_gpus {
        true => format!("\t{}", known(row.gpus.as_ref(), cell)),
        false => String::new(),
    };
    let slots_of = |row: &Row| match row.has_slots {
        true => format!("\t{}", cell(&row.slots)),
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
            cell(&row.user.as_deref().unwrap_or("")) + &slots_of(row),
            published,
            cell(&row.cpus),
            cell(&row.mems) + &gpus_of(row),
            row.processes.map_or(cell(&""), |count| cell(&count)),
            match row.status {
                Status::Running => verdict,
                status => format!("{verdict}, {}", status.name()),
            },
        ]
    });
    let header = format!(
        "\tJOB\tUSER{}\tPUBLISHED\tCPUS\tMEMS{}\tPROCS\tVERDICT",
        if rows[0].has_slots { "\tSLOTS" } else { "" },
        if has_gpus { "\tGPUS" } else { "" }
    );
    let used = used::table(ink, rows.iter().map(|row| (&row.id, &row.used)))?;
    let gap = if used.is_empty() { "" } else { "\n" };
    Ok(format!(
        "{}{gap}{used}{}",
        output::table(&header, lines)?,
        details(ink, rows)?
    ))
}

/// The text below the tables: the processes of the named jobs, and any warnings.
fn details(ink: Ink, rows: &[Row]) -> Result<String> {
    let (mut members, mut remarks) = (Vec::new(), String::new());
    for (
        index,
        Row {
            id,
            on_reserved,
            pinning,
            gpu_uuids,
            ..
        },
    ) in rows.iter().enumerate()
    {
        if !on_reserved.is_empty() {
            remarks +=
                &format!("job {id}: it stays on the reserved CPUs {on_reserved} until it ends\n");
        }
        let Some(pinning) = pinning else { continue };
        if let Some(uuids) = gpu_uuids {
            remarks += &format!("job {id}: its GPUs are {}\n", uuids.join(", "));
        }
        remarks.extend(
            pinning
                .crowding
                .iter()
                .map(|words| format!("job {id}: {words}\n")),
        );
        members.extend(pinning.members.iter().map(|member| {
            vec![
                picture::mark(ink, index),
                cell(&member.pid),
                cell(&member.threads),
                cell(&member.affinity),
                cell(&member.name),
            ]
        }));
    }
    let table = match members.is_empty() {
        true => String::new(),
        false => output::table("\tPID\tTHREADS\tAFFINITY\tNAME", members)?,
    };
    let parts = [table, remarks].into_iter().filter(|part| !part.is_empty());
    Ok(parts.map(|part| format!("\n{part}")).collect())
}

pub fn row(
    node: &PbsNode,
    local: &LocalJob,
    all: &[LocalJob],
    inspection: &Inspection,
    reserved: &Cpus,
    behaviour: MomBehaviour,
) -> Result<Row> {
    let answer = inspection.answers.get(&local.id);
    let job = answer.and_then(Answer::found);
    let record = local.record.as_ref();
    let host = record.map_or(&node.host, |record| &record.run.host);
    let entry = job.and_then(|job| Some((job, job.exec_host.host(host).ok()?)));
    let limits = local.read_limits()?;
    let shown = entry.map(|(job, host)| job.shown_on(host));
    let verdict = match inspection.audit.findings_about(&local.id).next() {
        Some(finding) => finding.kind.name(),
        None if local.phase() == Phase::Stuck => "stuck",
        None if local.phase() == Phase::Unconfined && local.cgroup.is_none() => "unconfined",
        None if inspection.audit.checked.contains(&local.id) => "ok",
        None => "unchecked",
    };
    let may_see = node.may_see(local);
    let suspended =
        described::is_suspended(local, behaviour, answer, inspection.listing.as_ref(), all);
    Ok(Row {
        on_reserved: limits.cpus.intersection(reserved),
        status: status(local, inspection, suspended)?,
        source: "kernel",
        pinning: None,
        id: local.id.clone(),
        host: host.to_owned(),
        user: (record
            .filter(|_| may_see)
            .map(|record| record.run.user.clone()))
        .filter(|user| !user.is_empty())
        .or(job.map(|job| job.user.to_string())),
        slots: entry
            .map(|(_, host)| host.slots.clone())
            .or(record.map(|record| record.placement.slots.clone()))
            .unwrap_or_default(),
        published: if let Some(Shown::Published { cpus, .. }) = shown {
            Some(cpus)
        } else {
            None
        },
        cpus: limits.cpus,
        mems: limits.mems,
        gpus: node
            .open_gpus(local)?
            .or(record.and_then(|record| record.placement.gpus.clone())),
        gpu_uuids: record.and_then(Record::gpu_uuids),
        processes: match may_see {
            true => local.read_other_processes()?.map(|pids| pids.len()),
            false => None,
        },
        state: job.map(|job| job.state_letter.to_string()),
        suspended,
        has_slots: behaviour.grants_slots,
        cgroup: local.cgroup.as_ref().map(|it| it.name().to_owned()),
        verdict,
        used: match may_see {
            true => Used::read(node, local, limits.memory)?,
            false => Used::hidden(),
        },
    })
}

fn status(local: &LocalJob, inspection: &Inspection, is_suspended: bool) -> Result<Status> {
    let job = inspection.answers.get(&local.id).and_then(Answer::found);
    let has_begun = local.read_uid_of_processes()?.is_some();
    // An orphan's job is one that the server has forgotten, or now runs on other hosts.
    let is_left_over = inspection.has_found(&local.id, Kind::Orphan) && !local.is_made_by_hand();
    Ok(match job.map(|job| Status::of(job, has_begun)) {
        Some(status @ (Status::Queued | Status::Refused)) => status,
        _ if local.phase().is_over() || is_left_over => Status::Ended,
        _ if is_suspended => Status::Suspended,
        _ if local.phase() == Phase::Starting && !has_begun => Status::Starting,
        Some(status) => status,
        None => Status::Running,
    })
}
