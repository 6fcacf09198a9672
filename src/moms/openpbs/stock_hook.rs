//! Finds enabled copies of the stock `pbs_cgroups` hook. A site can give a copy any name, so a copy
//! is known by its config.

use anyhow::Result;
use cpusetctl_linux::sys::files;
use cpusetctl_pbs::{MomHome, conf, short_name};
use cpusetctl_settings as settings;
use serde_json::Value;

use super::stock_hosts::Hosts;

/// Returns the name and the config of each enabled copy of the stock hook.
pub fn enabled(mom: &MomHome) -> Result<Vec<(String, Value)>> {
    let read = |(name, text): (String, String)| {
        let config: Value = serde_json::from_str(&text).ok()?;
        config["cgroup"].is_object().then_some((name, config))
    };
    Ok(configs(mom)?.into_iter().filter_map(read).collect())
}

/// Returns the name of every enabled hook that has a config, with the config's text.
pub fn configs(mom: &MomHome) -> Result<Vec<(String, String)>> {
    // On the server's host, the server's files are newer than the mom's, so they come first.
    let places = [
        mom.path.join("server_priv/hooks"),
        mom.private().join("hooks"),
    ];
    let mut found = Vec::new();
    for hooks in places {
        let files = files::names(&hooks).unwrap_or_default();
        for name in files.iter().filter_map(|file| file.strip_suffix(".CF")) {
            let read = |kind: &str| files::read(&hooks.join(format!("{name}.{kind}")));
            if read("HK")?.is_some_and(|hook| !hook.contains("enabled=false")) {
                found.push((name.to_owned(), read("CF")?.unwrap_or_default()));
            }
        }
        if files.iter().any(|file| file.ends_with(".HK")) {
            break;
        }
    }
    Ok(found)
}

/// Returns the name of each enabled copy, with the hosts on which that copy manages `controller`.
fn managers(mom: &MomHome, controller: &str) -> Result<impl Iterator<Item = (String, Hosts)>> {
    Ok(enabled(mom)?.into_iter().map(move |(name, config)| {
        let hosts = Hosts::of_hook(&config).and(Hosts::of_controller(&config, controller));
        (name, hosts)
    }))
}

/// Returns the name of a copy that manages `controller` on any host.
pub fn manager_of(mom: &MomHome, controller: &str) -> Result<Option<String>> {
    let manager = managers(mom, controller)?.find(|(_, hosts)| hosts.may_include_any());
    Ok(manager.map(|(name, _)| name))
}

/// Returns the name of a copy that manages `controller` on this mom's host.
pub fn manager_here(mom: &MomHome, controller: &str) -> Result<Option<String>> {
    let mut managers = managers(mom, controller)?.peekable();
    if managers.peek().is_none() {
        return Ok(None);
    }
    let name = match conf::path("PBS_MOM_NODE_NAME") {
        Some(name) => name.display().to_string(),
        None => settings::this_host()?,
    };
    // The stock hook keeps the node's `vntype` in this file.
    let vntype = files::read(&mom.private().join("vntype"))?;
    let vntype = vntype.as_deref().and_then(|text| text.lines().next());
    let is_here = |hosts: &Hosts| hosts.include(Some(&short_name(&name)), vntype.map(str::trim));
    let manager = managers.find(|(_, hosts)| is_here(hosts));
    Ok(manager.map(|(name, _)| name))
}
