//! `cpusetctl setup`

use std::{io::ErrorKind, path::PathBuf, thread, time::Duration};

use anyhow::{Context, Result};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;

use super::{Call, Outcome, output};
use crate::{
    node::{Node, unconfined},
    pbs::{Mom, access},
    placement::Mode,
    problem::Blame,
    settings::Settings,
    setup::{Change, Programs, openpbs, torque},
    sys::{files, privilege},
    text,
};

/// pbs_mom acts on SIGHUP in its main loop, which waits for at most a second.
const RELOAD_TIME: Duration = Duration::from_millis(1500);

#[derive(clap::Args)]
pub struct Args {
    /// The directory that holds mom_priv [default: pbs_home, else /var/spool/torque or /var/spool/pbs]
    #[arg(long, value_name = "DIR")]
    pbs_home: Option<PathBuf>,
    /// Show the changes, and make none
    #[arg(long)]
    dry_run: bool,
    /// Restore the files as they were before setup
    #[arg(long)]
    undo: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(call: &Call, args: Args) -> Result<Outcome> {
    // Backing out has to work whatever state the settings are in.
    let settings =
        call.settings().or_else(|error| if args.undo { Ok(Settings::default()) } else { Err(error) })?;
    let usual = Mom::of(&settings);
    let mom = args.pbs_home.as_ref().map(std::path::absolute).transpose()?.map_or(usual.clone(), Mom::at);
    if !mom.private().is_dir() && !mom.is_openpbs() {
        return Err(Blame::Input.error(
            format!("there is no {}", mom.private().display()),
            "name the mom's home with --pbs-home",
        ));
    }
    if !args.dry_run {
        privilege::require_root("setup")?;
    }
    let node = Node::new(settings, mom);
    if node.mom.is_openpbs() {
        return on_openpbs(&node, &args);
    }
    if std::fs::read_dir(node.mom.private()).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
        let cause = format!("only root can read {}, even for --dry-run", node.mom.private().display());
        return Err(Blame::Node.error(cause, "run it as root"));
    }
    let (changes, mut notes) =
        if args.undo { undo(&node, args.dry_run)? } else { wire(&node, args.dry_run)? };
    if !args.undo && node.mom.home != usual.home {
        let (home, file) = (node.mom.home.display(), node.settings.path.display());
        notes.push(format!("For the other commands to find this mom, add to {file}: pbs_home = \"{home}\""));
    }

    if args.json {
        let changes: Vec<_> = changes
            .iter()
            .map(|change| json!({ "action": change.action(), "path": change.path.to_string_lossy() }))
            .collect();
        output::json(&json!({ "dry_run": args.dry_run, "changes": changes, "notes": notes }))?;
        return Ok(Outcome::Fine);
    }
    let mut lines = Vec::new();
    for change in &changes {
        lines.push(format!("{}{}", if args.dry_run { "would " } else { "" }, change.summary()));
        lines.extend(change.differences().iter().map(|line| format!("    {line}")));
    }
    if changes.is_empty() {
        lines.push("Nothing to change.".to_owned());
    }
    lines.extend(notes.iter().map(|note| text::printable(note)));
    output::print(&(lines.join("\n") + "\n"))?;
    Ok(Outcome::Fine)
}

fn on_openpbs(node: &Node, args: &Args) -> Result<Outcome> {
    let (server, programs) = (node.server(), Programs::find()?);
    if !args.undo {
        privilege::check_roots_alone(&programs.main)
            .and_then(|()| openpbs::check_no_other_manager(&node.mom))
            .context("nothing was changed")?;
    }
    let steps = if args.undo {
        openpbs::unwire(&server)?
    } else {
        openpbs::wire(&server, &programs, &node.settings)?
    };
    let mut notes = Vec::new();
    for step in steps.iter().filter(|_| !args.dry_run) {
        let file = node.mom.home.join("cpusetctl-hook.py");
        step.input.iter().try_for_each(|script| files::replace(&file, script.as_bytes()))?;
        let done = server.qmgr(&step.command, step.input.as_ref().map(|_| file.as_path()));
        files::remove(&file)?;
        match done {
            Err(error) if step.command.starts_with("delete resource") => notes.push(format!(
                "{}. Run setup --undo again once no job has it, even in the history.",
                text::cause(&error)
            )),
            done => drop(done?),
        }
    }
    if !args.undo {
        notes.push(format!(
            "The server sends the hook to every mom. Each needs {}; one without it confines nothing.",
            programs.main.display()
        ));
    }
    let commands: Vec<_> = steps.iter().map(|step| format!("qmgr -c '{}'", step.command)).collect();
    if args.json {
        let changes: Vec<_> =
            commands.iter().map(|command| json!({ "action": "run", "command": command })).collect();
        output::json(&json!({ "dry_run": args.dry_run, "changes": changes, "notes": notes }))?;
    } else {
        let mut lines: Vec<_> = commands
            .iter()
            .map(|command| format!("{}{command}", if args.dry_run { "would run " } else { "" }))
            .collect();
        lines.extend(steps.is_empty().then(|| "Nothing to change.".to_owned()));
        output::print(&([lines, notes].concat().join("\n") + "\n"))?;
    }
    Ok(Outcome::Fine)
}

/// Hooks, then passes for the jobs that missed them, and only then the starter that asks for either.
fn wire(node: &Node, dry_run: bool) -> Result<(Vec<Change>, Vec<String>)> {
    let programs = Programs::find()?;
    let plan = torque::wire(&node.mom, &programs, &node.settings.path)?;
    let mut notes = Vec::new();
    // A node's image is set up in a chroot, which has no cgroups and no running mom.
    let confines_now = node.settings.mode != Mode::Observe && node.mom.running_daemons().next().is_some();
    match programs.check().and_then(|()| if confines_now { node.hierarchy().map(drop) } else { Ok(()) }) {
        Err(error) if dry_run => {
            notes.push(format!("But setup would stop: {}", text::message(&error).replace("\n  ", "; ")))
        }
        checked => checked.context("nothing was changed")?,
    }
    if !dry_run {
        plan.hooks.iter().try_for_each(Change::apply)?;
    }
    let running = unconfined::running_before_setup(node)?;
    if !running.is_empty() {
        let ids: Vec<_> = running.iter().map(|job| job.id.as_str()).collect();
        notes.push(format!(
            "Running already, and left as they are: {}. To confine them now: cpusetctl reconcile --move",
            ids.join(" ")
        ));
    }
    if !dry_run {
        unconfined::admit_running(node, &running)?;
        plan.config.iter().try_for_each(Change::apply)?;
        notes.push(reload(&node.mom)?);
    }
    if node.settings.publishes() {
        let command = access::operator_command(&node.settings.node_name()?);
        notes.push(format!(
            "To publish layouts, this node's root has to be a server operator. On the server, run: {command}"
        ));
    }
    Ok((plan.hooks.into_iter().chain(plan.config).collect(), notes))
}

/// The starter goes first, since it would refuse any job that had missed our prologue.
fn undo(node: &Node, dry_run: bool) -> Result<(Vec<Change>, Vec<String>)> {
    let plan = torque::unwire(&node.mom)?;
    let mut notes = Vec::new();
    if !dry_run && (plan.config.is_some() || !plan.hooks.is_empty()) {
        plan.config.iter().try_for_each(Change::apply)?;
        notes.push(reload(&node.mom)?);
        plan.hooks.iter().try_for_each(Change::apply)?;
    }
    if node.residents()?.iter().any(|resident| resident.cpuset.is_some()) {
        notes.push(
            "Running jobs keep their cpusets, but their new tasks are not confined. Once they have ended, remove those with cpusetctl reconcile, or by a reboot."
                .to_owned(),
        );
    }
    Ok((plan.config.into_iter().chain(plan.hooks).collect(), notes))
}

fn reload(mom: &Mom) -> Result<String> {
    let daemons: Vec<_> = mom.running_daemons().collect();
    if daemons.is_empty() {
        return Ok("pbs_mom is not running, and will read its config when it starts.".to_owned());
    }
    for pid in daemons {
        kill(Pid::from_raw(pid), Signal::SIGHUP)
            .with_context(|| format!("can't send SIGHUP to pbs_mom ({pid})"))?;
    }
    thread::sleep(RELOAD_TIME);
    Ok("pbs_mom was told to read its config again; running jobs go on.".to_owned())
}
