//! Guesses what the admin meant by a line that can't be read, and offers that as the cure.
//!
//! Before a corrected `key = value` is offered, it is tried out, so following the cure gives a valid line.

use anyhow::Result;
use serde_json::json;
use toml::de::DeTable;

use super::host_list;
use crate::{
    File, HostPattern, KEYS, MAX_FAULTS, Settings,
    file::{Clue, Entry, Fault, UNKNOWN_KEY_CURE, is_queue_name},
};

const QUOTES: &[char] = &['"', '\'', '“', '”', '„', '‘', '’', '«', '»', '`'];

/// Replaces the loader's general cures with particular ones, wherever a fault has a clue.
pub fn improve(file: &mut File) {
    let mut syntax_errors = 0;
    let mut faults = std::mem::take(&mut file.faults);
    for fault in &mut faults {
        match fault.clue.take() {
            Some(Clue::UnknownKey(entry)) => fault.cure = for_unknown_entry(&entry),
            Some(Clue::BadPattern(name)) => fault.cure = for_pattern(&name, &fault.cure),
            // Each guess takes a while, and a file that isn't TOML at all has a fault on every line.
            Some(Clue::NotToml) if syntax_errors < MAX_FAULTS => {
                syntax_errors += 1;
                explain_syntax_error(fault, code_at(file.text, fault.offset));
                if let Some(earlier) = line_with_same_key(file, fault) {
                    fault.cure = format!("line {earlier} sets it too: remove one of the two");
                }
            }
            _ => {}
        }
    }
    file.faults = faults;
}

/// For a key that is repeated, the line of its section that has set it first.
fn line_with_same_key(file: &File, fault: &Fault) -> Option<usize> {
    let (key, _) = code_at(file.text, fault.offset)
        .split_once('=')
        .filter(|_| fault.cause.contains("duplicate"))?;
    let above = file.sections.iter().filter(|it| it.offset <= fault.offset);
    let mut entries = above.max_by_key(|section| section.offset)?.entries.iter();
    let first = entries.find(|entry| entry.key.eq_ignore_ascii_case(unquoted(key)))?;
    Some(file.line_number(first.offset))
}

/// The line that `offset` is in, without its comment.
fn code_at(text: &str, offset: usize) -> &str {
    let start = memchr::memrchr(b'\n', &text.as_bytes()[..offset]).map_or(0, |end| end + 1);
    text[start..].split(['#', '\n']).next().unwrap_or("")
}

fn explain_syntax_error(fault: &mut Fault, code: &str) {
    if let Some((cause, cure)) = for_syntax(code) {
        (fault.cause, fault.cure) = (cause, cure);
    } else if let Some(cure) = for_parser_message(&fault.cause) {
        fault.cure = cure.to_owned();
    }
    // Text that was pasted from a web page can look right and yet have curly quotes or odd blanks.
    if let Some(odd) = code.chars().find(|each| !each.is_ascii()) {
        let number = u32::from(odd);
        fault.cause = format!("it has the character U+{number:04X}, which is not ASCII");
    }
}

/// The cure for a node section whose name is no valid pattern. If the name is no list of hosts either,
/// the cure is `rule`, the rule that the name breaks.
fn for_pattern(name: &str, rule: &str) -> String {
    let is_valid = |pattern: &String| pattern.parse::<HostPattern>().is_ok();
    let meant = host_list::patterns(name).filter(|meant| meant.iter().all(is_valid));
    meant.map_or_else(|| rule.to_owned(), |meant| write_sections(&meant))
}

/// The cure that tells the admin to write a section for each of `patterns`.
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

/// The cure for an unknown key. It also says if the value wouldn't suit the key that was meant.
fn for_unknown_entry(Entry { key, value, .. }: &Entry) -> String {
    let cure = for_unknown_key(key);
    match nearest_key(key).map(|meant| Settings::default().set(meant, value)) {
        Some(Err(wanted)) => format!("{cure} and give it {wanted:#}"),
        _ => cure,
    }
}

fn for_unknown_key(key: &str) -> String {
    match nearest_key(key) {
        Some(known) => format!("remove it, or spell it {known}"),
        None => UNKNOWN_KEY_CURE.to_owned(),
    }
}

/// The key that is spelled most like `unknown`, or `None` if no key is close.
pub fn nearest_key(unknown: &str) -> Option<&'static str> {
    // Likeness is the Jaro similarity, in thousandths.
    const CLOSE_ENOUGH: u32 = 730;
    let unknown: String = unknown.chars().take(40).collect();
    let likeness = |key: &&str| (strsim::jaro(key, &unknown) * 1000.0) as u32;
    let nearest = KEYS.iter().copied().max_by_key(likeness);
    nearest.filter(|key| likeness(key) >= CLOSE_ENOUGH)
}

/// The cause and the cure for a line that isn't TOML, if it is clear what the line was meant to be.
/// `code` is the line without its comment.
fn for_syntax(code: &str) -> Option<(String, String)> {
    let code = code.trim();
    // A line that is valid by itself, such as a repeated key, needs no other spelling.
    if DeTable::parse(code).is_ok() {
        return None;
    }
    match code.strip_prefix('[') {
        Some(header) => for_header(header.strip_suffix(']').unwrap_or(header)),
        None => for_setting(code),
    }
}

/// The cure for some common mistakes, which are recognised by words in the TOML parser's `message`.
fn for_parser_message(message: &str) -> Option<&'static str> {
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
    found.map(|(_, cure)| *cure)
}

/// The cause and the cure for a header such as `[node.gpu*]` or `[queue batch]`.
fn for_header(header: &str) -> Option<(String, String)> {
    let (kind, name) = header.trim().split_once(['.', ' ', ':'])?;
    let name = unquoted(name);
    let cure = match (&*kind.to_ascii_lowercase(), name.parse::<HostPattern>()) {
        ("node", Ok(_)) => format!("write [node.\"{name}\"]"),
        ("node", Err(rule)) => for_pattern(name, &rule.to_string()),
        ("queue", _) if is_queue_name(name) => format!("write [queue.\"{name}\"]"),
        _ => return None,
    };
    Some((format!("bad header of a {kind} section"), cure))
}

/// The cause and the cure for a line such as `History: OFF`. The value is tried as a switch, as a
/// string, as it stands and as an array, and the first spelling that the key accepts is offered.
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
        (None, Err(wanted)) if KEYS.contains(&&*key) => Some((
            format!("bad value for {key}"),
            format!("give it {wanted:#}"),
        )),
        (None, Ok(false)) if code.contains('=') => Some((
            format!(
                "unknown setting \"{}\"",
                cpusetctl_linux::text::cut(&key, 60)
            ),
            for_unknown_key(&key),
        )),
        _ => None,
    }
}

/// Applies `line` to default settings, and returns whether its key is known. An error says what the value should have been.
fn try_line(line: &str) -> Result<bool> {
    let mut entries = DeTable::parse(line)?.into_inner().into_iter();
    entries.next().map_or(Ok(false), |(key, value)| {
        Settings::default().set(key.get_ref(), value.get_ref())
    })
}

fn unquoted(text: &str) -> &str {
    text.trim().trim_matches(QUOTES).trim()
}
