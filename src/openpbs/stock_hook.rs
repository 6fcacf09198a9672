//! Enabled hooks whose config is like that of the stock `pbs_cgroups`, whatever they are called.

use anyhow::Result;
use serde_json::Value;

use crate::{pbs::MomHome, problem::ErrorKind, sys::files};

/// The name of one that manages `controller`.
pub fn manager_of(mom: &MomHome, controller: &str) -> Result<Option<String>> {
    // The server's copy is the newer, where there is one.
    let places = [
        mom.path.join("server_priv/hooks"),
        mom.private().join("hooks"),
    ];
    for hooks in places {
        let files = files::names(&hooks).unwrap_or_default();
        for name in files.iter().filter_map(|file| file.strip_suffix(".CF")) {
            let read = |kind: &str| files::read(&hooks.join(format!("{name}.{kind}")));
            if read("HK")?.is_none_or(|hook| hook.contains("enabled=false")) {
                continue;
            }
            let config: Value =
                serde_json::from_str(&read("CF")?.unwrap_or_default()).unwrap_or_default();
            // A string is a condition, such as "host in: n*".
            let switch = &config["cgroup"][controller]["enabled"];
            if *switch == true || switch.is_string() {
                return Ok(Some(name.to_owned()));
            }
        }
        if files.iter().any(|file| file.ends_with(".HK")) {
            break;
        }
    }
    Ok(None)
}

pub fn check_leaves_cpusets_alone(mom: &MomHome) -> Result<()> {
    let Some(name) = manager_of(mom, "cpuset")? else {
        return Ok(());
    };
    Err(ErrorKind::Node.error(
        format!("the hook {name} manages cpusets too, and the two would undo each other's work"),
        format!("qmgr -c 'set hook {name} enabled = false'; or on cgroup v1, keep it for memory limits with \"enabled\": false under \"cpuset\" in its config"),
    ))
}
