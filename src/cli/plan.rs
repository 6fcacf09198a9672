//! `cpusetctl plan`: shows where jobs would be placed on an otherwise empty machine. It changes nothing.

use anyhow::{Context, Result};
use cpusetctl_linux::{
    machine::{self, SlotKind, SlotMap},
    problem::ErrorKind,
    sets::{Cpus, MAX_NUMBER, Mems, Slots},
    text::exact_size,
};
use cpusetctl_node::{memory::limit, store::Store};
use cpusetctl_pbs::{ExecHost, Host, Share, parse_size};
use cpusetctl_place as placement;
use cpusetctl_place::{Holder, Layout, Mode, Request};
use cpusetctl_settings as settings;
use cpusetctl_settings::{NodeAccess, Settings};
use serde::Serialize;
use serde_json::json;

use super::{
    Call, Outcome,
    output::{self, Ink, cell},
    picture, plan_ranks,
};
use crate::{
    bind::{rank::MOST_RANKS, shares::Division},
    doctor::{Verdict, advice, reserved},
};

#[derive(clap::Args)]
pub struct Args {
    /// An hwloc XML file, or a description such as 'pack:2 numa:1 core:8 pu:1' [default: this machine]
    #[arg(long, value_name = "T")]
    topology: Option<String>,
    /// Instead of the mode in the settings
    #[arg(long, ignore_case = true)]
    mode: Option<Mode>,
    /// Instead of the slots in the settings
    #[arg(long, ignore_case = true)]
    slots: Option<SlotKind>,
    /// CPUs that other jobs hold already
    #[arg(long, value_name = "CPUS")]
    busy: Option<Cpus>,
    /// The memory that each job asks for on this host, such as 4gb
    #[arg(long, value_name = "SIZE")]
    mem: Option<String>,
    /// The NUMA node of each of a job's GPUs, such as 0,0,1
    #[arg(long, value_name = "NODES", value_delimiter = ',')]
    gpu_nodes: Vec<Mems>,
    /// Whose part of each job to place, with that node's settings [default: this node if it is named, else the first host]
    #[arg(long)]
    host: Option<String>,
    /// Also show the shares that bind would give so many ranks of each job
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MOST_RANKS as i64))]
    ranks: Option<u32>,
    /// With --ranks: as bind --smt
    #[arg(long, requires = "ranks")]
    smt: bool,
    /// With --ranks: as bind --threads
    #[arg(long, value_name = "N", requires = "ranks", value_parser = clap::value_parser!(u16).range(1..))]
    threads: Option<u16>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// One for each job, in the order of their starts, such as n1/0-3, or OpenPBS's n1/0*4
    #[arg(required = true)]
    exec_host: Vec<String>,
}

/// One placed job, as the table and the JSON show it.
#[derive(Serialize)]
struct Row {
    id: String,
    host: String,
    slots: Slots,
    /// The number of CPUs, for a job that was given in OpenPBS's form `n1/0*4`.
    #[serde(skip)]
    count: Option<usize>,
    cpus: Cpus,
    mems: Mems,
    why: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    ranks: Option<Vec<plan_ranks::Row>>,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let jobs = args
        .exec_host
        .iter()
        .map(|text| text.parse())
        .collect::<Result<Vec<ExecHost>>>()?;
    let (node_name, mut settings) = host_and_its_settings(call, args.host, &jobs[0])?;
    settings.mode = args.mode.unwrap_or(settings.mode);
    let mut machine = args
        .topology
        .as_deref()
        .map_or_else(machine::this_machine, machine::from_description)?;
    let capacity = limit::for_all_jobs(&machine, settings.memory())?;
    let mut remarks = reserved::remarks(&settings, &machine);
    if settings.mode == Mode::Observe {
        remarks.push(advice(
            "the mode is observe, so these jobs would not be confined, and could use all CPUs",
            "set mode = \"exact\" or \"align\" to have them placed",
        )?);
    }
    machine.set_aside(&Default::default());
    // The `ncpus` that OpenPBS's hook has stored is about this node, so another topology doesn't use it.
    let stored_ncpus = Store::of_this_node()
        .kept_ncpus()
        .filter(|_| args.topology.is_none());
    let ncpus = stored_ncpus.map(|each| each.values().sum());
    settings.slots = args.slots.unwrap_or(settings.slots_for(&machine, ncpus));
    let map = SlotMap::new(&machine, settings.slots, &settings.reserved_on(&machine));
    let memory = args
        .mem
        .as_deref()
        .map(parse_size)
        .transpose()?
        .unwrap_or(0);
    remarks.extend(check_memory(
        memory,
        jobs.len(),
        capacity,
        &settings,
        &node_name,
    )?);
    // OpenPBS's `n1/0*4` means any 4 CPUs, and its 0 is no slot. Such jobs are always aligned.
    let is_openpbs_form = args.exec_host.iter().any(|text| text.contains('*'));
    if is_openpbs_form {
        settings.mode = Mode::Align;
    }

    let gpu_nodes: Vec<u32> = args.gpu_nodes.iter().flat_map(Mems::iter).collect();
    let near = Mems::union_of(&args.gpu_nodes);
    let nodes: Mems = machine.nodes.iter().map(|node| node.id).collect();
    if !near.is_subset(&nodes) {
        let cause = format!(
            "--gpu-nodes has {}, but the NUMA nodes are {nodes}",
            near.without(&nodes)
        );
        return Err(ErrorKind::Input.error(
            cause,
            "name the nodes that nvidia-smi topo -m shows for the GPUs",
        ));
    }
    let busy = args.busy.unwrap_or_default();
    let absent = busy.without(&machine.online().union(&machine.offline));
    if !absent.is_empty() {
        return Err(ErrorKind::Input.error(
            format!("--busy has {absent}, but the CPUs are {}", machine.online()),
            "give the kernel's CPU numbers, as cpusetctl show has them",
        ));
    }
    // The CPUs of `--busy` count as a job that was there first.
    let mut holders = vec![Holder {
        name: "--busy".to_owned(),
        layout: Layout {
            cpus: busy.clone(),
            ..Layout::default()
        },
        ..Holder::default()
    }];
    let division = args.ranks.map(|ranks| Division {
        ranks: ranks as usize,
        smt: args.smt,
        threads: args.threads.map(usize::from),
    });
    let mut rows: Vec<Row> = Vec::new();
    for (job, number) in jobs.iter().zip(1..) {
        let mut place = || {
            let Host {
                name, slots, count, ..
            } = job.host(&node_name).map_err(|error| {
                let cure = "plan one host at a time, and name it with --host; or set node_name to the server's name for this node";
                ErrorKind::Input.error(cpusetctl_linux::text::cause(&error), cure)
            })?;
            if is_openpbs_form && *count == 0 {
                return Err(ErrorKind::Input.error(
                    format!("exec_host doesn't say how many CPUs it has on {name}"),
                    "put the ncpus of its exec_vnode after the *",
                ));
            }
            let exclusive = settings.node_access == NodeAccess::SingleJob;
            let request = Request {
                slots: if is_openpbs_form {
                    (0..(*count).min(MAX_NUMBER as usize) as u32).collect()
                } else {
                    slots.clone()
                },
                exclusive,
                memory,
                near: near.clone(),
                ..Request::default()
            };
            let mut placed =
                placement::place(&machine, &map, settings.policy(), &request, &holders)
                    .map_err(|refusal| refusal.explain(name, &machine, &map))
                    .map_err(ErrorKind::on_input)?;
            let (cpus, mems) = (placed.layout.cpus.clone(), placed.layout.mems.clone());
            // These slot numbers were made up. If they were kept, the next job would seem to share them.
            if is_openpbs_form {
                placed.layout.units.clear();
            }
            holders.push(Holder {
                name: format!("job {number}"),
                layout: placed.layout,
                exclusive,
                stuck: false,
            });
            let divide =
                |division| plan_ranks::rows(&machine, (&cpus, &mems), &gpu_nodes, division);
            anyhow::Ok(Row {
                ranks: division.map(divide).transpose()?,
                id: number.to_string(),
                host: name.clone(),
                slots: slots.clone(),
                count: is_openpbs_form.then_some(*count),
                cpus,
                mems,
                why: placed.why,
            })
        };
        let row = place().with_context(|| format!("job {number}"))?;
        rows.push(row);
    }

    if args.json {
        output::json(&json!({ "jobs": rows, "remarks": remarks }))?;
        return Ok(Outcome::Fine);
    }
    let ink = Ink::for_stdout();
    let held: Vec<_> = rows.iter().map(|row| &row.cpus).collect();
    let lines = rows.iter().enumerate().map(|(index, row)| {
        vec![
            picture::mark(ink, index),
            format!(
                "{}/{}{}",
                row.host,
                row.slots,
                row.count.map_or(String::new(), |count| format!("*{count}"))
            ),
            cell(&row.cpus),
            cell(&row.mems),
            cell(&row.why),
        ]
    });
    let picture = picture::draw(
        ink,
        &machine,
        &held,
        &busy.union(&map.reserved),
        &Cpus::default(),
        None,
    )?;
    let mut text = format!(
        "{picture}\n{}",
        output::table("\tSLOTS\tCPUS\tMEMS\tWHY", lines)?
    );
    for (index, row) in rows.iter().enumerate() {
        if let Some(ranks) = &row.ranks {
            let drawn = plan_ranks::draw(ink, &machine, &row.cpus, ranks)?;
            text += &format!("\nThe ranks of job {}:\n{drawn}", picture::mark(ink, index));
        }
    }
    output::print(&(text + &output::remark_lines(&remarks)))?;
    Ok(Outcome::Fine)
}

/// Checks `--mem`, which is `each` bytes for each of the jobs. `capacity` is the memory that all jobs
/// together can have.
///
/// A request that a real start would refuse is an error. A start accepts any other request, even if
/// the jobs together ask for more than the node has, so that case only gets a remark.
fn check_memory(
    each: u64,
    jobs: usize,
    capacity: u64,
    settings: &Settings,
    host: &str,
) -> Result<Option<Verdict>> {
    if settings.limit_memory && settings.mode != Mode::Observe {
        let share = Share { mem: each, vmem: 0 };
        limit::of_request(share, false, capacity, host).context("job 1")?;
    }
    let wanted = each.saturating_mul(jobs as u64);
    if wanted <= capacity {
        return Ok(None);
    }
    let detail = format!(
        "{} of memory is asked for in all, and {host} has {}mb for jobs: the kernel would kill a job before they had that much, unless it can swap",
        exact_size(wanted),
        capacity >> 20
    );
    let cure = "lower --mem; a --topology description states memory as in [numa(memory=64GiB)]";
    advice(detail, cure).map(Some)
}

/// The host to plan for, and its settings. That is the host of `--host`, if given. Otherwise it is this
/// node, if `node_name` is set or the first job names this node, and else the first job's first host.
fn host_and_its_settings(
    call: &Call,
    named: Option<String>,
    first_job: &ExecHost,
) -> Result<(String, Settings)> {
    let host = match named {
        Some(host) => host,
        None => {
            let own = call.settings()?;
            let name = own.node_name()?;
            if own.node_name.is_some() || first_job.host(&name).is_ok() {
                return Ok((name, own));
            }
            first_job.0[0].name.clone()
        }
    };
    let settings = settings::review::load(&call.config, &host)?.valid()?;
    Ok((host, settings))
}
