//! Checks whether the stock `pbs_cgroups` hook is in our way, for `setup` and `doctor`.

use anyhow::Result;
use cpusetctl_linux::problem::ErrorKind;
use cpusetctl_moms::openpbs::{
    stock_hook::{configs, manager_of},
    stock_hosts::Hosts,
};
use cpusetctl_pbs::MomHome;
use cpusetctl_settings::{self as settings, File, Settings, review};
use serde_json::Value;

/// Fails if a config that is meant for the stock hook isn't valid JSON. `stock_hook::enabled`
/// leaves such a hook out, so it would otherwise go unnoticed.
pub fn check_configs(mom: &MomHome) -> Result<()> {
    for (name, text) in configs(mom)? {
        if let Err(error) = serde_json::from_str::<Value>(&text)
            && (name == "pbs_cgroups" || text.contains("\"cgroup\""))
        {
            return Err(ErrorKind::Input.error(
                format!("the hook {name} is enabled, and its config is no JSON: {error}"),
                format!("import a correct one, or run qmgr -c 'set hook {name} enabled = false'"),
            ));
        }
    }
    Ok(())
}

/// Fails if an enabled copy of the stock hook manages cpusets on any host.
pub fn check_leaves_cpusets_alone(mom: &MomHome) -> Result<()> {
    let Some(name) = manager_of(mom, "cpuset")? else {
        return Ok(());
    };
    Err(ErrorKind::Node.error(
        format!("the hook {name} manages cpusets too, and the two would undo each other's work"),
        "on the server's host, cpusetctl setup prints the settings that mean the same, and cpusetctl setup --take-over switches that hook off",
    ))
}

/// Fails if one of `hooks` makes NUMA vnodes, and the settings would make none. Those vnodes would all
/// turn Stale at their mom's next start, which can be months after the take-over.
pub fn check_vnodes_outlive_take_over(
    hooks: &[(String, Value)],
    settings: &Settings,
) -> Result<()> {
    let makes_vnodes = |(_, config): &&(String, Value)| {
        Hosts::of_switch(&config["vnode_per_numa_node"], false).may_include_any()
    };
    let text = settings::read(&settings.path)?;
    let goes_on = !review::lines_with(&File::parse(&text), "node_resources", "numa").is_empty();
    match hooks.iter().find(makes_vnodes) {
        Some((name, _)) if !goes_on => Err(ErrorKind::Input.error(
            format!(
                "the hook {name} makes a vnode for each NUMA node, and {} has no node_resources = \"numa\", so no job would run after a mom's next start",
                settings.path.display()
            ),
            "put the settings that cpusetctl setup prints into that file, on every node and here",
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use cpusetctl_moms::openpbs::stock_hook::manager_here;

    use super::*;

    #[test]
    fn a_hook_is_found_by_all_its_switches_and_a_broken_config_is_named() {
        let directory = temp_dir::TempDir::new().unwrap();
        let home = MomHome::at(directory.path().to_owned());
        let hooks = home.private().join("hooks");
        std::fs::create_dir_all(&hooks).unwrap();
        std::fs::write(hooks.join("site.HK"), "enabled=true\n").unwrap();
        std::fs::write(home.private().join("vntype"), "gpu\n").unwrap();
        // Each row expects three answers: the hook manages memory somewhere, it does so here, and
        // its config can be read.
        for (memory, expected) in [
            (r#""enabled": true"#, [true, true, true]),
            (r#""include_hosts": ["*"]"#, [true, true, true]),
            (
                r#""enabled": true, "exclude_hosts": ["*"]"#,
                [true, false, true],
            ),
            (r#""enabled": "vntype not in: gpu""#, [true, false, true]),
            (r#""enabled": true,"#, [false, false, false]),
        ] {
            let config = format!(r#"{{"cgroup": {{"memory": {{{memory}}}}}}}"#);
            std::fs::write(hooks.join("site.CF"), config).unwrap();
            let found = [
                manager_of(&home, "memory").unwrap().is_some(),
                manager_here(&home, "memory").unwrap().is_some(),
                check_configs(&home).is_ok(),
            ];
            assert_eq!(found, expected, "{memory}");
        }
    }
}
