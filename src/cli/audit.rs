//! `cpusetctl audit`: checks that jobs run on the CPUs that the server shows for them.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use anyhow::Result;
use cpusetctl_inspect::{
    audit::{Audit, Finding, JobRecord, Scope, UncheckedNode, UnusableNode, unusable_nodes},
    saved::Saved,
};
use cpusetctl_linux::{
    problem::{ErrorKind, Subject},
    sys::process,
    text::{self, printable},
};
use cpusetctl_moms::{PbsNode, torque::own_cgroups};
use cpusetctl_pbs::{Flavor, JobId, server::Listing};
use cpusetctl_settings::Settings;
use itertools::Itertools;
use serde::Serialize;

use super::{
    Call, Outcome,
    moms::AnyMom,
    output::{self, ALARM, Ink, cell},
    sources,
};
use crate::reconcile::inspect;

const OF_NODE: &str = "This node has no cpusets for jobs, and cpusetctl is not set up here.";
const OF_CLUSTER: &str = "No node reports to cpusetctl, and this host's Torque is built without cpusets and cgroups. Unless your nodes have another build:";
const CONFINES_NOTHING: &str = "Yes, you have the problem: Torque confines nothing. Every job can run on every CPU of its nodes, whatever qstat shows.
  mend it with: cpusetctl config --suggest >/etc/cpusetctl.toml && cpusetctl setup, on each node
";

#[derive(clap::Args)]
pub struct Args {
    /// All nodes, from the head node
    #[arg(long, conflicts_with = "files")]
    cluster: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Saved output of qstat, pbsnodes and grep of cpuset.cpus files, in any mix; - is standard input [default: this node, live]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
}

#[derive(Serialize)]
struct Json<'a> {
    checked: usize,
    findings: &'a [Finding],
    unchecked: usize,
    unchecked_jobs: &'a BTreeMap<&'static str, Vec<JobId>>,
    unchecked_nodes: &'a [UncheckedNode],
    unusable_nodes: &'a [UnusableNode],
    damaged: &'a [String],
    notes: &'a [String],
    confines_nothing: bool,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let (settings, fault) = call.settings_to_look()?;
    let (mut damage, mut unusable, mut lacking) = (Vec::new(), Vec::new(), None);
    let (failure, confines_nothing);
    let mut audit = if args.cluster || !args.files.is_empty() {
        let saved = sources::read(&args.files, &settings, Listing::Hosts)?;
        (damage, failure) = sources::damage(saved);
        if args.cluster {
            unusable = find_unusable_nodes(&settings, saved)?;
        }
        confines_nothing = args.cluster && cluster_confines_nothing(&settings, saved);
        let has_no_work = saved.is_idle
            && saved.cpusets.is_empty()
            && !saved.jobs.iter().any(JobRecord::is_on_nodes);
        lacking = (!args.cluster && !has_no_work).then(|| what_is_missing(saved));
        let scope = match args.cluster {
            true => Scope::Cluster {
                now: process::now(),
            },
            false => Scope::Files,
        };
        saved.audit(&scope)
    } else {
        // With invalid settings this node can start no job, so the audit must not pass.
        failure = fault.as_ref().map(|_| {
            let cure = "see cpusetctl config";
            Subject::Settings.mark(ErrorKind::Input.error("this node's settings are invalid", cure))
        });
        let mom = AnyMom::detect(&settings);
        let node = &PbsNode::of(mom.get())?;
        // A Torque that has cpusets or cgroups of its own makes their parent when the mom starts.
        confines_nothing = mom.flavor() == Flavor::Torque
            && node.mom.home().private().is_dir()
            && !node.mom.is_wired()
            && !node.parent().is_some_and(|parent| parent.exists());
        let inspected = inspect::inspect(node, &node.all()?, settings.start_deadline());
        inspected
            .map_err(|error| {
                error.context("can't audit this node (for others, use --cluster or give files)")
            })?
            .audit
    };
    let note = |error| format!("invalid settings: {}", text::cause(error));
    audit.notes.extend(fault.iter().map(note));

    let has_findings = !audit.findings.is_empty() || !unusable.is_empty();
    if args.json {
        let Audit {
            findings,
            unchecked,
            unchecked_nodes,
            notes,
            ..
        } = &audit;
        let (checked, count) = (audit.checked.len(), audit.unchecked_jobs());
        output::json(&Json {
            checked,
            findings,
            unchecked: count,
            unchecked_jobs: unchecked,
            unchecked_nodes,
            unusable_nodes: &unusable,
            damaged: &damage,
            notes,
            confines_nothing,
        })?;
    } else {
        if has_findings || !confines_nothing || !audit.notes.is_empty() {
            output::print(&text(&audit, &unusable, &damage)?)?;
        }
        if confines_nothing {
            let evidence = if args.cluster { OF_CLUSTER } else { OF_NODE };
            output::print(&format!("{evidence}\n{CONFINES_NOTHING}"))?;
        }
    }
    let has_unconfined_jobs = confines_nothing && args.cluster && audit.unchecked_jobs() > 0;
    if has_findings || has_unconfined_jobs {
        return Ok(Outcome::Findings);
    }
    let unchecked_busy_nodes = audit
        .unchecked_nodes
        .iter()
        .filter(|node| node.has_jobs)
        .count();
    match (failure, lacking) {
        (Some(failure), _) => Err(failure),
        (_, Some((cause, cure))) if audit.checked.is_empty() => Err(ErrorKind::Input.error(format!("nothing could be checked: {cause}"), cure)),
        _ if args.cluster && unchecked_busy_nodes > 0 => Err(ErrorKind::Node.error(
            format!("the kernel's side is unknown on {unchecked_busy_nodes} of the nodes that have jobs"),
            "mend any that is down; run cpusetctl audit on them, or run cpusetctl setup there and wait two minutes for their reports; or, for Torque's own cpusets: (qstat -f -t; pdsh -a 'grep -H . /sys/fs/cgroup/cpuset/torque/*/cpuset.cpus') | cpusetctl audit -",
        )),
        _ if audit.checked.is_empty() && audit.unchecked_jobs() > 0 => Err(ErrorKind::Node.error("no job could be checked", "see the reasons above; for a job that is hidden or under way, run it as a server operator, or again in two minutes")),
        _ => Ok(Outcome::Fine),
    }
}

/// The server can't tell whether a mom has cpusets of its own. So if no node and no job shows any
/// cpuset, this goes by how the Torque on this host was built.
fn cluster_confines_nothing(settings: &Settings, saved: &Saved) -> bool {
    let server = AnyMom::detect(settings)
        .get()
        .server(settings.start_deadline());
    server.flavor() == Flavor::Torque
        && !has_kernels_side(saved)
        && own_cgroups::is_built_without_any(&server)
}

fn has_kernels_side(saved: &Saved) -> bool {
    !saved.cpusets.is_empty()
        || saved.nodes.iter().any(|node| node.status.report.is_some())
        || saved.jobs.iter().any(|job| job.has_torque_cpusets)
}

/// A listing of hosts adds up each host's vnodes, even the Stale ones. So if any host has several, this
/// asks the server for the vnodes.
fn find_unusable_nodes(settings: &Settings, hosts: &Saved) -> Result<Vec<UnusableNode>> {
    if hosts.nodes.iter().all(|host| host.is_sum != Some(true)) {
        return Ok(unusable_nodes(&hosts.nodes));
    }
    let mut vnodes = Saved::default();
    vnodes.skips_status = true;
    sources::ask(settings, &[Listing::Vnodes], &mut vnodes)?;
    Ok(unusable_nodes(&vnodes.nodes))
}

/// Says why the input gives nothing to check, and what to add to it.
fn what_is_missing(saved: &Saved) -> (&'static str, &'static str) {
    const SERVER: &str = "add the output of qstat -f";
    const KERNEL: &str = "where cpusetctl is set up, add the output of pbsnodes -a; elsewhere that of grep -H . /sys/fs/cgroup/cpuset/torque/*/cpuset.cpus from a node, whose jobs are not confined at all if it has no such files";
    let has_server = !saved.jobs.is_empty() || saved.nodes.iter().any(|node| !node.jobs.is_empty());
    match (has_server, has_kernels_side(saved)) {
        (false, false) => (
            saved
                .unread
                .unwrap_or("the input has no jobs from qstat or pbsnodes, and no cpusets"),
            "give the output of qstat -f, and of grep -H . /sys/fs/cgroup/cpuset/torque/*/cpuset.cpus from a node",
        ),
        (false, true) => (
            "the server's side is missing: the input has no jobs from qstat or pbsnodes",
            SERVER,
        ),
        (true, false) => (
            "the kernel's side is missing: the input has no cpusets",
            KERNEL,
        ),
        (true, true) => (
            "no running job has both its server's side and its kernel's in the input",
            "see the reasons above, and save both sides at the same time",
        ),
    }
}

fn text(audit: &Audit, unusable: &[UnusableNode], damage: &[String]) -> Result<String> {
    let ink = Ink::for_stdout();
    let mut text = String::new();
    if !audit.findings.is_empty() {
        let row = |finding: &Finding| {
            let kind = ink.paint(ALARM, finding.kind.name());
            vec![
                kind,
                cell(&finding.job),
                cell(&finding.host),
                cell(&finding.server),
                cell(&finding.kernel),
                finding.detail(),
            ]
        };
        text += &output::table(
            "FINDING\tJOB\tHOST\tSERVER\tKERNEL\t",
            audit.findings.iter().map(row),
        )?;
        text += "\n";
    }
    let cures: BTreeSet<_> = audit
        .findings
        .iter()
        .map(|finding| (finding.kind, finding.cure))
        .collect();
    for (kind, cure) in cures {
        text += &format!(
            "{}: {}\n  mend it with: {cure}\n",
            kind.name(),
            kind.meaning()
        );
    }
    for (reason, nodes) in
        BTreeMap::from_iter(unusable.iter().into_group_map_by(|node| node.reason))
    {
        text += &format!(
            "{}: node {} can take no job: {reason}\n  mend it with: cpusetctl doctor on that node\n",
            ink.paint(ALARM, "unusable"),
            first_few(nodes.iter().map(|node| node.host.as_str()))
        );
    }
    for (reason, jobs) in &audit.unchecked {
        text += &format!(
            "unchecked: {}: {reason}\n",
            first_few(jobs.iter().map(JobId::as_str))
        );
    }
    let mut nodes: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    audit
        .unchecked_nodes
        .iter()
        .for_each(|node| nodes.entry(&node.reason).or_default().push(&node.host));
    for (reason, hosts) in nodes {
        text += &format!(
            "unchecked: node {}: {}\n",
            first_few(hosts.into_iter()),
            printable(reason)
        );
    }
    text += &output::damage_lines(damage);
    text.extend(
        audit
            .notes
            .iter()
            .map(|line| format!("note: {}\n", printable(line))),
    );
    let (checked, findings, unchecked) = (
        audit.checked.len(),
        audit.findings.len() + unusable.len(),
        audit.unchecked_jobs(),
    );
    Ok(format!(
        "{text}jobs checked: {checked}, unchecked: {unchecked}; findings: {findings}\n"
    ))
}

/// Joins the first three names, and counts the rest.
fn first_few<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    const SHOWN: usize = 3;
    let more = names.len().saturating_sub(SHOWN);
    let names = names.take(SHOWN).collect::<Vec<_>>().join(", ");
    if more == 0 {
        names
    } else {
        format!("{names} and {more} more")
    }
}
