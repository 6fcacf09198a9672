//! `cpusetctl metrics`: prints this node's state in Prometheus's text format. No label holds any
//! text that a user wrote.

use std::{fmt::Display, path::PathBuf};

use anyhow::Result;
use cpusetctl_inspect::audit::{Finding, Kind};
use cpusetctl_linux::{
    cgroup::{MemoryLimit, Usage, Waits},
    machine::{self, Machine},
    problem::ErrorKind,
    sets::Cpus,
    sys::files,
};
use cpusetctl_moms::{PbsNode, lookups::JobProcesses};
use cpusetctl_node::{
    LocalJob,
    history::{Line, measure},
    memory::samples,
};
use cpusetctl_pbs::{JobId, report::Report};

use super::{Call, Outcome, moms::AnyMom, output};
use crate::reconcile::inspect;

#[derive(clap::Args)]
pub struct Args {
    /// Replace this file in one rename, for node_exporter's textfile collector
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let (settings, fault) = &call.settings_to_look()?;
    let mom = AnyMom::detect(settings);
    let node = &PbsNode::of(mom.get())?;
    let local = node.all()?;
    let inspection = inspect::inspect(node, &local, settings.start_deadline());
    let findings = inspection.ok().map(|inspection| inspection.audit.findings);
    let (report, held) = (node.report_on(&local)?, node.held_cpus()?);
    let mut text = exposition(
        &machine::this_machine()?,
        &report,
        &held,
        findings.as_deref(),
    );
    let (mut used, mut held_up, mut sampled) = (Vec::new(), Vec::new(), Vec::new());
    let (mut huge_pages, mut kills) = (Vec::new(), node.store.facts().oom_kills);
    for job in &local {
        let usage = job.read_usage()?;
        kills += usage.memory.oom_kills.unwrap_or(0);
        if node.may_see(job) {
            if job.record.as_ref().is_some_and(|it| it.gpu_usage.is_some()) {
                sampled.push(measure::so_far(node, job, usage));
            }
            used.push((&job.id, usage, job.read_limits()?.memory));
            held_up.push((
                &job.id,
                job.read_waits(),
                samples::remote_share(node, job, usage),
            ));
            let label = format!("{{jobid=\"{}\"}}", job.id);
            huge_pages.extend(job.read_huge_pages()?.map(|bytes| (label, bytes)));
        }
    }
    text += &metric(
        "job_info",
        "Always 1. The label cgroup is the job's path, as in /proc/PID/cgroup.",
        local.iter().filter_map(|job| {
            let path = job
                .cgroup
                .as_ref()?
                .name()
                .to_string_lossy()
                .replace('\\', "\\\\");
            Some((format!("{{jobid=\"{}\",cgroup=\"{path}\"}}", job.id), 1))
        }),
    );
    text += &usage_exposition(&used, kills);
    text += &waits_exposition(&held_up);
    text += &gpu_exposition(&local, &sampled);
    text += &metric(
        "job_huge_pages_mapped_bytes",
        "Huge pages that the processes of each job have mapped; a shared page counts for each.",
        huge_pages,
    );
    text += &metric(
        "settings_valid",
        "Whether the settings file is valid, and so lets jobs start.",
        [(String::new(), u8::from(fault.is_none()))],
    );
    match args.output {
        Some(path) => files::replace(&path, text.as_bytes()).map_err(|error| {
            ErrorKind::Input.error(
                format!("{error:#}"),
                "give --output a file in a directory that you may write to",
            )
        })?,
        None => output::print(&text)?,
    }
    Ok(Outcome::Fine)
}

/// The metrics about CPUs and findings. `findings` is `None` if the server couldn't be asked. Their
/// counts are then left out, because 0 would look healthy.
fn exposition(
    machine: &Machine,
    report: &Report,
    held: &Cpus,
    findings: Option<&[Finding]>,
) -> String {
    let mut text = String::new();
    let mut gauge = |name: &str, help: &str, samples: Vec<(String, usize)>| {
        text += &metric(name, help, samples)
    };
    let jobs: Vec<_> = report
        .jobs
        .iter()
        .filter(|job| !job.cpus.is_empty())
        .collect();

    let by_node = |cpus: &Cpus| {
        let sample = |domain: &machine::Domain| {
            (
                format!("{{numa=\"{}\"}}", domain.nodes.first().unwrap_or(0)),
                domain.cpus.intersection(cpus).len(),
            )
        };
        machine.domains.iter().map(sample).collect()
    };
    gauge(
        "free_cpus",
        "CPUs that a job can be given, by NUMA node.",
        by_node(&report.cpus.without(held)),
    );
    gauge(
        "held_cpus",
        "CPUs that jobs keep from others, by NUMA node.",
        by_node(held),
    );
    let job_samples = jobs.iter().map(|job| {
        (
            format!(
                "{{jobid=\"{}\",cpus=\"{}\",mems=\"{}\"}}",
                job.id, job.cpus, job.mems
            ),
            job.cpus.len(),
        )
    });
    gauge(
        "job_cpus",
        "CPUs in the cpuset of each job.",
        job_samples.collect(),
    );
    let widest = machine
        .domains
        .iter()
        .map(|domain| domain.cpus.intersection(&report.cpus).len())
        .max()
        .unwrap_or(0)
        .max(1);
    let split = jobs.iter().filter(|job| {
        !job.flags.exclusive
            && machine.domains_of(&job.cpus).count() > job.cpus.len().div_ceil(widest)
    });
    gauge(
        "split_jobs",
        "Jobs on more NUMA nodes than their size needs.",
        vec![(String::new(), split.count())],
    );
    gauge(
        "audit_success",
        "Whether the server could be asked, and so findings are known.",
        vec![(String::new(), usize::from(findings.is_some()))],
    );
    if let Some(findings) = findings {
        let sample = |kind: Kind| {
            (
                format!("{{kind=\"{}\"}}", kind.name()),
                findings
                    .iter()
                    .filter(|finding| finding.kind == kind)
                    .count(),
            )
        };
        gauge(
            "findings",
            "What an audit of this node finds, by kind.",
            Kind::ALL.map(sample).into(),
        );
    }
    text
}

/// The metrics about what jobs use. An unknown figure gets no sample. `kills` counts the kills for
/// memory in all jobs since boot.
fn usage_exposition(jobs: &[(&JobId, Usage, Option<MemoryLimit>)], kills: u64) -> String {
    let by_job = |name, help, figure: fn(&Usage, &Option<MemoryLimit>) -> Option<u64>| {
        let sample = |(id, usage, limit): &(_, _, _)| {
            Some((format!("{{jobid=\"{id}\"}}"), figure(usage, limit)?))
        };
        metric(name, help, jobs.iter().filter_map(sample))
    };
    let cpu_times = jobs.iter().filter_map(|(id, usage, _)| {
        Some((format!("{{jobid=\"{id}\"}}"), usage.cpu_time?.as_secs_f64()))
    });
    [
        metric("job_cpu_seconds_total", "CPU time of each job.", cpu_times),
        by_job(
            "job_memory_bytes",
            "Memory that each job uses, without page cache.",
            |usage, _| usage.memory.used,
        ),
        by_job(
            "job_memory_peak_bytes",
            "The most memory that each job has had, with page cache.",
            |usage, _| usage.memory.peak,
        ),
        by_job(
            "job_memory_limit_bytes",
            "The memory limit of each job.",
            |_, limit| limit.map(|limit| limit.bytes),
        ),
        by_job(
            "job_oom_kills_total",
            "Processes of each job that the kernel has killed for memory.",
            |usage, _| usage.memory.oom_kills,
        ),
        metric(
            "oom_kills_total",
            "The same for all jobs since boot.",
            [(String::new(), kills)],
        ),
    ]
    .concat()
}

/// The metrics about what holds jobs up. Each job comes with its share of remote memory.
fn waits_exposition(jobs: &[(&JobId, Waits, Option<f64>)]) -> String {
    let stalls = jobs.iter().flat_map(|(id, waits, _)| {
        let times = [
            ("cpu", waits.cpu),
            ("memory", waits.memory),
            ("io", waits.io),
        ]
        .into_iter();
        times.filter_map(move |(name, seconds)| {
            Some((format!("{{jobid=\"{id}\",resource=\"{name}\"}}"), seconds?))
        })
    });
    let label = |id| format!("{{jobid=\"{id}\"}}");
    [
        metric(
            "job_stall_seconds_total",
            "Time in which some of each job's threads waited for the resource.",
            stalls,
        ),
        metric(
            "job_memory_limit_hits_total",
            "How often the kernel had to free memory of each job to keep it within its limit.",
            jobs.iter()
                .filter_map(|(id, waits, _)| Some((label(id), waits.limit_hits?))),
        ),
        metric(
            "job_remote_memory_ratio",
            "The part of each job's memory that is on other NUMA nodes than its CPUs.",
            jobs.iter()
                .filter_map(|(id, _, share)| Some((label(id), (*share)?))),
        ),
    ]
    .concat()
}

/// The metrics about jobs' GPUs. `sampled` has the figures so far of the jobs with samples.
fn gpu_exposition(jobs: &[LocalJob], sampled: &[Line]) -> String {
    let names = jobs.iter().flat_map(|job| {
        let gpus = job.record.iter().flat_map(|record| &record.placement.gpu_details);
        gpus.filter_map(|(number, gpu)| {
            let (id, uuid, address) = (&job.id, gpu.uuid.as_ref()?, &gpu.address);
            let instance = gpu.instance.map_or(String::new(), |it| it.gpu.to_string());
            let labels = format!(
                "{{jobid=\"{id}\",gpu=\"{number}\",uuid=\"{uuid}\",address=\"{address}\",gpu_instance=\"{instance}\"}}"
            );
            Some((labels, 1))
        })
    });
    let by_job = |name, help, figure: fn(&Line) -> Option<f64>| {
        let sample = |run: &Line| Some((format!("{{jobid=\"{}\"}}", run.id), figure(run)?));
        metric(name, help, sampled.iter().filter_map(sample))
    };
    [
        metric(
            "job_gpu_info",
            "Always 1. Names each GPU of each job.",
            names,
        ),
        by_job(
            "job_gpu_utilization_ratio",
            "Sampled: the part of the time so far in which each job's GPUs were busy.",
            |run| run.gpu_utilization,
        ),
        by_job(
            "job_gpu_memory_peak_bytes",
            "Sampled: the most memory that each job's GPUs have held together.",
            |run| Some(run.gpu_memory_peak? as f64),
        ),
        // A later sample can lower the estimate, so this is no counter.
        by_job(
            "job_gpu_energy_joules",
            "Sampled: the energy that each job's GPUs have used so far.",
            |run| run.gpu_joules,
        ),
    ]
    .concat()
}

/// Formats one metric. Each sample is a pair of labels and a value. A metric whose name ends with
/// `_total` is a counter, and any other is a gauge.
fn metric(
    name: &str,
    help: &str,
    samples: impl IntoIterator<Item = (String, impl Display)>,
) -> String {
    let kind = if name.ends_with("_total") {
        "counter"
    } else {
        "gauge"
    };
    let mut text = format!("# HELP cpusetctl_{name} {help}\n# TYPE cpusetctl_{name} {kind}\n");
    text.extend(
        samples
            .into_iter()
            .map(|(labels, value)| format!("cpusetctl_{name}{labels} {value}\n")),
    );
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpus_split_jobs_and_findings_are_counted() {
        let machine = machine::from_description("pack:2 numa:1 core:8 pu:1").unwrap();
        let report: Report = "v1;1;1-15;@s;1:4-11/0-1/;2[3]:12/1/;3://u;end"
            .parse()
            .unwrap();
        let held = "4-12".parse().unwrap();
        let text = exposition(
            &machine,
            &report,
            &held,
            Some(&[Finding::new(
                Kind::Unconfined,
                &report.jobs[2].id,
                "n",
                None,
                None,
            )]),
        );
        for line in [
            "free_cpus{numa=\"0\"} 3",
            "held_cpus{numa=\"1\"} 5",
            "job_cpus{jobid=\"2[3].s\",cpus=\"12\",mems=\"1\"} 1",
            "split_jobs 1",
            "findings{kind=\"unconfined\"} 1",
            "findings{kind=\"mismatch\"} 0",
        ] {
            assert!(
                text.contains(&format!("\ncpusetctl_{line}\n")),
                "{line}: {text}"
            );
        }
        let blind = exposition(&machine, &report, &held, None);
        assert!(blind.contains("audit_success 0") && !blind.contains("cpusetctl_findings"));
    }
}
