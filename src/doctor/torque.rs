//! Checks that a Torque mom is wired, and that its other settings don't get in our way.

use std::{
    fs::Metadata,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::Result;
use cpusetctl_linux::sys::{
    files, privilege,
    process::{self, Pid, Process},
};
use cpusetctl_moms::{
    PbsNode,
    mom_config::{directive, directives},
    programs::{Programs, quoted},
    torque::{
        restrictions::check_restrictions,
        wiring::{self, RESTART},
    },
};
use cpusetctl_place::Mode;
use cpusetctl_settings as settings;

use crate::{
    doctor::{Check, Verdict, advice, fault, fine, skipped},
    setup::{
        torque as setup,
        torque::{mom_config, support},
    },
};

/// The mom's default `$prologalarm`.
const ALARM_SECONDS: u64 = 300;
/// The mom kills a hook this long before `$prologalarm` is up.
const MOMS_SECONDS: u64 = 10;

pub fn checks(node: &PbsNode) -> Vec<Check> {
    vec![
        Check::of("programs", programs(node)),
        Check::of("hooks", hooks(node)),
        Check::of("mom config", config(node)),
        Check::of("running mom", daemon(node)),
        Check::of("time limits", time_limits(node)),
        Check::of("mom's limits", own_memory_limits(node)),
    ]
}

fn programs(node: &PbsNode) -> Result<Verdict> {
    let programs = Programs::find()?;
    programs.check()?;
    if node.settings.mode != Mode::Observe {
        check_restrictions(node.mom.home(), &programs)?;
    }
    fine(programs.starter.display())
}

fn setup_command(node: &PbsNode) -> String {
    let config = if node.settings.path == Path::new(settings::DEFAULT_PATH) {
        String::new()
    } else {
        format!(" --config {}", quoted(&node.settings.path))
    };
    format!(
        "cpusetctl{config} setup --pbs-home {}",
        quoted(&node.mom.home().path)
    )
}

/// Returns what `setup` would change, or `None` if the caller may not read the mom's files.
fn plan(node: &PbsNode) -> Result<Option<setup::Plan>> {
    if !node.mom.home().private().is_dir() {
        return fault(
            format!("there is no {}", node.mom.home().private().display()),
            "set pbs_home to the mom's home",
        );
    }
    let can_list = std::fs::read_dir(node.mom.home().private()).is_ok();
    can_list
        // `own_memory_limits` checks the lines on memory, whose absence is no fault.
        .then(|| {
            setup::wire(
                node.mom.home(),
                &Programs::find()?,
                &node.settings.path,
                false,
            )
        })
        .transpose()
}

fn hooks(node: &PbsNode) -> Result<Verdict> {
    setup::HOOKS
        .iter()
        .try_for_each(|name| wiring::check_moms_hook(&node.mom.home().private().join(name)))?;
    let Some(plan) = plan(node)? else {
        return skipped("only root can read the mom's hooks");
    };
    // A difference in mode alone is no fault, because a site may keep its hooks at mode 500.
    if let Some(change) = plan.hooks.iter().rfind(|change| !change.is_of_mode_alone()) {
        return fault(
            format!(
                "{} is missing, or is not as setup writes it",
                change.path.display()
            ),
            setup_command(node),
        );
    }
    wiring::sites_hooks(node.mom.home())?
        .iter()
        .try_for_each(|hook| privilege::check_site_script(hook))?;
    fine(format!("in {}", node.mom.home().private().display()))
}

fn config(node: &PbsNode) -> Result<Verdict> {
    let Some(plan) = plan(node)? else {
        return skipped("only root can read the mom's config");
    };
    let path = node.mom.home().private().join("config");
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
            setup_command(node),
        );
    }
    let is_ours = |value: &str| value.contains("cpusetctl");
    if directives(&text, "varattr").any(is_ours)
        && !plan.lines.iter().any(|line| line.starts_with("varattr"))
    {
        let cause = format!(
            "our line varattr in {} hides the site's own",
            path.display()
        );
        return fault(cause, setup_command(node));
    }
    // The mom ignores a config that others can change.
    privilege::check_only_root_can_change(&path)?;
    fine(path.display())
}

fn daemon(node: &PbsNode) -> Result<Verdict> {
    if !privilege::is_root() {
        return skipped("only root can ask it");
    }
    let daemons = setup::Daemon::running(node.mom)?;
    support::check_boards(node.mom.home())?;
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

fn own_memory_limits(node: &PbsNode) -> Result<Verdict> {
    let path = node.mom.home().private().join("config");
    let Ok(config) = files::read(&path).map(Option::unwrap_or_default) else {
        return skipped("only root can read the mom's config");
    };
    let has_our_lines = mom_config::has_our_lines_to_ignore_memory(&config);
    if !setup::replaces_moms_limits(node) {
        return match has_our_lines {
            true => advice(
                "setup has switched them off, but cpusetctl no longer limits memory either",
                setup_command(node),
            ),
            false => fine("they stay, since cpusetctl limits no memory here"),
        };
    }
    if !mom_config::lines_to_ignore_memory(&config).is_empty() {
        return advice(
            "without $ignmem and $ignvmem, the mom's own limits on each process act first: malloc fails, and the owner isn't told why",
            format!(
                "{} # which adds them unless only some queues have limit_memory",
                setup_command(node)
            ),
        );
    }
    // `momctl` can't show these two settings. So we know that they are in force only if `setup` has
    // had the mom read them, or if the config is older than the running mom.
    let mut daemons = node.mom.home().running_daemons();
    match has_our_lines || daemons.all(|pid| started_after_change(pid, &path)) {
        true => fine("its config has $ignmem and $ignvmem, so it sets none"),
        false => skipped(format!(
            "its config has $ignmem and $ignvmem, but is newer than pbs_mom, which can't be asked for them; if they are new, {RESTART}"
        )),
    }
}

/// Whether the process began after the last change to the file at `path`. If `path` is a link, a
/// change to the link counts too.
fn started_after_change(pid: Pid, path: &Path) -> bool {
    let Some(daemon) = Process::find(pid) else {
        return false;
    };
    let ticks = process::tick_of(process::uptime()).saturating_sub(daemon.started);
    let started = SystemTime::now() - Duration::from_millis(10 * ticks);
    // We use the file's change time, because `cp -p` and `rsync` can set an old modification time.
    let is_older = |file: Metadata| {
        UNIX_EPOCH + Duration::new(file.ctime() as u64, file.ctime_nsec() as u32) <= started
    };
    [path.metadata(), path.symlink_metadata()]
        .into_iter()
        .all(|file| file.is_ok_and(is_older))
}

fn time_limits(node: &PbsNode) -> Result<Verdict> {
    let Ok(config) = files::read(&node.mom.home().private().join("config")) else {
        return skipped("only root can read the mom's config");
    };
    let in_config = directive(&config.unwrap_or_default(), "$prologalarm")
        .and_then(|seconds| seconds.parse().ok())
        .filter(|&seconds| seconds > 0)
        .unwrap_or(ALARM_SECONDS);
    // The running mom can still have the alarm of an earlier config. Both alarms have to be long
    // enough, so the lower alarm counts.
    let daemons = setup::Daemon::running(node.mom).unwrap_or_default();
    let in_force = daemons.iter().filter_map(setup::Daemon::prologue_alarm);
    let alarm = in_force.fold(in_config, u64::min);
    let needed = (node.settings.start_timeout + node.settings.kill_timeout)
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
