//! `cpusetctl setup`

use std::{io::ErrorKind, path::PathBuf};

use anyhow::{Context, Result};
use serde_json::json;

use super::{Call, Outcome, output};
use crate::{
    doctor,
    node::Node,
    pbs::Mom,
    problem::Blame,
    settings::Settings,
    setup::{
        Programs, openpbs,
        torque::{self, Done},
    },
    sys::{files, privilege},
    text,
};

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
    let settings = call.settings().or_else(|error| {
        if args.undo {
            Ok(Settings::default())
        } else {
            Err(error)
        }
    })?;
    let usual = Mom::of(&settings);
    let mom = args
        .pbs_home
        .as_ref()
        .map(std::path::absolute)
        .transpose()?
        .map_or(usual.clone(), Mom::at);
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
    if std::fs::read_dir(node.mom.private())
        .is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
    {
        let cause = format!(
            "only root can read {}, even for --dry-run",
            node.mom.private().display()
        );
        return Err(Blame::Node.error(cause, "run it as root"));
    }
    let Done {
        changes,
        mut notes,
        unfinished,
    } = if args.undo {
        torque::undo(&node, args.dry_run)?
    } else {
        torque::set_up(&node, args.dry_run)?
    };
    notes.extend(doctor::memory_advice(&node).filter(|_| !args.undo));
    let outcome = unfinished.map_or(Ok(Outcome::Fine), Err);
    if !args.undo && node.mom.home != usual.home {
        let (home, file) = (node.mom.home.display(), node.settings.path.display());
        notes.push(format!(
            "For the other commands to find this mom, add to {file}: pbs_home = \"{home}\""
        ));
    }

    if args.json {
        let changes: Vec<_> = changes
            .iter()
            .map(|change| json!({ "action": change.action(), "path": change.path.to_string_lossy() }))
            .collect();
        output::json(&json!({ "dry_run": args.dry_run, "changes": changes, "notes": notes }))?;
        return outcome;
    }
    let mut lines = Vec::new();
    for change in &changes {
        lines.push(format!(
            "{}{}",
            if args.dry_run { "would " } else { "" },
            change.summary()
        ));
        lines.extend(
            change
                .differences()
                .iter()
                .map(|line| format!("    {line}")),
        );
    }
    if changes.is_empty() && outcome.is_ok() {
        lines.push("Nothing to change.".to_owned());
    }
    lines.extend(notes.iter().map(|note| text::printable(note)));
    output::print(&(lines.join("\n") + "\n"))?;
    outcome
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
    let (mut notes, mut busy) = (Vec::new(), Vec::new());
    for step in steps.iter().filter(|_| !args.dry_run) {
        let file = node.mom.home.join("cpusetctl-hook.py");
        step.input
            .iter()
            .try_for_each(|script| files::replace(&file, script.as_bytes()))?;
        let done = server.qmgr(&step.command, step.input.as_ref().map(|_| file.as_path()));
        files::remove(&file)?;
        match done {
            Err(error) if step.command.starts_with("delete resource") => {
                busy.push(text::cause(&error))
            }
            done => drop(done?),
        }
    }
    if !args.undo {
        notes.push(format!(
            "The server sends the hook to every mom. Each needs {}; one without it confines nothing.",
            programs.main.display()
        ));
        notes.extend(doctor::memory_advice(node));
    }
    let commands: Vec<_> = steps
        .iter()
        .map(|step| format!("qmgr -c '{}'", step.command))
        .collect();
    if args.json {
        let changes: Vec<_> = commands
            .iter()
            .map(|command| json!({ "action": "run", "command": command }))
            .collect();
        output::json(&json!({ "dry_run": args.dry_run, "changes": changes, "notes": notes }))?;
    } else {
        let mut lines: Vec<_> = commands
            .iter()
            .map(|command| format!("{}{command}", if args.dry_run { "would run " } else { "" }))
            .collect();
        lines.extend(steps.is_empty().then(|| "Nothing to change.".to_owned()));
        output::print(&([lines, notes].concat().join("\n") + "\n"))?;
    }
    if busy.is_empty() {
        return Ok(Outcome::Fine);
    }
    Err(Blame::Node.error(
        format!(
            "the hook is gone and jobs run as before, but resources are left: {}",
            busy.join("; ")
        ),
        "run setup --undo again once no job has them, even in the history",
    ))
}
