//! What to write in place of a line that can't be read. A line that is offered has been tried. Pure.

use anyhow::Result;
use serde_json::json;
use toml::de::DeTable;

use super::{Pattern, Settings, host_list, keys};

const QUOTES: &[char] = &['"', '\'', '“', '”', '„', '‘', '’', '«', '»', '`'];

/// The cure for a node section whose name is no pattern. `rule` is the rule that the name breaks.
pub fn for_pattern(name: &str, rule: &anyhow::Error) -> String {
    let are_valid = |meant: &Vec<String>| meant.iter().all(|each| each.parse::<Pattern>().is_ok());
    let meant = host_list::patterns(name).filter(are_valid);
    meant.map_or_else(|| rule.to_string(), |meant| write_sections(&meant))
}

pub fn write_sections(patterns: &[String]) -> String {
    let header = |pattern| format!("[node.\"{pattern}\"]");
    let headers: Vec<_> = patterns.iter().map(header).collect();
    let each = match headers.len() {
        1 => "",
        _ => ", each with these settings",
    };
    format!(
        "a pattern is a shell's, and fits a host's name without its domain: write {}{each}",
        headers.join(" and ")
    )
}

pub fn for_unknown_key(key: &str) -> String {
    match keys::nearest(key) {
        Some(known) => format!("remove it, or spell it {known}"),
        None => "remove it; cpusetctl config --config /dev/null lists all settings".to_owned(),
    }
}

/// The cause and the cure for a line that is no TOML, if it is clear what the line was to be.
/// `code` is the line without its comment.
pub fn for_syntax(code: &str) -> Option<(String, String)> {
    let code = code.trim();
    if DeTable::parse(code).is_ok() {
        return None;
    }
    match code.strip_prefix('[') {
        Some(header) => for_header(header.strip_suffix(']').unwrap_or(header)),
        None => for_setting(code),
    }
}

/// The cure for any other line that is no TOML, by the parser's `message`.
pub fn for_message(message: &str) -> &'static str {
    const BY_WORDS: [(&str, &str); 4] = [
        ("duplicate", "write each setting and section once"),
        ("carriage return", "save the file with Unix line ends"),
        ("missing comma", "put a comma between the list's items"),
        (
            "key with no value",
            "write it as KEY = VALUE, or start it with # if it is a comment",
        ),
    ];
    let found = BY_WORDS.iter().find(|(words, _)| message.contains(words));
    found.map_or(
        "put text in straight quotes, as in reserved = \"0-1\" or [node.\"n*\"], but not true, false or a number; close each bracket, and start other lines with #",
        |(_, cure)| cure,
    )
}

fn for_header(header: &str) -> Option<(String, String)> {
    let (kind, name) = header.trim().split_once(['.', ' ', ':'])?;
    let name = unquoted(name);
    let cure = match (&*kind.to_ascii_lowercase(), name.parse::<Pattern>()) {
        ("node", Ok(_)) => format!("write [node.\"{name}\"]"),
        ("node", Err(rule)) => for_pattern(name, &rule),
        ("queue", _) if is_queue_name(name) => format!("write [queue.\"{name}\"]"),
        _ => return None,
    };
    Some((format!("bad header of a {kind} section"), cure))
}

pub fn is_queue_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    !name.is_empty() && name.bytes().all(is_plain)
}

fn for_setting(code: &str) -> Option<(String, String)> {
    let is_separator = |each: char| each.is_whitespace() || "=:".contains(each);
    let (key, value) = code.split_once(is_separator)?;
    let key = unquoted(key).to_ascii_lowercase();
    let value = value.trim_start_matches(is_separator);
    let value = unquoted(value.trim_end_matches([';', ',']));
    let items = value.trim_matches(['[', ']']).split([',', ' ']);
    let items: Vec<_> = items
        .map(unquoted)
        .filter(|each| !each.is_empty())
        .collect();
    let switch = match &*value.to_ascii_lowercase() {
        "true" | "yes" | "y" | "on" | "enabled" | "1" => "true",
        "false" | "no" | "n" | "off" | "disabled" | "0" => "false",
        _ => "",
    };
    let quoted = json!(value).to_string();
    let spellings = [switch, &quoted, value, &json!(items).to_string()];
    let lines = spellings.map(|spelling| format!("{key} = {spelling}"));
    let works = |line: &&String| !items.is_empty() && matches!(try_line(line), Ok(true));
    match (
        lines.iter().find(works),
        try_line(&format!("{key} = {quoted}")),
    ) {
        (Some(line), _) => Some((
            format!("this is not how TOML sets {key}"),
            format!("write {line}"),
        )),
        (None, Err(wanted)) if keys::nearest(&key) == Some(&*key) => Some((
            format!("bad value for {key}"),
            format!("give it {wanted:#}"),
        )),
        (None, Ok(false)) if code.contains('=') => Some((
            format!("unknown setting \"{}\"", crate::text::cut(&key, 60)),
            for_unknown_key(&key),
        )),
        _ => None,
    }
}

/// Whether the line's key is known. An error says what the value should have been.
fn try_line(line: &str) -> Result<bool> {
    let mut entries = DeTable::parse(line)?.into_inner().into_iter();
    entries.next().map_or(Ok(false), |(key, value)| {
        Settings::default().set(key.get_ref(), value.get_ref())
    })
}

fn unquoted(text: &str) -> &str {
    text.trim().trim_matches(QUOTES).trim()
}
