//! `cpusetctl nodes`: shows where the cluster has free CPUs and GPUs.

use std::path::PathBuf;

use anyhow::Result;
use cpusetctl_inspect::{
    audit::room::{self, Largest, Room},
    saved::Saved,
};
use cpusetctl_linux::text::{counted, printable};
use cpusetctl_pbs::{Flavor, server::Listing};
use cpusetctl_settings::{NodeAccess, Settings};
use serde::Serialize;

use super::{
    Call, Outcome,
    output::{self, ALARM, Ink, cell, known},
    sources,
};

/// The most characters in a node's bar. On a node with more CPUs, a character stands for several.
const LONGEST_BAR: usize = 40;

#[derive(clap::Args)]
pub struct Args {
    /// List only the nodes that have a free CPU
    #[arg(long)]
    free: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Saved output of pbsnodes, and for Torque's GPUs also of qstat -f; - is standard input [default: ask the server]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
}

#[derive(Serialize)]
struct Json<'a> {
    nodes: &'a [&'a Room],
    largest_job: Largest,
    damaged: &'a [String],
    notes: &'a [String],
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    let (settings, _) = call.settings_to_look()?;
    let mut live = Saved::default();
    let saved = if args.files.is_empty() {
        ask_server(&settings, &mut live).map(|()| &mut live)?
    } else {
        sources::read(&args.files, &settings, Listing::Vnodes)?
    };
    let (damage, failure) = sources::damage(saved);
    if saved.nodes.is_empty() && !args.files.is_empty() {
        return Err(failure.unwrap_or_else(|| sources::lacks_nodes(saved)));
    }
    let rooms = room::rooms(
        &saved.jobs,
        &saved.nodes,
        settings.node_access == NodeAccess::SingleJob,
    );
    let has_slots = saved.nodes.iter().any(|node| node.flavor == Flavor::Torque);
    // The output can then reuse the memory of the records.
    (saved.jobs, saved.nodes) = Default::default();
    let listed: Vec<_> = rooms
        .iter()
        .filter(|room| !args.free || room.free_cpus != Some(0))
        .collect();
    let largest_job = room::largest(&rooms);
    if args.json {
        output::json(&Json {
            nodes: &listed,
            largest_job,
            damaged: &damage,
            notes: &saved.notes,
        })?;
    } else {
        let mut text = table(&listed, has_slots)? + "\n" + &totals(&rooms, &largest_job);
        text += &output::damage_lines(&damage);
        text += &sources::note_lines(&saved.notes);
        output::print(&text)?;
    }
    failure.map_or(Ok(Outcome::Fine), Err)
}

/// Asks for the nodes, and for the jobs only if a count of free GPUs depends on them. Listing a
/// large server's jobs takes long, and only Torque's GPUs can need it.
fn ask_server(settings: &Settings, saved: &mut Saved) -> Result<()> {
    saved.skips_status = true;
    sources::ask(settings, &[Listing::Vnodes], saved)?;
    if room::rooms(&saved.jobs, &saved.nodes, false)
        .iter()
        .any(|room| room.free_gpus.is_none())
    {
        sources::ask(settings, &[Listing::Jobs], saved)?;
    }
    Ok(())
}

fn table(rooms: &[&Room], has_slots: bool) -> Result<String> {
    let (ink, has_gpus) = (Ink::for_stdout(), rooms.iter().any(|room| room.gpus > 0));
    let out_of =
        |free: Option<usize>, all| format!("{} of {all}", known(free, |free| free.to_string()));
    let row = |room: &&Room| {
        let is_out = ["down", "offline", "unknown", "stale"]
            .iter()
            .any(|word| room.state.contains(word));
        let mut cells = vec![
            cell(&room.name),
            bar(ink, room),
            ink.paint(if is_out { ALARM } else { "" }, &cell(&room.state)),
            known(room.cpus, |cpus| out_of(room.free_cpus, cpus)),
        ];
        cells.extend(has_gpus.then(|| match room.gpus {
            0 => String::new(),
            gpus => out_of(room.free_gpus, gpus),
        }));
        cells.push(printable(room.reason.as_deref().unwrap_or("")));
        cells
    };
    let gpus = if has_gpus { "\tFREE GPUS" } else { "" };
    let has_reasons = rooms.iter().any(|room| room.reason.is_some());
    let reason = if has_reasons { "REASON" } else { "" };
    let units = if has_slots { "SLOTS" } else { "CPUS" };
    output::table(
        &format!("NODE\t{units}\tSTATE\tFREE CPUS{gpus}\t{reason}"),
        rooms.iter().map(row),
    )
}

/// Draws a node's CPUs. `#` is in use, `.` is free, and `-` is neither, as on a node that is
/// offline. Even a single free or used CPU gets a character.
fn bar(ink: Ink, room: &Room) -> String {
    let (Some(cpus @ 1..), Some(used), Some(free)) = (room.cpus, room.used_cpus, room.free_cpus)
    else {
        return String::new();
    };
    let width = cpus.min(LONGEST_BAR);
    let scaled = |count: usize| ((count * width + cpus / 2) / cpus).max(count.min(1));
    let free = scaled(free).min(width - usize::from(used > 0));
    let used = scaled(used).min(width - free);
    let parts = [
        ("34", "#", used),
        ("32", ".", free),
        ("2", "-", width - used - free),
    ];
    let parts = parts.iter().filter(|(.., count)| *count > 0);
    parts
        .map(|(style, sign, count)| ink.paint(style, &sign.repeat(*count)))
        .collect()
}

fn totals(rooms: &[Room], largest: &Largest) -> String {
    let sum = |count: fn(&Room) -> Option<usize>| {
        let at_least = if rooms.iter().any(|room| count(room).is_none()) {
            "+"
        } else {
            ""
        };
        format!(
            "{}{at_least}",
            rooms.iter().filter_map(count).sum::<usize>()
        )
    };
    let with_room = sum(|room| Some(room.free_cpus?.min(1)));
    let mut text = format!(
        "nodes: {}, with room: {with_room}; CPUs: {}, in use (#): {}, free (.): {}",
        rooms.len(),
        sum(|room| room.cpus),
        sum(|room| room.used_cpus),
        sum(|room| room.free_cpus),
    );
    if rooms.iter().any(|room| room.gpus > 0) {
        text += &format!(
            "; GPUs: {}, free: {}",
            sum(|room| Some(room.gpus)),
            sum(|room| room.free_gpus)
        );
    }
    let Largest {
        on_one_node,
        nodes,
        cpus_each,
        is_at_least,
    } = *largest;
    text += "\nthe largest job that fits now: ";
    let on_one_node = counted(on_one_node, "CPUs");
    text += &match nodes {
        0 if is_at_least => "unknown".to_owned(),
        0 => "none".to_owned(),
        1 => format!("{on_one_node} on one node"),
        _ => format!("{on_one_node} on one node, or {cpus_each} on each of {nodes} nodes"),
    };
    if is_at_least {
        text += if nodes > 0 {
            "; a larger one may fit"
        } else {
            ""
        };
        text += "\nnote: the input doesn't tell every node's free CPUs; all of pbsnodes -a, or on OpenPBS of pbsnodes -av, does";
    }
    text + "\n"
}
