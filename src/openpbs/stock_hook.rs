//! Enabled hooks whose config is like that of the stock `pbs_cgroups`, whatever they are called.

use anyhow::Result;
use serde_json::Value;

use crate::{pbs::MomHome, problem::ErrorKind, sys::files};

/// Each one's name and config.
pub fn enabled(mom: &MomHome) -> Result<Vec<(String, Value)>> {
    // The server's copy is the newer, where there is one.
    let places = [
        mom.path.join("server_priv/hooks"),
        mom.private().join("hooks"),
    ];
    let mut found = Vec::new();
    for hooks in places {
        let files = files::names(&hooks).unwrap_or_default();
        for name in files.iter().filter_map(|file| file.strip_suffix(".CF")) {
            let read = |kind: &str| files::read(&hooks.join(format!("{name}.{kind}")));
            if read("HK")?.is_none_or(|hook| hook.contains("enabled=false")) {
                continue;
            }
            let config: Value =
                serde_json::from_str(&read("CF")?.unwrap_or_default()).unwrap_or_default();
            if config["cgroup"].is_object() {
                found.push((name.to_owned(), config));
            }
        }
        if files.iter().any(|file| file.ends_with(".HK")) {
            break;
        }
    }
    Ok(found)
}

/// A string is a condition, such as `host in: n*`, which holds somewhere.
pub fn is_on(switch: &Value) -> bool {
    *switch == true || switch.is_string()
}

/// The name of one that manages `controller`.
pub fn manager_of(mom: &MomHome, controller: &str) -> Result<Option<String>> {
    let manages = |(_, config): &(_, Value)| is_on(&config["cgroup"][controller]["enabled"]);
    Ok(enabled(mom)?
        .into_iter()
        .find(manages)
        .map(|(name, _)| name))
}

pub fn check_leaves_cpusets_alone(mom: &MomHome) -> Result<()> {
    let Some(name) = manager_of(mom, "cpuset")? else {
        return Ok(());
    };
    Err(ErrorKind::Node.error(
        format!("the hook {name} manages cpusets too, and the two would undo each other's work"),
        "on the server's host, cpusetctl setup prints the settings that mean the same, and cpusetctl setup --take-over switches that hook off",
    ))
}
