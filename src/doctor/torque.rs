//! Whether a Torque mom is wired, and will keep to that.

use std::path::Path;

use anyhow::Result;

use super::{Verdict, fault, fine, skipped};
use crate::{
    node::Node,
    pbs::mom_config,
    settings,
    setup::{Programs, torque, word},
    sys::{files, privilege},
};

/// The mom's default `$prologalarm`, and what it keeps of that for itself.
const ALARM_SECONDS: u64 = 300;
const MOMS_SECONDS: u64 = 10;

fn setup_command(node: &Node) -> String {
    let config = if node.settings.path == Path::new(settings::DEFAULT_PATH) {
        String::new()
    } else {
        format!(" --config {}", word(&node.settings.path))
    };
    format!(
        "cpusetctl{config} setup --pbs-home {}",
        word(&node.mom.home)
    )
}

fn plan(node: &Node) -> Result<Option<torque::Plan>> {
    if !node.mom.private().is_dir() {
        return fault(
            format!("there is no {}", node.mom.private().display()),
            "set pbs_home to the mom's home",
        );
    }
    let can_list = std::fs::read_dir(node.mom.private()).is_ok();
    can_list
        .then(|| torque::wire(&node.mom, &Programs::find()?, &node.settings.path))
        .transpose()
}

pub fn hooks(node: &Node) -> Result<Verdict> {
    torque::HOOKS
        .iter()
        .try_for_each(|name| torque::check_moms_hook(&node.mom.private().join(name)))?;
    let Some(plan) = plan(node)? else {
        return skipped("only root can read the mom's hooks");
    };
    // A site may well keep its hooks at mode 500.
    if let Some(change) = plan.hooks.iter().rfind(|change| !change.is_of_mode_alone()) {
        return fault(
            format!(
                "{} is missing, or is not as setup writes it",
                change.path.display()
            ),
            setup_command(node),
        );
    }
    torque::sites_hooks(&node.mom)?
        .iter()
        .try_for_each(|hook| privilege::check_sites_script(hook))?;
    fine(format!("in {}", node.mom.private().display()))
}

pub fn config(node: &Node) -> Result<Verdict> {
    let Some(plan) = plan(node)? else {
        return skipped("only root can read the mom's config");
    };
    let path = node.mom.private().join("config");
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
    // The mom ignores a config that others can change.
    privilege::check_roots_alone(&path)?;
    fine(path.display())
}

pub fn daemon(node: &Node) -> Result<Verdict> {
    if !privilege::is_root() {
        return skipped("only root can ask it");
    }
    let daemons = torque::Daemon::running(node)?;
    daemons
        .iter()
        .try_for_each(torque::Daemon::check_delivers_output)?;
    if daemons.is_empty() {
        skipped("pbs_mom is not running")
    } else {
        fine("it answers, and has a copy command")
    }
}

pub fn time_limits(node: &Node) -> Result<Verdict> {
    let Ok(config) = files::read(&node.mom.private().join("config")) else {
        return skipped("only root can read the mom's config");
    };
    let alarm = mom_config::directive(&config.unwrap_or_default(), "$prologalarm")
        .and_then(|seconds| seconds.parse().ok())
        .unwrap_or(ALARM_SECONDS);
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
                "put $prologalarm {} in the mom's config, or lower start_timeout and kill_timeout",
                needed + 2 * MOMS_SECONDS
            ),
        );
    }
    fine(format!(
        "a hook takes at most {needed} of the mom's {allowed} s"
    ))
}
