//! The hosts on which a switch in the stock hook's config is on. Pure.
//!
//! Any switch can be a condition such as `"host in: n*"`. `enabled` also depends on the lists beside
//! it, in this order: `exclude_vntypes` and `exclude_hosts` switch it off, `include_hosts` switches it
//! on, and `run_only_on_hosts` switches it off everywhere else.

use serde_json::Value;

use crate::settings::review::Pattern;

pub const HOST_LISTS: [&str; 3] = ["exclude_hosts", "include_hosts", "run_only_on_hosts"];
pub const TYPE_LIST: &str = "exclude_vntypes";

#[derive(Clone, Debug)]
pub enum Hosts {
    All(bool),
    /// Those whose name fits any of these.
    Named(Vec<Pattern>),
    /// Those whose `vntype` fits any of these.
    Typed(Vec<Pattern>),
    Not(Box<Hosts>),
    Both(Box<[Hosts; 2]>),
}

impl Hosts {
    /// Where the value is true. `default` is for a key that is left out.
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
            hosts.not()
        } else {
            hosts
        }
    }

    /// Where the hook runs at all.
    pub fn of_hook(config: &Value) -> Self {
        Self::of_section(config, true)
    }

    /// Where that controller is on, provided that the hook runs there.
    pub fn of_controller(config: &Value, controller: &str) -> Self {
        Self::of_section(&config["cgroup"][controller], false)
    }

    fn of_section(section: &Value, default: bool) -> Self {
        let [excluded, included, only] = HOST_LISTS.map(|key| items(&section[key]));
        let (types, enabled) = (items(&section[TYPE_LIST]), &section["enabled"]);
        // Beside one of these lists, the hook takes a value such as "true" or 1 for false.
        let is_proper = enabled.is_null() || enabled.is_boolean() || condition(enabled).is_some();
        let has_list = [&excluded, &included, &types]
            .iter()
            .any(|list| !list.is_empty());
        let hosts = Self::of_switch(enabled, default)
            .and(Self::All(is_proper || !has_list))
            .and(typed(&types).not())
            .and(named(&excluded).not())
            .or(named(&included));
        match only.is_empty() {
            true => hosts,
            false => hosts.and(named(&only)),
        }
    }

    pub fn not(self) -> Self {
        Self::Not(Box::new(self))
    }

    pub fn and(self, other: Self) -> Self {
        Self::Both(Box::new([self, other]))
    }

    pub fn or(self, other: Self) -> Self {
        self.not().and(other.not()).not()
    }

    /// `None` stands for a host that no list names, or that has no `vntype`.
    pub fn include(&self, host: Option<&str>, vntype: Option<&str>) -> bool {
        let has = |list: &[Pattern], name: Option<&str>| {
            Some(name.is_some_and(|name| list.iter().any(|each| each.fits(name))))
        };
        let vntype = vntype.or(Some("__unknown__"));
        self.decide(&mut |list| has(list, host), &|list| has(list, vntype)) == Some(true)
    }

    /// False if it is plain that there is no such host.
    pub fn may_include_any(&self) -> bool {
        let unknown = |list: &[Pattern]| list.is_empty().then_some(false);
        self.decide(&mut |list| unknown(list), &unknown) != Some(false)
    }

    /// `None` if the answer depends on a list for which `by_name` or `by_type` gives `None`.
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

/// The kind and the items of a value such as `"host not in: n1, n2"`.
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

/// The hook takes each character of a text for an item, where it expects a list.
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

/// The hook compares an item with the mom's name for itself. That has a domain only if
/// `PBS_MOM_NODE_NAME` gives it one, and our patterns never have one.
pub fn host_pattern(item: &str) -> Option<Pattern> {
    let is_range = item.contains("..");
    Pattern::of_fnmatch(item.split('.').next().filter(|_| !is_range)?)
}

fn named(items: &[String]) -> Hosts {
    Hosts::Named(items.iter().filter_map(|item| host_pattern(item)).collect())
}

fn typed(items: &[String]) -> Hosts {
    let patterns = items.iter().filter_map(|item| Pattern::of_fnmatch(item));
    Hosts::Typed(patterns.collect())
}

/// As in Python, where `"false"` is true.
fn is_true(value: &Value) -> bool {
    *value != false && *value != 0 && *value != ""
}
