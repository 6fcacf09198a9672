//! `cpusetctl doctor --cluster`: says whether every node is well, from one call of `pbsnodes`.

use std::{cmp::Reverse, path::PathBuf};

use anyhow::Result;
use cpusetctl_inspect::{
    audit::fleet::{self, Fleet, Health, Member, Norm},
    saved::Saved,
};
use cpusetctl_linux::{
    sys::process,
    text::{self, printable},
};
use cpusetctl_pbs::{Flavor, report, server::Listing};
use itertools::Itertools;
use serde::Serialize;

use super::{
    Call, Outcome, host_list,
    output::{self, ALARM, Ink, cell},
    sources,
};

/// The table's list of hosts is cut here. The lines below the table name every host that needs a look.
const LONGEST_HOSTS: usize = 60;
/// Reasons can name a job or quote a site's check, so that each node has its own. Past this many of
/// one kind, the remaining nodes share a line.
const MOST_REASONS: usize = 10;

#[derive(Serialize)]
struct Json<'a> {
    nodes: &'a [Member<'a>],
    usual: Norm<'a>,
    this_host: Norm<'a>,
    findings: usize,
    damaged: &'a [String],
    notes: &'a [String],
}

pub fn run(call: &Call, files: &[PathBuf], json: bool) -> Result<Outcome> {
    let (settings, _) = call.settings_to_look()?;
    let mut live = Saved::default();
    let saved = match files.is_empty() {
        true => sources::ask(&settings, &[Listing::Vnodes], &mut live).map(|()| &live)?,
        false => sources::read(files, &settings, Listing::Hosts)?,
    };
    let (damage, failure) = sources::damage(saved);
    if saved.nodes.is_empty() {
        return Err(failure.unwrap_or_else(|| sources::lacks_nodes(saved)));
    }
    let (own, _) = call.profile();
    let this_host = Norm {
        release: Some(&own.release),
        file: Some(&own.file),
    };
    let now = files.is_empty().then(process::now);
    let fleet = fleet::judge(&saved.nodes, now, this_host);
    let findings = fleet.members.iter().filter(|it| it.is_finding()).count();
    if json {
        output::json(&Json {
            nodes: &fleet.members,
            usual: fleet.usual,
            this_host,
            findings,
            damaged: &damage,
            notes: &saved.notes,
        })?;
    } else {
        let ink = Ink::for_stdout();
        let mut text = table(ink, &fleet.members)? + "\n";
        text += &remarks(ink, &fleet, saved.nodes[0].flavor);
        text += &totals(&fleet.members, findings);
        text += &format!("; this host's settings file: {}\n", own.file);
        text += &output::damage_lines(&damage);
        text += &sources::note_lines(&saved.notes);
        output::print(&text)?;
    }
    let outcome = if findings > 0 {
        Outcome::Findings
    } else {
        Outcome::Fine
    };
    failure.map_or(Ok(outcome), Err)
}

fn hosts(members: &[&Member]) -> String {
    printable(&host_list::fold(members.iter().map(|it| it.name)))
}

/// Groups the members by `key`, with the largest group first.
fn groups<'a, K: Ord + std::hash::Hash>(
    members: impl Iterator<Item = &'a Member<'a>>,
    key: impl Fn(&'a Member) -> K,
) -> Vec<Vec<&'a Member<'a>>> {
    let groups = members
        .into_group_map_by(|member| key(member))
        .into_values();
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|group| (Reverse(group.len()), key(group[0])));
    groups
}

/// A row for each kind of node. The kinds that are well come first.
fn table(ink: Ink, members: &[Member]) -> Result<String> {
    let mut kinds = groups(members.iter(), |it| {
        let kind = (it.release, it.mode, it.settings, it.file);
        (it.health as u8, it.set_aside, kind)
    });
    kinds.sort_by_key(|kind| (kind[0].set_aside, kind[0].is_finding(), kind[0].health));
    let row = |kind: &Vec<&Member>| {
        let it = kind[0];
        let paint = |is_odd: bool, text: &str| {
            ink.paint(
                if is_odd && !it.set_aside { ALARM } else { "" },
                &cell(&text),
            )
        };
        let field = |is_odd: bool, value: Option<&str>| {
            let mark = if is_odd { "*" } else { "" };
            paint(is_odd, &format!("{}{mark}", value.unwrap_or("")))
        };
        let aside = if it.set_aside { ", offline" } else { "" };
        let health = format!("{}{aside}", <&str>::from(it.health));
        vec![
            kind.len().to_string(),
            field(it.release_differs, it.release),
            field(false, it.mode),
            field(false, it.settings),
            field(it.file_differs, it.file),
            paint(it.health > Health::Unknown, &health),
            text::cut(&hosts(kind), LONGEST_HOSTS),
        ]
    };
    let header = "NODES\tRELEASE\tMODE\tSETTINGS\tFILE\tHEALTH\tHOSTS";
    output::table(header, kinds.iter().map(row))
}

/// Names the nodes that need a look, with the reason and the cure. The nodes that are set aside come last.
fn remarks(ink: Ink, fleet: &Fleet, flavor: Flavor) -> String {
    let in_service = || fleet.members.iter().filter(|it| !it.set_aside);
    let mut text = String::new();
    let mut add = |label: &str, lines: Vec<String>, cure: Option<&str>| {
        let label = ink.paint(cure.map_or("", |_| ALARM), label);
        text.extend(lines.iter().map(|line| format!("{label}: {line}\n")));
        let cure = cure.filter(|_| !lines.is_empty());
        text.extend(cure.map(|cure| format!("  mend it with: {cure}\n")));
    };
    for health in in_service().map(|it| it.health).sorted().dedup() {
        let lines = by_reason(in_service().filter(|it| it.health == health));
        add(health.into(), lines, cure(health, flavor));
    }
    let odd_ones =
        |what: &str, usual: Option<&str>, own: for<'a> fn(&Member<'a>) -> Option<&'a str>| {
            let odd = Vec::from_iter(in_service().filter(|it| own(it).is_some()));
            let values = odd.iter().filter_map(|it| own(it)).unique().join(", ");
            let (values, usual) = (text::cut(&values, LONGEST_HOSTS), usual.unwrap_or(""));
            let words = printable(&format!("{what} {values}, where the usual one is {usual}"));
            Vec::from_iter((!odd.is_empty()).then(|| format!("{}: {words}", hosts(&odd))))
        };
    add(
        "differs",
        odd_ones("release", fleet.usual.release, |it| {
            it.release.filter(|_| it.release_differs)
        }),
        Some("install one release on every node"),
    );
    add(
        "differs",
        odd_ones("settings file", fleet.usual.file, |it| {
            it.file.filter(|_| it.file_differs)
        }),
        Some(
            "give every node the same file, with a [node.\"PATTERN\"] section for what is meant to differ",
        ),
    );
    add(
        "offline",
        by_reason(fleet.members.iter().filter(|it| it.set_aside)),
        None,
    );
    text
}

/// A line `HOSTS: REASON` for each reason.
fn by_reason<'a>(members: impl Iterator<Item = &'a Member<'a>>) -> Vec<String> {
    let mut groups = groups(members.filter(|it| it.reason.is_some()), |it| &it.reason);
    let rest = groups.split_off(groups.len().min(MOST_REASONS)).concat();
    let line = |group: &Vec<&Member>| {
        let reason = group[0].reason.as_deref().unwrap_or("");
        format!("{}: {}", hosts(group), printable(reason))
    };
    let rest =
        (!rest.is_empty()).then(|| format!("{}: other reasons, which --json gives", hosts(&rest)));
    groups.iter().map(line).chain(rest).collect()
}

fn cure(health: Health, flavor: Flavor) -> Option<&'static str> {
    Some(match (health, flavor) {
        (Health::Ok, _) => return None,
        (Health::Unknown, _) => report::CURE_FOR_CUT,
        (Health::Fault, _) => "cpusetctl doctor on the node",
        (Health::Down, _) => "start its pbs_mom, or mark it as known with pbsnodes -o NODE",
        (Health::Silent, _) => "check the node's clock, and run cpusetctl doctor there",
        (Health::NotSetUp, Flavor::Torque) => {
            "install cpusetctl on the node, and run cpusetctl setup there; a report comes with the mom's next status"
        }
        (Health::NotSetUp, Flavor::OpenPbs) => {
            "install cpusetctl on the node, and run cpusetctl setup on the server's host; a report comes within two minutes"
        }
    })
}

fn totals(members: &[Member], findings: usize) -> String {
    let aside = members.iter().filter(|it| it.set_aside).count();
    format!(
        "nodes: {}, that need a look: {findings}, offline: {aside}",
        members.len()
    )
}
