//! `cpusetctl show`: shows this node's jobs, or the named jobs wherever they run.

mod elsewhere;
mod here;
mod holdings;
mod load;
mod named;
mod pinning;
mod refusal;
mod status;
mod used;

use std::collections::HashSet;

use anyhow::Result;
use cpusetctl_inspect::audit::Kind;
use cpusetctl_linux::{
    machine::{self, Machine},
    sets::Cpus,
    sys::process,
    text,
};
use cpusetctl_moms::PbsNode;
use cpusetctl_node::LocalJob;
use cpusetctl_pbs::{Job, JobId, Server};
use serde_json::json;

use self::{elsewhere::Part, here::Row, holdings::Holdings, named::Named, status::Status};
use super::{
    Call, Outcome,
    moms::AnyMom,
    output::{self, Ink},
    picture,
};
use crate::{
    cli::show::load::Load,
    reconcile::inspect::{self, Inspection},
};

#[derive(clap::Args)]
pub struct Args {
    /// These jobs or arrays, wherever they are; 113051 finds 113051.server [default: this node's]
    #[arg(value_name = "JOBID")]
    jobs: Vec<String>,
    /// Watch for a second, draw how busy each CPU is, and say what is wrong
    #[arg(long)]
    load: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// Everything that `show` has found out about this node.
struct NodeView {
    machine: Machine,
    reserved: Cpus,
    rows: Vec<Row>,
    holdings: Holdings,
    /// `None` if it is unknown which CPUs are free.
    free: Option<Cpus>,
    load: Option<Load>,
    inspection: Inspection,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let ids = args.jobs.iter().map(|id| id.parse());
    let ids = ids.collect::<Result<Vec<JobId>>>()?;
    let (settings, fault) = &call.settings_to_look()?;
    let mom = AnyMom::detect(settings);
    let node = &PbsNode::of(mom.get())?;
    let server = mom.get().server(settings.start_deadline());
    let named = Named::find(node, &server, &ids)?;
    let view = (ids.is_empty() || !named.here.is_empty())
        .then(|| read_node(node, named.here, &args))
        .transpose()?;

    if args.load && !named.elsewhere.is_empty() {
        output::complain("--load watches only the jobs on this node");
    }

    // A job on this node can have other hosts too. And what is here may be only the leftover of a
    // refused start, while the server has the job queued or running elsewhere.
    let is_not_just_here = |job: &&Job| {
        let is_plain = Status::of(job, false) == Status::Running;
        !is_plain || job.exec_host.0.len() > 1 || job.exec_host.host(&node.host).is_err()
    };
    let answers = view.iter().flat_map(|view| {
        let rows = view.rows.iter().filter(|_| !ids.is_empty());
        rows.filter_map(|row| view.inspection.answers.get(&row.id)?.found())
    });
    let mut others = parts(
        &server,
        answers
            .filter(is_not_just_here)
            .chain(&named.elsewhere)
            .collect(),
    );
    let elsewhere: HashSet<_> = named.elsewhere.iter().map(|job| &job.id).collect();
    let is_of_job_here = |part: &mut Part| !elsewhere.contains(&part.id);
    let mut other_hosts: Vec<_> = others.extract_if(.., is_of_job_here).collect();
    let is_here = |host: &String| cpusetctl_pbs::same_host(host, &node.host);
    other_hosts.retain(|part| !part.host.as_ref().is_some_and(is_here));

    if args.json {
        let rows = view
            .iter()
            .flat_map(|view| &view.rows)
            .map(|row| json!(row));
        let rows: Vec<_> = rows.chain(others.iter().map(|part| json!(part))).collect();
        output::json(&json!({
            "jobs": rows,
            "other_hosts": other_hosts,
            "mode": view.as_ref().map(|_| format!("{:?}", settings.mode).to_lowercase()),
            "free_cpus": view.as_ref().map(|view| &view.free),
            "reserved_cpus": view.as_ref().map(|view| &view.reserved),
            "settings_fault": fault.as_ref().map(text::cause),
        }))?;
    } else {
        let ink = Ink::for_stdout();
        other_hosts.extend(others);
        let of_node = view.map(|view| view.text(ink, node)).transpose()?;
        let of_others = Some(elsewhere::text(ink, &other_hosts)?).filter(|text| !text.is_empty());
        output::print(&Vec::from_iter(of_node.into_iter().chain(of_others)).join("\n"))?;
    }
    named.failure.map_or(Ok(Outcome::Fine), Err)
}

/// Describes the jobs on each of their hosts. If `pbsnodes` fails, the nodes' reports are missing,
/// and only what the server shows is told.
fn parts(server: &Server, jobs: Vec<&Job>) -> Vec<Part> {
    let on_nodes = jobs.iter().filter(|job| job.is_on_nodes());
    let hosts: Vec<_> = on_nodes.flat_map(|job| &job.exec_host.0).take(2).collect();
    let nodes = match hosts[..] {
        // The server doesn't say which node has refused a job, so any node's report may tell.
        _ if jobs.iter().copied().any(refusal::may_be_reported) => {
            server.nodes().unwrap_or_default()
        }
        [] => Vec::new(),
        [only] => Vec::from_iter(server.node(&only.name)),
        _ => server.nodes().unwrap_or_default(),
    };
    elsewhere::parts(&jobs, &nodes, process::now())
}

/// Reads this node. It reads all the jobs even if only the `named` jobs are shown, because their
/// verdicts and the free CPUs depend on the others.
fn read_node(node: &PbsNode, named: Vec<LocalJob>, args: &Args) -> Result<NodeView> {
    let (mut all, deadline) = (node.all()?, node.settings.start_deadline());
    // If the server can't be asked, the kernel's side is still worth showing.
    let inspection = inspect::inspect(node, &all, deadline).unwrap_or_default();
    all.extend(inspection.foreign.iter().cloned());
    // A job that began before cpusetctl was set up has no record or cgroup here. Only the audit
    // knows of it.
    for finding in &inspection.audit.findings {
        if finding.kind == Kind::Unconfined && all.iter().all(|local| local.id != finding.job) {
            all.push(LocalJob::absent(&finding.job));
        }
    }
    all.sort_by_cached_key(|local| local.id.sort_key());
    let shown = if args.jobs.is_empty() { &all } else { &named };

    let machine = machine::this_machine()?;
    let reserved = node.settings.reserved_on(&machine);
    let read = |local| {
        here::row(
            node,
            local,
            &all,
            &inspection,
            &reserved,
            node.mom.behaviour(),
        )
    };
    let mut rows = shown.iter().map(read).collect::<Result<Vec<_>>>()?;
    let load = args.load.then(|| load::watch(shown)).transpose()?;
    for (index, (row, local)) in rows.iter_mut().zip(shown).enumerate() {
        if let Some(load) = &load {
            row.add_load(local, &machine, load, index);
        }
        if !args.jobs.is_empty() {
            row.add_pinning(local)?;
        }
    }

    let map = node.slot_map_as_listed(&machine, inspection.listing.as_ref())?;
    let for_jobs = node.report_on(&[])?.cpus;
    let by_job = holdings::read(node, &all, &inspection)?;
    let holdings = Holdings::new(by_job, &map, &for_jobs);
    Ok(NodeView {
        free: holdings.free(&map, &for_jobs),
        machine,
        reserved,
        rows,
        holdings,
        load,
        inspection,
    })
}

impl NodeView {
    fn text(&self, ink: Ink, node: &PbsNode) -> Result<String> {
        let (holdings, usable) = (&self.holdings, &self.machine.usable);
        let held: Vec<_> = self.rows.iter().map(|row| holdings.of(&row.id)).collect();
        let (kept_back, doubtful) = match &self.free {
            Some(free) => (usable.without(free), Cpus::default()),
            None => (holdings.taken.union(&self.reserved), usable.clone()),
        };
        let mut picture = picture::draw(
            ink,
            &self.machine,
            &held.iter().collect::<Vec<_>>(),
            &kept_back,
            &doubtful,
            self.load.as_ref().map(|load| &load.cpus),
        )?;
        for (id, count) in &holdings.unplaced {
            picture +=
                &format!("job {id} holds {count} of the CPUs, and has no cpuset to say which\n");
        }
        let hierarchy = node.cgroups.as_ref().map(ToString::to_string);
        Ok(format!(
            "{}: {}\n\n{picture}\n{}",
            node.host,
            hierarchy.as_deref().unwrap_or("no cpuset controller"),
            here::tables(ink, &self.rows)?
        ))
    }
}
