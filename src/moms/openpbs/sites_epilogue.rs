//! Decides whether our hook has to run the site's own `mom_priv/epilogue`.
//!
//! The mom stops running that script as soon as any hook has the epilogue event. Our hook has the
//! event, so it runs the script in the mom's place.

use anyhow::Result;
use cpusetctl_linux::{
    sys::{files, privilege, syslog},
    text,
};
use cpusetctl_pbs::MomHome;

use super::{HOOK, accounting};
use crate::mom_config;

/// The mom's default `$prologalarm`.
const DEFAULT_SECONDS: u64 = 30;

/// How many seconds the mom would give the script.
pub fn time_limit(mom: &MomHome) -> u64 {
    let config = mom_config::read(mom);
    let values = mom_config::directives(&config, "$prologalarm").map(mom_config::first_word);
    let last = values.rev().find_map(|value| value.parse().ok());
    last.unwrap_or(DEFAULT_SECONDS)
}

/// Returns the line that tells the hook what to do about the script. It is empty if there is nothing
/// to do.
pub fn answer(mom: &MomHome) -> Result<String> {
    let script = mom.private().join("epilogue");
    // If another hook has the event, the mom didn't run the script before `setup` either. That other
    // hook may also run the script itself.
    if !script.is_file() || another_hook_has_the_event(mom)? {
        return Ok(String::new());
    }
    let path = script.display();
    if let Err(error) = privilege::check_site_script(&script) {
        syslog::error(&text::message(&error));
        return Ok(format!(
            "log {path} is not run, since it has the wrong owner or mode\n"
        ));
    }
    Ok(format!("epilogue {} {path}\n", time_limit(mom)))
}

fn another_hook_has_the_event(mom: &MomHome) -> Result<bool> {
    let directory = mom.private().join("hooks");
    for file in files::names(&directory)? {
        if file.strip_suffix(".HK").is_some_and(|name| name != HOOK)
            && let Some(hook) = files::read(&directory.join(&file))?
            && hook.contains(accounting::EVENT)
            && !hook.contains("enabled=false")
        {
            return Ok(true);
        }
    }
    Ok(false)
}
