//! Makes the changes that `mod.rs` has planned, in an order in which a busy mom loses no job.

use std::{fs, io};

use anyhow::{Context, Result};
use cpusetctl_linux::{
    problem::{ErrorKind, Subject},
    text,
};
use cpusetctl_moms::{
    PbsNode,
    programs::Programs,
    torque::{restrictions::check_restrictions, wiring::RESTART},
    unconfined,
};
use cpusetctl_pbs::MomHome;
use cpusetctl_place::Mode;

use super::{
    Daemon,
    daemon::{Pins, finish_reload},
    server, support, unit,
};
use crate::setup::{Change, parent};

/// What `setup` has done, or would do.
pub struct Done {
    pub changes: Vec<Change>,
    /// The commands for `qmgr -c`.
    pub commands: Vec<String>,
    pub notes: Vec<String>,
    /// There is work besides the changes to files: the mom has to read its config, or running jobs
    /// need their tickets.
    pub has_other_work: bool,
    /// Why some of the work is not done, or would not be.
    pub unfinished: Option<anyhow::Error>,
}

/// Wires the mom. The starter refuses a task whose job has no ticket, so the order matters:
///
/// 1. The server's entry for the node and the mom's unit, which the first job already needs.
/// 2. The hooks, which give each new job its ticket.
/// 3. Tickets for the jobs that are running already.
/// 4. The config, which brings in the starter.
pub fn set_up(node: &PbsNode, dry_run: bool) -> Result<Done> {
    prepare(node.mom.home(), dry_run)?;
    let programs = Programs::find()?;
    let replaces_limits = super::replaces_moms_limits(node);
    let plan = super::wire(
        node.mom.home(),
        &programs,
        &node.settings.path,
        replaces_limits,
    )?;
    let checked = programs
        .check()
        .and_then(|()| support::check_boards(node.mom.home()))
        .and_then(|()| check_node(node, &programs))
        .and_then(|()| Daemon::running(node.mom))
        .and_then(|daemons| {
            daemons.iter().try_for_each(Daemon::check_version)?;
            let damage = daemons
                .iter()
                .filter_map(|daemon| daemon.check_delivers_output().err());
            let damage: Vec<_> = damage.collect();
            // A killed `setup` can have written the config without telling the mom.
            let is_due = |daemon: &Daemon| plan.config.is_some() || !daemon.has_our_config();
            Ok((with_pins(daemons.into_iter().filter(is_due))?, damage))
        });
    let ((reloads, damage), mut unfinished) = match checked {
        Err(error) if dry_run => (Default::default(), Some(error.context("setup would stop"))),
        checked => (checked.context("nothing was changed")?, None),
    };
    let (on_server, on_unit) = match is_about_to_confine(node) {
        true => (server::wire(node), unit::wire(node)?),
        false => Default::default(),
    };
    if !dry_run {
        on_server.apply(node)?;
        unit::apply(node, &on_unit)?;
        plan.hooks.iter().try_for_each(Change::apply)?;
    }
    let (running, mut notes) = (unconfined::ticketless(node)?, Vec::new());
    if !running.is_empty() {
        let ids: Vec<_> = running.iter().map(|job| job.id.as_str()).collect();
        let how = match node.settings.mode {
            Mode::Observe => "",
            _ => " To confine them now: cpusetctl reconcile --move",
        };
        notes.push(format!(
            "Running already, and left as they are: {}.{how}",
            ids.join(" ")
        ));
    }
    if !dry_run {
        unconfined::let_running_pass(node, &running, node.settings.start_deadline())?;
        plan.config.iter().try_for_each(Change::apply)?;
        if plan.config.is_some() || !reloads.is_empty() {
            unfinished = reload(&reloads, true, &mut notes).err();
        }
    } else if plan.config.is_none() && !reloads.is_empty() {
        notes.push("pbs_mom has yet to read its config.".to_owned());
    }
    notes.extend(damage.into_iter().map(|error| {
        format!(
            "Before this run, {}",
            text::message(&error).replace("\n  ", "; ")
        )
    }));
    notes.extend(on_server.notes);
    Ok(Done {
        has_other_work: !reloads.is_empty() || !running.is_empty(),
        changes: itertools::chain!(on_unit, plan.hooks, plan.config).collect(),
        commands: on_server.commands,
        notes,
        unfinished,
    })
}

/// Unwires the mom. The config goes before the hooks, because the starter would refuse any job that
/// had missed our prologue.
pub fn undo(node: &PbsNode, dry_run: bool) -> Result<Done> {
    prepare(node.mom.home(), dry_run)?;
    let plan = super::unwire(node.mom.home())?;
    let is_needed = plan.config.is_some() || !plan.hooks.is_empty();
    let reloads = if is_needed {
        Daemon::running(node.mom)
            .and_then(with_pins)
            .context("nothing was changed")?
    } else {
        Vec::new()
    };
    // An old mom goes on calling our starter until it restarts, so our hooks have to stay until
    // then. The store remembers such a daemon for the next `setup --undo`.
    let awaited = node.store.facts().awaiting_restart;
    let old = reloads
        .iter()
        .map(|(daemon, _)| daemon)
        .filter(|daemon| daemon.keeps_its_starter());
    let keeping_starter: Vec<_> = old
        .map(|old| old.identity)
        .filter(|old| plan.config.is_some() || awaited.contains(old))
        .collect();
    let mut unfinished = (!keeping_starter.is_empty()).then(|| {
        ErrorKind::Node.error(
            "this version of pbs_mom keeps its job starter until it restarts, so our hooks have to stay until then",
            format!("{RESTART}, and run setup --undo again"),
        )
    });
    let mut notes = Vec::new();
    if !dry_run && is_needed {
        if !keeping_starter.is_empty() {
            let gate = node.lock(node.settings.start_deadline())?;
            gate.amend_facts(|facts| facts.awaiting_restart.extend(keeping_starter))?;
        }
        plan.config.iter().try_for_each(Change::apply)?;
        unfinished = unfinished.or_else(|| reload(&reloads, false, &mut notes).err());
    }
    let (hooks, on_unit, mut on_server) = match unfinished {
        None => (plan.hooks, unit::unwire(node)?, server::unwire(node)?),
        Some(_) => Default::default(),
    };
    if !dry_run && unfinished.is_none() {
        hooks.iter().try_for_each(Change::apply)?;
        unit::apply(node, &on_unit)?;
        on_server.apply_undo(node)?;
    }
    notes.extend(on_server.notes);
    if unfinished.is_none() && node.all()?.iter().any(|job| job.cgroup.is_some()) {
        notes.push(
            "Running jobs keep their cpusets, but their new tasks are not confined. Once they have ended, remove those with cpusetctl reconcile, or by a reboot."
                .to_owned(),
        );
    }
    Ok(Done {
        has_other_work: false,
        changes: itertools::chain!(plan.config, hooks, on_unit).collect(),
        commands: on_server.commands,
        notes,
        unfinished,
    })
}

/// Checks that the caller can read the mom's files, and finishes a reload that a killed `setup` has
/// left half done.
fn prepare(mom: &MomHome, dry_run: bool) -> Result<()> {
    let private = mom.private();
    if fs::read_dir(&private).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied) {
        let cause = format!(
            "only root can read {}, even for --dry-run or --check",
            private.display()
        );
        return Err(Subject::NeedsRoot.mark(ErrorKind::Node.error(cause, "run it as root")));
    }
    if dry_run { Ok(()) } else { finish_reload(mom) }
}

/// False in observe mode, and in a node's image. An image is set up in a chroot, which has no
/// cgroups and no running mom.
fn is_about_to_confine(node: &PbsNode) -> bool {
    node.settings.mode != Mode::Observe && node.mom.home().running_daemons().next().is_some()
}

/// Refuses a node on which starts would fail.
fn check_node(node: &PbsNode, programs: &Programs) -> Result<()> {
    if !is_about_to_confine(node) {
        return Ok(());
    }
    node.hierarchy()?;
    check_restrictions(node.mom.home(), programs)?;
    parent::check_against_reserved(node, node.settings.start_deadline())
}

/// A running mom, with the values that its reload has to keep.
type Reload<'a> = (Daemon<'a>, Pins);

fn with_pins<'a>(daemons: impl IntoIterator<Item = Daemon<'a>>) -> Result<Vec<Reload<'a>>> {
    daemons
        .into_iter()
        .map(|daemon| daemon.pins().map(|pins| (daemon, pins)))
        .collect()
}

fn reload(reloads: &[Reload], is_wired: bool, notes: &mut Vec<String>) -> Result<()> {
    reloads
        .iter()
        .try_for_each(|(daemon, pins)| daemon.reload(pins, is_wired))?;
    notes.push(match reloads {
        [] => "pbs_mom is not running, and will read its config when it starts.".to_owned(),
        _ => "pbs_mom has read its config again, and has kept its other settings; running jobs go on."
            .to_owned(),
    });
    Ok(())
}
