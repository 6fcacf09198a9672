//! `doctor`'s checks of whether a Torque mom is wired, and will keep to that.

use std::{
    fs::Metadata,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::Result;
use cpusetctl_moms::{
    mom_config::directive,
    programs::{Programs, word},
};

use super::permission;
use crate::{
    doctor::{Check, Verdict, advice, fault, fine, skipped, unlisted},
    pbs::ServerNode,
    placement::Mode,
    settings,
    setup::torque::{self as setup, mom_config, support},
    sys::{
        Deadline, files, privilege,
        process::{self, Pid, Process},
    },
    torque::{
        Torque,
        restrictions::check_restrictions,
        wiring::{self, RESTART},
    },
};

/// The mom's default `$prologalarm`, and what it keeps of that for itself.
const ALARM_SECONDS: u64 = 300;
const MOMS_SECONDS: u64 = 10;

pub fn of_wiring(mom: &Torque) -> Vec<Check> {
    vec![
        Check::of("programs", programs(mom)),
        Check::of("hooks", hooks(mom)),
        Check::of("mom config", config(mom)),
        Check::of("running mom", daemon(mom)),
        Check::of("time limits", time_limits(mom)),
        Check::of("mom's limits", own_memory_limits(mom)),
    ]
}

/// `listing` is the server's description of this node.
pub fn of_server(mom: &Torque, listing: Option<&ServerNode>, deadline: Deadline) -> Vec<Check> {
    let verdict = listing.map_or_else(unlisted, |listing| {
        permission::check(mom, listing, deadline)
    });
    vec![Check::of("permission", verdict)]
}

fn programs(mom: &Torque) -> Result<Verdict> {
    let programs = Programs::find()?;
    programs.check()?;
    if mom.settings.mode != Mode::Observe {
        check_restrictions(&mom.home, &programs)?;
    }
    fine(programs.starter.display())
}

fn setup_command(mom: &Torque) -> String {
    let config = if mom.settings.path == Path::new(settings::DEFAULT_PATH) {
        String::new()
    } else {
        format!(" --config {}", word(&mom.settings.path))
    };
    format!(
        "cpusetctl{config} setup --pbs-home {}",
        word(&mom.home.path)
    )
}

fn plan(mom: &Torque) -> Result<Option<setup::Plan>> {
    if !mom.home.private().is_dir() {
        return fault(
            format!("there is no {}", mom.home.private().display()),
            "set pbs_home to the mom's home",
        );
    }
    let can_list = std::fs::read_dir(mom.home.private()).is_ok();
    can_list
        .then(|| setup::wire(&mom.home, &Programs::find()?, &mom.settings.path))
        .transpose()
}

fn hooks(mom: &Torque) -> Result<Verdict> {
    setup::HOOKS
        .iter()
        .try_for_each(|name| wiring::check_moms_hook(&mom.home.private().join(name)))?;
    let Some(plan) = plan(mom)? else {
        return skipped("only root can read the mom's hooks");
    };
    // A site may well keep its hooks at mode 500.
    if let Some(change) = plan.hooks.iter().rfind(|change| !change.is_of_mode_alone()) {
        return fault(
            format!(
                "{} is missing, or is not as setup writes it",
                change.path.display()
            ),
            setup_command(mom),
        );
    }
    wiring::sites_hooks(&mom.home)?
        .iter()
        .try_for_each(|hook| privilege::check_site_script(hook))?;
    fine(format!("in {}", mom.home.private().display()))
}

fn config(mom: &Torque) -> Result<Verdict> {
    let Some(plan) = plan(mom)? else {
        return skipped("only root can read the mom's config");
    };
    let path = mom.home.private().join("config");
    let text = files::read(&path)?.unwrap_or_default();
    if let Some(line) = plan
        .lines
        .iter()
        .find(|line| !mom_config::is_in_force(&text, line))
    {
        return fault(
            format!(
                "{} lacks this line, or overrules it: {line}",
                path.display()
            ),
            setup_command(mom),
        );
    }
    // The mom ignores a config that others can change.
    privilege::check_only_root_can_change(&path)?;
    fine(path.display())
}

fn daemon(mom: &Torque) -> Result<Verdict> {
    if !privilege::is_root() {
        return skipped("only root can ask it");
    }
    let daemons = setup::Daemon::running(mom)?;
    support::check_boards(&mom.home)?;
    daemons.iter().try_for_each(setup::Daemon::check_version)?;
    daemons
        .iter()
        .try_for_each(setup::Daemon::check_delivers_output)?;
    if daemons.is_empty() {
        skipped("pbs_mom is not running")
    } else {
        fine("it answers, and has a copy command")
    }
}

fn own_memory_limits(mom: &Torque) -> Result<Verdict> {
    if !mom.settings.limit_memory {
        return fine("limit_memory is off");
    }
    let path = mom.home.private().join("config");
    let Ok(config) = files::read(&path).map(Option::unwrap_or_default) else {
        return skipped("only root can read the mom's config");
    };
    let mut missing = vec!["$ignmem", "$ignvmem"];
    missing.retain(|name| mom_config::switch(&config, name) != Some(true));
    if missing.is_empty() {
        // `momctl` doesn't tell these two, so only a config that is older than the mom is proof.
        let daemons: Vec<_> = mom.home.running_daemons().collect();
        return match daemons.iter().all(|&pid| started_after_change(pid, &path)) {
            true => fine("its config has $ignmem and $ignvmem, so it sets none"),
            false => skipped(format!(
                "its config has $ignmem and $ignvmem, but is newer than pbs_mom, which can't be asked for them; if they are new, {RESTART}"
            )),
        };
    }
    advice(
        format!(
            "without {}, the mom's own limits on each process act first: malloc fails, and the owner isn't told why",
            missing.join(" and ")
        ),
        format!(
            "put {} true at the top of {}, and {RESTART}",
            missing.join(" true and "),
            path.display()
        ),
    )
}

/// Whether the process began after the last change to the file, and to a link at `path`.
fn started_after_change(pid: Pid, path: &Path) -> bool {
    let Some(daemon) = Process::find(pid) else {
        return false;
    };
    let ticks = process::tick_of(process::uptime()).saturating_sub(daemon.started);
    let started = SystemTime::now() - Duration::from_millis(10 * ticks);
    // Unlike its modification time, a file's change time is not kept by `cp -p` or `rsync`.
    let is_older = |file: Metadata| {
        UNIX_EPOCH + Duration::new(file.ctime() as u64, file.ctime_nsec() as u32) <= started
    };
    [path.metadata(), path.symlink_metadata()]
        .into_iter()
        .all(|file| file.is_ok_and(is_older))
}

fn time_limits(mom: &Torque) -> Result<Verdict> {
    let Ok(config) = files::read(&mom.home.private().join("config")) else {
        return skipped("only root can read the mom's config");
    };
    let in_config = directive(&config.unwrap_or_default(), "$prologalarm")
        .and_then(|seconds| seconds.parse().ok())
        .filter(|&seconds| seconds > 0)
        .unwrap_or(ALARM_SECONDS);
    // The running mom goes by an earlier config until it is restarted, and then by this one.
    let daemons = setup::Daemon::running(mom).unwrap_or_default();
    let in_force = daemons.iter().filter_map(setup::Daemon::prologue_alarm);
    let alarm = in_force.fold(in_config, u64::min);
    let needed = (mom.settings.start_timeout + mom.settings.kill_timeout)
        .as_secs_f64()
        .ceil() as u64;
    let allowed = alarm.saturating_sub(MOMS_SECONDS);
    if needed >= allowed {
        return fault(
            format!(
                "a hook can take {needed} s, but with $prologalarm {alarm} the mom kills it after {allowed} s"
            ),
            format!(
                "put $prologalarm {} in the mom's config and {RESTART}, or lower start_timeout and kill_timeout",
                needed + 2 * MOMS_SECONDS
            ),
        );
    }
    fine(format!(
        "a hook takes at most {needed} of the mom's {allowed} s"
    ))
}
