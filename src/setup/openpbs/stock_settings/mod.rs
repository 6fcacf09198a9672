//! Translates the stock hook's config into a settings file of ours. A key that has no counterpart
//! is named in a comment. Pure.

mod exceptions;

use std::collections::{BTreeMap, BTreeSet};

use cpusetctl_linux::{sets::Cpus, text};
use cpusetctl_moms::openpbs::{
    stock_hosts::{self, HOST_LISTS, Hosts, TYPE_LIST},
    stock_jobs,
};
use cpusetctl_pbs::parse_size;
use cpusetctl_settings::{MAX_SECTIONS, Settings, review::Pattern};
use serde_json::Value;

use self::exceptions::exceptions;

/// Advice on keys that have no counterpart. A hint applies to every key that ends with its name.
const HINTS: [(&str, &str); 5] = [
    (
        "devices.allow",
        "all devices are open but other jobs' GPUs, whatever this allows",
    ),
    ("reserve_percent", "TO DO: add it to reserved_memory"),
    (
        "memsw.default",
        "with allow_swap, a job without vmem may swap without bound",
    ),
    ("soft_limit", "limits are hard or off"),
    (
        "hugetlb.enabled",
        "the node reports hpmem, but a job's huge pages have no limit",
    ),
];
/// Keys that need no setting, because cpusetctl always does what they ask for when they are on.
const ALWAYS_ON: [&str; 5] = [
    "online_offlined_nodes",
    "periodic_resc_update",
    "discover_gpus",
    "manage_rlimit_as",
    "cpu.enabled",
];

/// A setting whose value is `there` on `hosts`, and `elsewhere` on all other hosts.
struct Choice {
    key: &'static str,
    hosts: Hosts,
    there: String,
    elsewhere: String,
    /// Whether `elsewhere` is our default, and so needs no line above the sections.
    is_default: bool,
}

struct Translation<'a> {
    config: &'a Value,
    typed_hosts: &'a [(String, String)],
    /// The config's keys that have not been translated yet, such as `memory.default`.
    left: BTreeMap<String, Value>,
    choices: Vec<Choice>,
    comments: Vec<String>,
}

/// Returns the lines of one settings file. If there are several hooks, the lines of all but the
/// first are commented out. `typed_hosts` has the name and the `vntype` of each host that has one.
pub fn translate_all(hooks: &[(String, Value)], typed_hosts: &[(String, String)]) -> Vec<String> {
    let mut lines = Vec::new();
    for (name, config) in hooks {
        let mark = if lines.is_empty() { "" } else { "# " };
        let its = translate(name, config, typed_hosts).into_iter();
        lines.extend(its.map(|line| text::printable(&format!("{mark}{line}"))));
    }
    lines
}

fn translate(hook: &str, config: &Value, typed_hosts: &[(String, String)]) -> Vec<String> {
    let mut file = Translation {
        config,
        typed_hosts,
        left: flatten(config),
        choices: Vec::new(),
        comments: Vec::new(),
    };
    file.name_odd_hosts();
    file.placement();
    file.node_size();
    file.limits();
    let sections = file.sections();
    file.name_the_rest();
    let mut lines = vec![format!(
        "# /etc/cpusetctl.toml for every node and the server's host, from the config of {hook}"
    )];
    lines.extend(file.choices.iter().filter_map(Choice::usual_line));
    lines.extend(file.comments.iter().map(|comment| format!("# {comment}")));
    lines.extend(sections);
    lines
}

/// Lists the config's keys under names such as `memory.default`. A controller that is off
/// everywhere gives only its `enabled`, and what the hook heeds even then.
fn flatten(config: &Value) -> BTreeMap<String, Value> {
    let fields = |value: &Value| value.as_object().cloned().unwrap_or_default();
    let mut keys: BTreeMap<_, _> = fields(config).into_iter().collect();
    for (controller, section) in fields(&keys.remove("cgroup").unwrap_or_default()) {
        if Hosts::of_controller(config, &controller).may_include_any() {
            keys.extend(
                fields(&section)
                    .into_iter()
                    .map(|(key, value)| (format!("{controller}.{key}"), value)),
            );
        } else {
            keys.insert(format!("{controller}.enabled"), false.into());
            if let Some(reserve) = section
                .get("reserve_amount")
                .filter(|_| controller == "memory")
            {
                keys.insert("memory.reserve_amount".to_owned(), reserve.clone());
            }
        }
    }
    keys
}

impl Choice {
    fn line(&self, is_there: bool) -> String {
        let value = if is_there {
            &self.there
        } else {
            &self.elsewhere
        };
        format!("{} = {value}", self.key)
    }

    /// The line for a host that no list names.
    fn usual_line(&self) -> Option<String> {
        let is_there = self.hosts.include(None, None);
        (is_there || !self.is_default).then(|| self.line(is_there))
    }
}

impl Translation<'_> {
    fn switch(&mut self, key: &str, default: bool) -> Hosts {
        Hosts::of_switch(&self.left.remove(key).unwrap_or_default(), default)
    }

    /// Marks a section's lists of hosts, and its `enabled`, as translated. `prefix` starts the
    /// section's keys, as in `memory.`.
    fn account_for_lists(&mut self, prefix: &str) {
        for key in HOST_LISTS.iter().chain(&[TYPE_LIST, "enabled"]) {
            self.left.remove(&format!("{prefix}{key}"));
        }
    }

    fn controller(&mut self, name: &str) -> Hosts {
        self.account_for_lists(&format!("{name}."));
        Hosts::of_controller(self.config, name)
    }

    /// Gives `key` the value `there` on `hosts`. `default` is our value for a key that is left out,
    /// so the other hosts need no line.
    fn set(&mut self, key: &'static str, hosts: &Hosts, there: &str, default: &str) {
        self.choices.push(Choice {
            key,
            hosts: hosts.by_name(self.typed_hosts),
            there: there.to_owned(),
            elsewhere: default.to_owned(),
            is_default: true,
        });
    }

    /// Like `set`, for a key that gets a line whichever value it has.
    fn set_always(&mut self, key: &'static str, hosts: &Hosts, there: &str, elsewhere: &str) {
        self.set(key, hosts, there, elsewhere);
        self.choices.last_mut().expect("just added").is_default = false;
    }

    /// Converts the value of the hook's `key` to a value of our `setting`. If that can't be done,
    /// the key stays in `left`.
    fn convert(
        &mut self,
        key: &str,
        setting: &str,
        spell: impl Fn(&Value) -> Option<Value>,
    ) -> Option<String> {
        let value = spell(self.left.get(key).filter(|value| !is_blank(value))?)?;
        Settings::parse(&format!("{setting} = {value}")).ok()?;
        self.left.remove(key);
        Some(value.to_string())
    }

    fn placement(&mut self) {
        self.account_for_lists("");
        let (mut confined, cpuset) = (Hosts::of_hook(self.config), self.controller("cpuset"));
        // If the stock hook makes no cpusets anywhere, a site that changes to cpusetctl still wants
        // ours.
        if cpuset.may_include_any() {
            confined = confined.and(cpuset.clone());
            self.name_limits_without_cpusets(&confined);
        }
        self.set(
            "mode",
            &confined.clone().complement(),
            "\"observe\"",
            "\"exact\"",
        );
        let prefix = self.left.entry("cgroup_prefix".to_owned());
        prefix.or_insert("pbs_jobs".into());
        if let Some(path) = self.convert("cgroup_prefix", "cgroup_parent", jobs_parent) {
            self.set("cgroup_parent", &Hosts::All(true), &path, "");
        }
        if let Some(seconds) = self.convert("kill_timeout", "kill_timeout", |it| Some(it.clone())) {
            self.set("kill_timeout", &Hosts::All(true), &seconds, "");
        }
        let threads = self.switch("use_hyperthreads", false);
        let logical = (threads.clone()).and(self.switch("ncpus_are_cores", false).complement());
        self.set_always("slots", &logical, "\"logical\"", "\"core\"");
        self.set("threads_per_core", &threads.complement(), "1", "\"all\"");
        let is_fenced = self.switch("cpuset.mem_fences", cpuset.may_include_any());
        self.set_always("mems", &is_fenced, "\"local\"", "\"all\"");
        if let Some(cpus) = self.convert("cpuset.exclude_cpus", "reserved", cpu_list) {
            self.set("reserved", &confined, &cpus, "[]");
        }
    }

    /// The stock hook reports the size of each host that it runs on.
    fn node_size(&mut self) {
        let (reporting, split) = (
            Hosts::of_hook(self.config),
            self.switch("vnode_per_numa_node", false),
        );
        let key = "node_resources";
        // This key has three values. That of a host which no list names goes to the top of the file,
        // and each of the others into sections.
        let mut kinds = [
            (
                reporting.clone().and(split.clone().complement()),
                "\"host\"",
            ),
            (reporting.clone().and(split), "\"numa\""),
            (reporting.complement(), "\"server\""),
        ];
        kinds.sort_by_key(|(hosts, _)| !hosts.include(None, None));
        let [(_, usual), others @ ..] = &kinds;
        self.set(key, &Hosts::All(*usual != "\"server\""), usual, "");
        for (hosts, value) in others {
            self.set(key, hosts, value, usual);
        }
    }

    fn limits(&mut self) {
        let [cpuacct, memory, swap, devices] =
            ["cpuacct", "memory", "memsw", "devices"].map(|name| self.controller(name));
        let soft = Hosts::of_switch(&self.config["cgroup"]["memory"]["soft_limit"], false);
        let limited = memory.clone().and(soft.complement());
        if limited.may_include_any() {
            self.set("limit_memory", &limited, "true", "false");
            let may_swap = limited.clone().and(self.hosts_with_swap(swap));
            self.set("allow_swap", &may_swap, "true", "false");
            let with_default = limited.and(self.switch("memory.enforce_default", true));
            // A job that has its hosts to itself always gets all their memory.
            self.left.remove("memory.exclhost_ignore_default");
            if !with_default.may_include_any() {
                self.left.remove("memory.default");
            } else if let Some(size) = self.convert("memory.default", "default_memory", size) {
                let size = format!("{size} # for each CPU, not for the whole job");
                self.set("default_memory", &with_default, &size, "\"none\"");
            }
        }
        if let Some(size) = self.convert("memory.reserve_amount", "reserved_memory", size) {
            // The hook takes the reserve off the node's size even where it limits no memory.
            self.set("reserved_memory", &Hosts::of_hook(self.config), &size, "0");
        }
        self.set("hide_gpus", &devices, "true", "false");
        self.set("cuda_uuids", &devices, "true", "false");
        // `accounting` is set for all hosts or for none. `setup` reads it on the server's host,
        // which a list of nodes would leave out.
        let counts = cpuacct.or(memory).may_include_any();
        self.set("accounting", &Hosts::All(counts), "true", "false");
    }

    /// The hosts on which the stock hook lets a job without `vmem` swap. `counting` are the hosts on
    /// which its controller `memsw` is on.
    fn hosts_with_swap(&mut self, counting: Hosts) -> Hosts {
        let has_default = self.switch("memsw.enforce_default", true);
        // Such a job gets `memsw.default` bytes of swap. We can give only none or any. Sites write
        // a few bytes to mean none.
        let is_tiny = |size: &Value| {
            (size.as_str()).is_some_and(|text| parse_size(text).is_ok_and(|bytes| bytes < 1 << 20))
        };
        let is_none = (self.left.get("memsw.default")).is_none_or(|it| is_blank(it) || is_tiny(it));
        if is_none {
            self.left.remove("memsw.default");
        }
        let is_off = self
            .left
            .remove("memory.swappiness")
            .is_some_and(|it| it == 0);
        let without = counting.and(has_default).and(Hosts::All(is_none));
        without.or(Hosts::All(is_off)).complement()
    }

    /// Returns a section for each pattern of hosts that need other values than the lines at the top
    /// of the file.
    fn sections(&mut self) -> Vec<String> {
        let mut sections = BTreeMap::<String, Vec<String>>::new();
        for choice in &self.choices {
            let line = choice.line(!choice.hosts.include(None, None));
            let line = without_comment(&line);
            let found = exceptions(&choice.hosts);
            let patterns = stock_hosts::joined_if_many(found.patterns);
            let names = patterns.iter().map(Pattern::as_written);
            for name in BTreeSet::from_iter(names.map(str::to_ascii_lowercase)) {
                sections.entry(name).or_default().push(line.to_owned());
            }
            self.comments.extend(found.undecided.iter().map(|pattern| {
                format!(
                    "TO DO: some of the hosts {} need a section with {line}, and no pattern can say which",
                    pattern.as_written()
                )
            }));
        }
        if sections.len() > MAX_SECTIONS {
            self.comments.push(format!(
                "TO DO: a file can have {MAX_SECTIONS} sections, so let patterns stand for these hosts"
            ));
        }
        let lines = sections.into_iter().map(|(name, lines)| {
            [vec![String::new(), format!("[node.\"{name}\"]")], lines].concat()
        });
        lines.flatten().collect()
    }

    fn name_limits_without_cpusets(&mut self, confined: &Hosts) {
        for controller in ["memory", "devices"] {
            let its =
                Hosts::of_hook(self.config).and(Hosts::of_controller(self.config, controller));
            let lost = its
                .and(confined.clone().complement())
                .by_name(self.typed_hosts);
            if lost.include(None, None) || !exceptions(&lost).patterns.is_empty() {
                self.comments.push(format!(
                    "no counterpart: {controller} on hosts without cpuset: those only observe, and so limit nothing"
                ));
            }
        }
    }

    /// Adds a comment for each item in a list of hosts that doesn't mean to the stock hook what it
    /// seems to mean.
    fn name_odd_hosts(&mut self) {
        for (key, value) in &self.left {
            let is_list = HOST_LISTS.iter().any(|list| key.ends_with(list));
            let items = match stock_hosts::condition(value) {
                Some((kind, items)) if kind.starts_with("host") => items,
                None if is_list && value.as_str().is_some_and(|text| !text.is_empty()) => {
                    let odd = "is no list, so the hook takes each character for a host";
                    self.comments.push(format!("{key} = {value} {odd}"));
                    continue;
                }
                None if is_list => stock_hosts::items(value),
                _ => continue,
            };
            for item in items {
                let odd = match stock_hosts::host_pattern(&item) {
                    None => "fits no host, in the hook too".to_owned(),
                    Some(ours) if item.contains('.') => format!(
                        "is taken as {}; for the hook it fits only a mom whose PBS_MOM_NODE_NAME has the domain",
                        ours.as_written()
                    ),
                    Some(ours) if ours.as_written() != item => {
                        format!("means {} to the hook", ours.as_written())
                    }
                    Some(_) => continue,
                };
                self.comments.push(format!("\"{item}\" in {key} {odd}"));
            }
        }
    }

    fn name_the_rest(&mut self) {
        self.left
            .retain(|key, value| !(ALWAYS_ON.contains(&key.as_str()) && *value == true));
        let (blank, set): (Vec<_>, Vec<_>) =
            self.left.iter().partition(|(_, value)| is_blank(value));
        for (key, value) in set {
            let hint = HINTS.iter().find(|(end, _)| key.ends_with(end));
            let hint = hint.map_or(String::new(), |(_, hint)| format!(": {hint}"));
            self.comments
                .push(format!("no counterpart: {key} = {value}{hint}"));
        }
        for keys in blank.chunks(4) {
            let keys: Vec<_> = keys.iter().map(|(key, _)| key.as_str()).collect();
            self.comments
                .push(format!("off or empty, so not needed: {}", keys.join(", ")));
        }
    }
}

fn without_comment(line: &str) -> &str {
    line.split(" # ").next().unwrap_or(line)
}

/// The parent of the stock hook's jobs. The hook escapes its prefix as systemd does in a unit's name.
fn jobs_parent(prefix: &Value) -> Option<Value> {
    let escape = |(index, byte): (usize, u8)| match byte {
        b'/' => "-".to_owned(),
        b'.' if index > 0 => ".".to_owned(),
        _ if byte.is_ascii_alphanumeric() || byte == b'_' => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    let unit: String = prefix.as_str()?.bytes().enumerate().map(escape).collect();
    Some(format!("{unit}.service/{}", stock_jobs::PARENT).into())
}

fn cpu_list(cpus: &Value) -> Option<Value> {
    let spell = |item: &Value| item.as_str().map_or(item.to_string(), str::to_owned);
    let items = cpus
        .as_array()
        .map_or(vec![spell(cpus)], |items| items.iter().map(spell).collect());
    Some(items.join(",").parse::<Cpus>().ok()?.to_string().into())
}

/// Converts a size. The stock hook reads only a whole number and the letter right after it, so it
/// takes `"1.5GB"` and `"1 GB"` for one byte. Such a size is not converted, because we can't tell
/// which reading the site wants.
fn size(value: &Value) -> Option<Value> {
    let text = value.as_str().map_or(value.to_string(), str::to_owned);
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let bytes = parse_size(&text).ok().filter(|_| is_plain)?;
    Some(text::exact_size(bytes).into())
}

fn is_blank(value: &Value) -> bool {
    let is_no_size = value
        .as_str()
        .is_some_and(|text| parse_size(text).is_ok_and(|bytes| bytes == 0));
    *value == false || *value == 0 || value.as_array().is_some_and(Vec::is_empty) || is_no_size
}

#[cfg(test)]
mod tests;
