//! `cpusetctl setup`

use std::path::PathBuf;

use anyhow::Result;
use cpusetctl_linux::{problem::ErrorKind, sys::privilege, text};
use cpusetctl_moms::{PbsMom, PbsNode, openpbs::OpenPbs, torque::Torque};
use cpusetctl_node::privacy;
use cpusetctl_place::Mode;
use serde_json::json;

use super::{Call, Outcome, moms::AnyMom, output};
use crate::setup::{self, Change, openpbs, torque};

#[derive(clap::Args)]
pub struct Args {
    /// The directory that holds mom_priv [default: pbs_home, else /var/spool/torque, /var/lib/torque or /var/spool/pbs]
    #[arg(long, value_name = "DIR")]
    pbs_home: Option<PathBuf>,
    /// Show the changes, and make none
    #[arg(long)]
    dry_run: bool,
    /// As --dry-run, and exit with 1 if setup would change something
    #[arg(long)]
    check: bool,
    /// Restore the files as they were before setup
    #[arg(long)]
    undo: bool,
    /// On OpenPBS: switch the stock cgroups hook off, and look after its jobs; --undo switches it on again
    #[arg(long, conflicts_with = "undo")]
    take_over: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(call: &Call, mut args: Args) -> Result<Outcome> {
    args.dry_run |= args.check;
    // `--undo` has to work whatever state the settings are in.
    let settings = match args.undo {
        true => call.settings_or_defaults().0,
        false => call.settings()?,
    };
    let mom = match &args.pbs_home {
        Some(path) => AnyMom::at(std::path::absolute(path)?, &settings),
        None => AnyMom::detect(&settings),
    };
    // Only Torque needs a `mom_priv` here. OpenPBS is set up on the server's host, which may have
    // no mom.
    if let AnyMom::Torque(Torque { home, .. }) = &mom
        && !home.private().is_dir()
    {
        return Err(ErrorKind::Input.error(
            format!("there is no {}", home.private().display()),
            "name the mom's home with --pbs-home",
        ));
    }
    if !args.dry_run {
        privilege::require_root("setup")?;
    }
    match &mom {
        AnyMom::Torque(_) if args.take_over => Err(ErrorKind::Input.error(
            "--take-over is for OpenPBS, and this mom is Torque's",
            "leave it out",
        )),
        AnyMom::Torque(mom) => on_torque(mom, &args),
        AnyMom::OpenPbs(mom) => on_openpbs(mom, &args),
    }
}

fn on_torque(mom: &Torque, args: &Args) -> Result<Outcome> {
    let run = if args.undo {
        torque::undo
    } else {
        torque::set_up
    };
    let torque::Done {
        changes,
        commands,
        mut notes,
        has_other_work,
        unfinished,
    } = run(&PbsNode::of(mom)?, args.dry_run)?;
    if !args.undo && mom.home.path != AnyMom::detect(mom.settings).get().home().path {
        let (home, file) = (mom.home.path.display(), mom.settings.path.display());
        notes.push(format!(
            "For the other commands to find this mom, add to {file}: pbs_home = \"{home}\""
        ));
    }
    let commands = commands
        .iter()
        .map(|command| format!("qmgr -c '{command}'"));
    let listed = list(args, &Vec::from_iter(commands), &changes);
    finish(mom, args, listed, has_other_work, &notes, unfinished)
}

fn on_openpbs(mom: &OpenPbs, args: &Args) -> Result<Outcome> {
    let done = if args.undo {
        openpbs::undo(mom, args.dry_run)
    } else {
        openpbs::set_up(mom, args.take_over, args.dry_run)
    };
    let openpbs::Done {
        commands,
        changes,
        notes,
        unfinished,
        next_step,
    } = done?;
    if let Some(next_step) = next_step {
        return print_settings(args, &notes, &next_step);
    }
    finish(
        mom,
        args,
        list(args, &commands, &changes),
        false,
        &notes,
        unfinished,
    )
}

/// Lists the commands and the changes to files, as JSON and as text.
fn list(
    args: &Args,
    commands: &[String],
    changes: &[Change],
) -> (Vec<serde_json::Value>, Vec<String>) {
    let (mut objects, mut lines) = (Vec::new(), Vec::new());
    let (would, ran) = if args.dry_run {
        ("would ", "would run ")
    } else {
        ("", "ran ")
    };
    for command in commands {
        objects.push(json!({ "action": "run", "command": command }));
        lines.push(format!("{ran}{command}"));
    }
    for change in changes {
        objects.push(json!({ "action": change.action(), "path": change.path.to_string_lossy() }));
        lines.push(format!("{would}{}", change.summary()));
        lines.extend(
            change
                .differences()
                .iter()
                .map(|line| format!("    {line}")),
        );
    }
    (objects, lines)
}

/// Prints the settings that replace the stock hook. Only they go to standard output, so that it can be
/// saved as a file.
fn print_settings(args: &Args, lines: &[String], next_step: &str) -> Result<Outcome> {
    match args.json {
        true => output::json(
            &json!({ "dry_run": args.dry_run, "changed": false, "changes": [], "notes": lines }),
        )?,
        false => output::print(&(lines.join("\n") + "\n"))?,
    }
    output::complain(next_step);
    Ok(if args.check {
        Outcome::Findings
    } else {
        Outcome::Fine
    })
}

/// Applies `show_other_users` to the files that are already there, and prints what `setup` has
/// done. `objects` and `lines` are the same changes, as JSON and as text. `unfinished` is why some
/// of the work is not done.
fn finish(
    mom: &dyn PbsMom,
    args: &Args,
    (mut objects, mut lines): (Vec<serde_json::Value>, Vec<String>),
    has_other_work: bool,
    notes: &[String],
    unfinished: Option<anyhow::Error>,
) -> Result<Outcome> {
    if !args.undo && unfinished.is_none() {
        let (node, settings) = (PbsNode::of(mom)?, mom.settings());
        let action = if settings.show_other_users {
            "open"
        } else {
            "close"
        };
        for path in setup::privacy::pending(&node) {
            objects.push(json!({ "action": action, "path": path }));
            lines.push(format!(
                "{}{action} each user's jobs in {path} to other users (show_other_users)",
                if args.dry_run { "would " } else { "" }
            ));
        }
        if !args.dry_run {
            privacy::follow_setting(&node);
        }
    }
    let changed = has_other_work || !objects.is_empty();
    if args.json {
        output::json(
            &json!({ "dry_run": args.dry_run, "changed": changed, "changes": objects, "notes": notes }),
        )?;
    } else {
        if !changed && unfinished.is_none() {
            lines.push("Nothing to change.".to_owned());
        }
        lines.extend(notes.iter().map(|note| text::printable(note)));
        if changed && unfinished.is_none() && !args.dry_run && !args.undo {
            lines.push(match mom.settings().mode {
                Mode::Observe => "Done. The mode is observe, so jobs are not confined. Later, see cpusetctl history --harm.",
                _ => "Done. To check a node, run cpusetctl doctor there.",
            }.to_owned());
        }
        output::print(&(lines.join("\n") + "\n"))?;
    }
    match unfinished {
        Some(error) => Err(error),
        None if args.check && changed => Ok(Outcome::Findings),
        None => Ok(Outcome::Fine),
    }
}
