//! `cpusetctl show`

mod elsewhere;
mod here;
mod named;
mod used;

use anyhow::Result;
use serde_json::json;

use self::{elsewhere::Part, here::Row, named::Named};
use super::{
    Call, Outcome,
    moms::AnyMom,
    output::{self, Ink},
    picture,
};
use crate::{
    audit::Kind,
    lifecycle::{
        Jobs, LocalJob, Mom,
        load::{self, Load},
        reconcile::inspect::{self, Inspection},
    },
    machine::{self, Machine},
    pbs::{Answer, Job, JobId, Server},
    sets::Cpus,
    settings::Settings,
    sys::process,
    text,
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

struct NodeView {
    machine: Machine,
    reserved: Cpus,
    rows: Vec<Row>,
    load: Option<Load>,
    inspection: Inspection,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let ids = args.jobs.iter().map(|id| id.parse());
    let ids = ids.collect::<Result<Vec<JobId>>>()?;
    let (settings, fault) = &call.settings_to_look()?;
    let (jobs, mom) = (&Jobs::on_this_node(settings)?, AnyMom::detect(settings));
    let server = mom.get().server(settings.start_deadline());
    let named = Named::find(jobs, &server, &ids)?;
    let local = if ids.is_empty() {
        jobs.all()?
    } else {
        named.here
    };
    let view = (ids.is_empty() || !local.is_empty())
        .then(|| look(jobs, mom.get(), settings, local, &args))
        .transpose()?;

    if args.load && !named.elsewhere.is_empty() {
        output::complain("--load watches only the jobs on this node");
    }

    let answers = view
        .iter()
        .flat_map(|view| view.inspection.answers.values());
    // A start that another host has refused can leave a cpuset here.
    let is_not_just_here = |job: &&Job| job.exec_host.0.len() > 1 || !job.is_on_nodes();
    let spanning = answers.filter_map(Answer::found);
    let spanning: Vec<_> = spanning
        .filter(|job| !ids.is_empty() && is_not_just_here(job))
        .collect();
    let [mut other_hosts, other_jobs] =
        parts(&server, [spanning, named.elsewhere.iter().collect()]);
    let is_here = |host: &String| crate::pbs::same_host(host, &jobs.host);
    other_hosts.retain(|part| !part.host.as_ref().is_some_and(is_here));

    if args.json {
        let rows = view
            .iter()
            .flat_map(|view| &view.rows)
            .map(|row| json!(row));
        let rows: Vec<_> = rows
            .chain(other_jobs.iter().map(|part| json!(part)))
            .collect();
        let free = view
            .as_ref()
            .map(|view| view.free(jobs, settings))
            .transpose()?;
        output::json(&json!({
            "jobs": rows,
            "other_hosts": other_hosts,
            "mode": view.as_ref().map(|_| format!("{:?}", settings.mode).to_lowercase()),
            "free_cpus": free,
            "reserved_cpus": view.as_ref().map(|view| &view.reserved),
            "settings_fault": fault.as_ref().map(text::cause),
        }))?;
    } else {
        let ink = Ink::for_stdout();
        other_hosts.extend(other_jobs);
        let of_node = view
            .map(|view| view.text(ink, jobs, !ids.is_empty()))
            .transpose()?;
        let of_others = Some(elsewhere::text(ink, &other_hosts)?).filter(|text| !text.is_empty());
        output::print(&Vec::from_iter(of_node.into_iter().chain(of_others)).join("\n"))?;
    }
    named.failure.map_or(Ok(Outcome::Fine), Err)
}

/// The server's word will do where the nodes' reports can't be had.
fn parts(server: &Server, lists: [Vec<&Job>; 2]) -> [Vec<Part>; 2] {
    let on_nodes = lists.iter().flatten().filter(|job| job.is_on_nodes());
    let hosts: Vec<_> = on_nodes.flat_map(|job| &job.exec_host.0).take(2).collect();
    let nodes = match hosts[..] {
        [] => Vec::new(),
        [only] => Vec::from_iter(server.node(&only.name)),
        _ => server.nodes().unwrap_or_default(),
    };
    lists.map(|jobs| elsewhere::parts(jobs.into_iter(), &nodes, process::now()))
}

fn look(
    jobs: &Jobs,
    mom: &dyn Mom,
    settings: &Settings,
    mut shown: Vec<LocalJob>,
    args: &Args,
) -> Result<NodeView> {
    let (is_whole_node, deadline) = (args.jobs.is_empty(), settings.start_deadline());
    // The kernel's side is worth showing without the server's.
    let inspection =
        inspect::inspect(jobs, mom, settings, &shown, is_whole_node, deadline).unwrap_or_default();
    // A job that began without us has left no trace here.
    for finding in &inspection.audit.findings {
        if finding.kind == Kind::Unconfined && shown.iter().all(|local| local.id != finding.job) {
            shown.push(jobs.get(&finding.job)?);
        }
    }
    shown.sort_by_cached_key(|local| local.id.sort_key());
    let (machine, all) = (machine::this_machine()?, jobs.all()?);
    let reserved = settings.reserved_on(&machine);
    let read = |local| here::row(jobs, local, &all, &inspection, &reserved, mom.habits());
    let mut rows = shown.iter().map(read).collect::<Result<Vec<_>>>()?;
    let load = args.load.then(|| load::watch(&shown)).transpose()?;
    for (index, (row, local)) in rows.iter_mut().zip(&shown).enumerate() {
        if let Some(load) = &load {
            row.add_load(local, &machine, load, index);
        }
        if !is_whole_node {
            row.add_pinning(local)?;
        }
    }
    Ok(NodeView {
        machine,
        reserved,
        rows,
        load,
        inspection,
    })
}

impl NodeView {
    fn free(&self, jobs: &Jobs, settings: &Settings) -> Result<Cpus> {
        let for_jobs = jobs.report_on(&[], settings)?.cpus;
        // Only the server knows that Torque has suspended a job, and lends its CPUs.
        let held: Vec<_> = self.rows.iter().map(Row::held).collect();
        let mut unlisted = jobs.holders()?;
        unlisted.retain(|holder| self.rows.iter().all(|row| row.id.as_str() != holder.name));
        let unlisted = unlisted.iter().map(|holder| &holder.layout.cpus);
        Ok(for_jobs.without(&Cpus::union_of(held.iter().chain(unlisted))))
    }

    fn text(&self, ink: Ink, jobs: &Jobs, has_unlisted: bool) -> Result<String> {
        let held: Vec<_> = self.rows.iter().map(Row::held).collect();
        let unlisted = has_unlisted.then(|| jobs.held_cpus()).transpose()?;
        let picture = picture::draw(
            ink,
            &self.machine,
            &held.iter().collect::<Vec<_>>(),
            &unlisted.unwrap_or_default().union(&self.reserved),
            self.load.as_ref().map(|load| &load.cpus),
        )?;
        let hierarchy = jobs.hierarchy.as_ref().map(ToString::to_string);
        Ok(format!(
            "{}: {}\n\n{picture}\n{}",
            jobs.host,
            hierarchy.as_deref().unwrap_or("no cpuset controller"),
            here::tables(ink, &self.rows)?
        ))
    }
}
