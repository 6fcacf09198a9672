//! Works out on which hosts a switch in the stock hook's config is on. Pure.
//!
//! Any switch can be a condition, such as `"host in: n*"`. The switch `enabled` also depends on the
//! lists beside it, which apply in this order:
//!
//! 1. `exclude_vntypes` and `exclude_hosts` turn it off on their hosts.
//! 2. `include_hosts` turns it on on its hosts.
//! 3. `run_only_on_hosts` turns it off on all other hosts.

use cpusetctl_settings::review::Pattern;
use serde_json::Value;

pub const HOST_LISTS: [&str; 3] = ["exclude_hosts", "include_hosts", "run_only_on_hosts"];
pub const TYPE_LIST: &str = "exclude_vntypes";

/// A set of hosts.
#[derive(Clone, Debug)]
pub enum Hosts {
    /// All hosts if true, and none if false.
    All(bool),
    /// The hosts whose name fits any of these patterns.
    Named(Vec<Pattern>),
    /// The hosts whose `vntype` fits any of these patterns.
    Typed(Vec<Pattern>),
    Not(Box<Hosts>),
    Both(Box<[Hosts; 2]>),
}

impl Hosts {
    /// The hosts on which a switch with that value is on. `default` applies if the config leaves
    /// the key out.
    pub fn of_switch(value: &Value, default: bool) -> Self {
        let Some((kind, items)) = condition(value) else {
            return Self::All(if value.is_null() {
                default
            } else {
                is_true(value)
            });
        };
        let hosts = match kind.starts_with("host") {
            true => named(&items),
            false => typed(&items),
        };
        if kind.ends_with("not in") {
            hosts.complement()
        } else {
            hosts
        }
    }

    /// The hosts on which the stock hook runs at all.
    pub fn of_hook(config: &Value) -> Self {
        Self::of_section(config, true)
    }

    /// The hosts on which the controller is on, provided that the stock hook runs there.
    pub fn of_controller(config: &Value, controller: &str) -> Self {
        Self::of_section(&config["cgroup"][controller], false)
    }

    fn of_section(section: &Value, default: bool) -> Self {
        let [excluded, included, only] = HOST_LISTS.map(|key| items(&section[key]));
        let (types, enabled) = (items(&section[TYPE_LIST]), &section["enabled"]);
        // If one of these lists is set, the stock hook reads an `enabled` such as `"true"` or `1`
        // as false.
        let is_proper = enabled.is_null() || enabled.is_boolean() || condition(enabled).is_some();
        let has_list = [&excluded, &included, &types]
            .iter()
            .any(|list| !list.is_empty());
        let hosts = Self::of_switch(enabled, default)
            .and(Self::All(is_proper || !has_list))
            .and(typed(&types).complement())
            .and(named(&excluded).complement())
            .or(named(&included));
        match only.is_empty() {
            true => hosts,
            false => hosts.and(named(&only)),
        }
    }

    pub fn complement(self) -> Self {
        Self::Not(Box::new(self))
    }

    pub fn and(self, other: Self) -> Self {
        Self::Both(Box::new([self, other]))
    }

    pub fn or(self, other: Self) -> Self {
        self.complement().and(other.complement()).complement()
    }

    /// Whether a host is in the set. A `host` of `None` stands for a host that no list names. A
    /// `vntype` of `None` stands for a host that has no `vntype`.
    pub fn include(&self, host: Option<&str>, vntype: Option<&str>) -> bool {
        let has = |list: &[Pattern], name: Option<&str>| {
            Some(name.is_some_and(|name| list.iter().any(|each| each.fits(name))))
        };
        let vntype = vntype.or(Some("__unknown__"));
        self.decide(&mut |list| has(list, host), &|list| has(list, vntype)) == Some(true)
    }

    /// The same set, with each list of types replaced by the names of the hosts that have such a
    /// `vntype`. `typed_hosts` has the name and the `vntype` of each host that has one.
    pub fn by_name(&self, typed_hosts: &[(String, String)]) -> Self {
        match self {
            Self::Typed(_) => {
                let usual = self.include(None, None);
                let differing = typed_hosts
                    .iter()
                    .filter(|(_, it)| self.include(None, Some(it)) != usual);
                let names = Vec::from_iter(differing.filter_map(|(name, _)| host_pattern(name)));
                let hosts = Self::Named(joined_if_many(names));
                if usual { hosts.complement() } else { hosts }
            }
            Self::Not(hosts) => hosts.by_name(typed_hosts).complement(),
            Self::Both(both) => both[0]
                .by_name(typed_hosts)
                .and(both[1].by_name(typed_hosts)),
            Self::All(_) | Self::Named(_) => self.clone(),
        }
    }

    /// Returns false only if the set is plainly empty.
    pub fn may_include_any(&self) -> bool {
        let unknown = |list: &[Pattern]| list.is_empty().then_some(false);
        self.decide(&mut |list| unknown(list), &unknown) != Some(false)
    }

    /// Whether a host is in the set, given whether the host is on each list of names and each list
    /// of types. `by_name` and `by_type` may answer `None` for unknown. The result is `None` if it
    /// depends on such an answer.
    pub fn decide<'a>(
        &'a self,
        by_name: &mut dyn FnMut(&'a [Pattern]) -> Option<bool>,
        by_type: &dyn Fn(&[Pattern]) -> Option<bool>,
    ) -> Option<bool> {
        match self {
            Self::All(is_on) => Some(*is_on),
            Self::Named(list) => by_name(list),
            Self::Typed(list) => by_type(list),
            Self::Not(hosts) => hosts.decide(by_name, by_type).map(|is_on| !is_on),
            Self::Both(both) => match both.each_ref().map(|each| each.decide(by_name, by_type)) {
                [Some(false), _] | [_, Some(false)] => Some(false),
                [one, other] => one.and(other),
            },
        }
    }
}

/// Splits a value such as `"host not in: n1, n2"` into its kind and its items.
pub fn condition(value: &Value) -> Option<(String, Vec<String>)> {
    let (kind, items) = value.as_str()?.split_once(':')?;
    let kind = kind.trim().to_ascii_lowercase();
    let items = items.split(',').map(|item| item.trim().to_owned());
    matches!(
        &*kind,
        "host in" | "host not in" | "vntype in" | "vntype not in"
    )
    .then(|| (kind, items.collect()))
}

/// Returns the items of a list. If the config has a text in place of the list, the stock hook takes
/// each character for an item, and so do we.
pub fn items(list: &Value) -> Vec<String> {
    match list {
        Value::String(text) => text.chars().map(String::from).collect(),
        Value::Array(items) => {
            let texts = items.iter().filter_map(Value::as_str);
            texts.map(str::to_owned).collect()
        }
        _ => Vec::new(),
    }
}

/// Turns an item of a list of hosts into a pattern, and drops any domain. The stock hook compares
/// an item with the mom's own name, which has a domain only if `PBS_MOM_NODE_NAME` has one. Our
/// patterns never have a domain.
pub fn host_pattern(item: &str) -> Option<Pattern> {
    let is_range = item.contains("..");
    Pattern::of_fnmatch(item.split('.').next().filter(|_| !is_range)?)
}

/// Joins the names of many hosts into patterns that fit exactly those hosts. Up to 64 stay as they are,
/// so that each can get a section of its own.
pub fn joined_if_many(names: Vec<Pattern>) -> Vec<Pattern> {
    if names.len() > 64 {
        Pattern::joined(&names)
    } else {
        names
    }
}

fn named(items: &[String]) -> Hosts {
    Hosts::Named(items.iter().filter_map(|item| host_pattern(item)).collect())
}

fn typed(items: &[String]) -> Hosts {
    let patterns = items.iter().filter_map(|item| Pattern::of_fnmatch(item));
    Hosts::Typed(patterns.collect())
}

/// Truth as in Python, where even the text `"false"` is true.
fn is_true(value: &Value) -> bool {
    *value != false && *value != 0 && *value != ""
}
