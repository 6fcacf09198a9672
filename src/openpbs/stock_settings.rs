//! The stock hook's config as our settings, with comments on what has no counterpart. Pure.

use std::collections::BTreeMap;

use serde_json::Value;

use super::stock_hook::is_on;
use crate::{pbs::parse_size, sets::Cpus, settings::Settings, text};

/// By the end of a key.
const HINTS: [(&str, &str); 11] = [
    (
        "exclude_hosts",
        "set mode = \"observe\" there, or leave the setting out",
    ),
    (
        "exclude_vntypes",
        "set mode = \"observe\" on such nodes, or leave the setting out",
    ),
    ("run_only_on_hosts", "set mode = \"observe\" on the others"),
    (
        "vnode_per_numa_node",
        "such vnodes are honoured but not made: define them with pbs_mom -s insert",
    ),
    ("devices.allow", "all devices but other GPUs are open"),
    ("reserve_percent", "add it to reserved_memory"),
    ("soft_limit", "limits are hard or off"),
    (
        "manage_rlimit_as",
        "vmem also limits each process's address space",
    ),
    (
        "online_offlined_nodes",
        "a node that was taken out always comes back by itself",
    ),
    ("periodic_resc_update", "it comes with accounting"),
    (
        "discover_gpus",
        "set each node's ngpus with qmgr; cpusetctl doctor gives the line",
    ),
];

/// The keys that are still to be accounted for, such as `memory.default`.
struct Keys {
    left: BTreeMap<String, Value>,
    lines: Vec<String>,
}

/// The lines of a settings file.
pub fn translate(hook: &str, config: &Value) -> Vec<String> {
    let first = format!(
        "# /etc/cpusetctl.toml for every node and the server's host, from the config of {hook}"
    );
    let mut keys = Keys {
        left: flatten(config),
        lines: vec![first],
    };
    keys.placement();
    keys.limits();
    keys.name_the_rest();
    keys.lines
}

fn flatten(config: &Value) -> BTreeMap<String, Value> {
    let fields = |value: &Value| value.as_object().cloned().unwrap_or_default();
    let mut keys: BTreeMap<_, _> = fields(config).into_iter().collect();
    for (controller, section) in fields(&keys.remove("cgroup").unwrap_or_default()) {
        if is_on(&section["enabled"]) {
            keys.extend(
                fields(&section)
                    .into_iter()
                    .map(|(key, value)| (format!("{controller}.{key}"), value)),
            );
        } else {
            keys.insert(format!("{controller}.enabled"), false.into());
        }
    }
    keys
}

impl Keys {
    /// `None` if it is left out.
    fn switch(&mut self, key: &str) -> Option<bool> {
        let value = self.left.remove(key)?;
        if value.is_string() {
            self.lines.push(format!(
                "# {key} = {value} is taken as true; give the other nodes a file of their own"
            ));
        }
        Some(is_on(&value))
    }

    /// A value that can't be made one of ours stays among the rest.
    fn convert(
        &mut self,
        key: &str,
        setting: &str,
        spell: impl Fn(&Value) -> Option<Value>,
    ) -> bool {
        let value = self
            .left
            .get(key)
            .filter(|value| !is_blank(value))
            .and_then(spell);
        let line = value.map(|value| format!("{setting} = {value}"));
        let Some(line) = line.filter(|line| Settings::parse(line).is_ok()) else {
            return false;
        };
        self.left.remove(key);
        self.lines.push(line);
        true
    }

    fn say(&mut self, line: &str) {
        self.lines.push(line.to_owned());
    }

    fn placement(&mut self) {
        self.switch("enabled");
        self.convert("cgroup_prefix", "cgroup_parent", |name| Some(name.clone()));
        self.convert("kill_timeout", "kill_timeout", |seconds| {
            Some(seconds.clone())
        });
        let has_cpusets = self.switch("cpuset.enabled") == Some(true);
        let [threads, cores] =
            ["use_hyperthreads", "ncpus_are_cores"].map(|key| self.switch(key) == Some(true));
        self.say(match (threads, cores) {
            (true, false) => "slots = \"logical\"",
            (true, true) => "slots = \"core\"",
            (false, _) => "slots = \"core\" # a job gets all threads of its cores, not one of each",
        });
        let is_fenced = self.switch("cpuset.mem_fences").unwrap_or(has_cpusets);
        self.say(if is_fenced {
            "mems = \"local\""
        } else {
            "mems = \"all\""
        });
        self.convert("cpuset.exclude_cpus", "reserved", |cpus| {
            let spell = |item: &Value| item.as_str().map_or(item.to_string(), str::to_owned);
            let items = cpus
                .as_array()
                .map_or(vec![spell(cpus)], |items| items.iter().map(spell).collect());
            Some(items.join(",").parse::<Cpus>().ok()?.to_string().into())
        });
    }

    fn limits(&mut self) {
        let size = |value: &Value| Some(text::size(parse_size(value.as_str()?).ok()?).into());
        let [cpuacct, memory, swap, devices] = ["cpuacct", "memory", "memsw", "devices"]
            .map(|name| self.switch(&format!("{name}.enabled")) == Some(true));
        if memory && !self.left.get("memory.soft_limit").is_some_and(is_on) {
            self.say(if swap {
                "limit_memory = true"
            } else {
                "limit_memory = true # a job can then swap only what its vmem adds, not without bound"
            });
            if self.switch("memory.enforce_default") == Some(false) {
                self.left.remove("memory.default");
            } else if self.convert("memory.default", "default_memory", size) {
                self.say("# default_memory is for each CPU, not for the whole job");
            }
        }
        self.convert("memory.reserve_amount", "reserved_memory", size);
        if devices {
            self.say("hide_gpus = true");
        }
        if cpuacct || memory {
            self.say("accounting = true");
        }
    }

    fn name_the_rest(&mut self) {
        let (blank, set): (Vec<_>, Vec<_>) =
            self.left.iter().partition(|(_, value)| is_blank(value));
        for (key, value) in set {
            let hint = HINTS.iter().find(|(end, _)| key.ends_with(end));
            let hint = hint.map_or(String::new(), |(_, hint)| format!(": {hint}"));
            self.lines.push(format!(
                "# no counterpart: {key} = {:.60}{hint}",
                value.to_string()
            ));
        }
        for keys in blank.chunks(4) {
            let keys: Vec<_> = keys.iter().map(|(key, _)| key.as_str()).collect();
            self.lines.push(format!(
                "# off or empty, so not needed: {}",
                keys.join(", ")
            ));
        }
    }
}

fn is_blank(value: &Value) -> bool {
    let is_no_size = value
        .as_str()
        .is_some_and(|text| parse_size(text).is_ok_and(|bytes| bytes == 0));
    *value == false || *value == 0 || value.as_array().is_some_and(Vec::is_empty) || is_no_size
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn settings(config: Value) -> (Settings, String) {
        let file = translate("hook", &config).join("\n");
        (Settings::parse(&file).unwrap(), file)
    }

    #[test]
    fn each_key_becomes_a_setting_or_is_named() {
        let (found, file) = settings(json!({
            "cgroup_prefix": "pbs_jobs", "use_hyperthreads": true, "exclude_hosts": ["n9"], "kill_timeout": 0.5, "new": 1,
            "cgroup": {
                "cpuset": {"enabled": true, "mem_fences": false, "exclude_cpus": [0, "8-9"], "mem_hardwall": false},
                "memory": {"enabled": true, "default": "256MB", "reserve_amount": "1GB", "reserve_percent": 5},
                "devices": {"enabled": "host in: g*", "allow": ["c *:* rwm"]},
                "hugetlb": {"enabled": true, "default": "0B"},
                "memsw": {"enabled": false, "reserve_amount": "64MB"},
            },
        }));
        let expected = "cgroup_parent = 'pbs_jobs'\nslots = 'logical'\nmems = 'all'\nreserved = '0,8-9'\nkill_timeout = 0.5\n\
            limit_memory = true\ndefault_memory = '256mb'\nreserved_memory = '1gb'\nhide_gpus = true\naccounting = true";
        assert_eq!(found, Settings::parse(expected).unwrap());
        for key in [
            "exclude_hosts",
            "new",
            "memory.reserve_percent",
            "devices.allow",
            "hugetlb.enabled",
        ] {
            assert!(
                file.contains(&format!("# no counterpart: {key} = ")),
                "{key}: {file}"
            );
        }
        assert!(
            file.contains("cpuset.mem_hardwall")
                && file.contains("\"host in: g*\" is taken as true")
        );
    }

    #[test]
    fn a_key_that_is_left_out_has_the_hooks_own_default_and_a_bad_value_is_named() {
        let (found, file) = settings(json!({
            "cgroup_prefix": "../x",
            "cgroup": {"cpuset": {"enabled": true}, "memory": {"enabled": true, "soft_limit": true, "reserve_amount": "much"}},
        }));
        assert_eq!(
            found,
            Settings::parse("slots = 'core'\nmems = 'local'\naccounting = true").unwrap()
        );
        assert_eq!(file.matches("# no counterpart").count(), 3, "{file}");
    }
}
