//! Reads and writes a job's published layout, which says which CPUs and memory nodes the job has on
//! each host.
//!
//! On Torque, the layout comes first in the job's comment, and any other text follows it:
//! `cpuset tg036:8-15+tg037:0-3 memset tg036:1+tg037:0 | other text`. On OpenPBS, the layout is in
//! the resources `cpuset` and `memset`.

use std::collections::BTreeMap;

use cpusetctl_linux::sets::{Cpus, Mems, Set};

use super::is_host_name;

const SEPARATOR: &str = " | ";
/// The start of the part of a comment that says why a node has refused to start the job.
const REFUSED: &str = "cpusetctl: refused on ";

/// A job's layout on one host.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub host: String,
    pub cpus: Cpus,
    pub mems: Option<Mems>,
}

/// The layout in a comment. The list is empty if there is no layout.
pub fn read(comment: &str) -> Vec<Entry> {
    split(comment).0
}

/// Returns the comment `old` with the new layout. An earlier run's layout and refusal are removed,
/// and other people's text is kept. With an empty layout, only their text is left.
pub fn write(layout: &[Entry], old: &str) -> String {
    let cpus: Vec<_> = layout
        .iter()
        .map(|entry| format!("{}:{}", entry.host, entry.cpus))
        .collect();
    let mems: Vec<_> = layout
        .iter()
        .filter_map(|entry| Some(format!("{}:{}", entry.host, entry.mems.as_ref()?)))
        .collect();
    let ours = format!("cpuset {} memset {}", cpus.join("+"), mems.join("+"));
    match without_refusal(split(old).1).trim() {
        others if layout.is_empty() => others.to_owned(),
        "" => ours,
        others => format!("{ours}{SEPARATOR}{others}"),
    }
}

/// The refusal in a comment, as `HOST: CAUSE`.
pub fn refusal(comment: &str) -> Option<&str> {
    Some(comment.split_once(REFUSED)?.1.split('|').next()?.trim())
}

/// Returns the comment `old` with this refusal, in place of any earlier refusal.
pub fn with_refusal(old: &str, host: &str, cause: &str) -> String {
    // qalter has no way to escape a quote.
    let cause = format!("{cause:.300}").replace(['|', '"', '\''], "");
    let (rest, ours) = (without_refusal(old), format!("{REFUSED}{host}: {cause}"));
    match rest.trim() {
        "" => ours,
        rest => format!("{rest}{SEPARATOR}{ours}"),
    }
}

fn without_refusal(comment: &str) -> String {
    let parts = comment.split('|');
    let others: Vec<_> = parts
        .filter(|part| !part.trim().starts_with(REFUSED))
        .collect();
    others.join("|")
}

/// Returns a comment's layout, and the text after it.
fn split(comment: &str) -> (Vec<Entry>, &str) {
    let (first, others) = comment.split_once('|').unwrap_or((comment, ""));
    parse(first).map_or((Vec::new(), comment), |layout| (layout, others))
}

fn parse(text: &str) -> Option<Vec<Entry>> {
    match text.split_whitespace().collect::<Vec<_>>()[..] {
        ["cpuset", cpus] => Some(entries(by_host(cpus)?, Vec::new())),
        ["cpuset", cpus, "memset", mems] => Some(entries(by_host(cpus)?, by_host(mems)?)),
        _ => None,
    }
}

/// Reads a layout from OpenPBS's `resources_used.cpuset` and `resources_used.memset`. Each looks
/// like `'{"tg037": "2-3", "tg036": "1"}'`.
pub fn read_resources(cpus: &str, mems: &str) -> Option<Vec<Entry>> {
    Some(entries(object(cpus)?, object(mems).unwrap_or_default()))
}

/// Reads one such resource, which has a set for each host.
pub fn object<K>(text: &str) -> Option<Vec<(String, Set<K>)>> {
    let json: String = text
        .chars()
        .filter(|character| !character.is_whitespace() && !matches!(character, '\\' | '\''))
        .collect();
    let by_host: BTreeMap<String, Set<K>> = serde_json::from_str(&json).ok()?;
    Some(by_host.into_iter().collect())
}

fn entries(cpus: Vec<(String, Cpus)>, mems: Vec<(String, Mems)>) -> Vec<Entry> {
    let mut mems: BTreeMap<_, _> = mems.into_iter().collect();
    cpus.into_iter()
        .map(|(host, cpus)| Entry {
            mems: mems.remove(&host),
            host,
            cpus,
        })
        .collect()
}

/// Reads a set for each host, as in `tg036:8-15+tg037:0-3`. Torque's `cpuset_string` has this form
/// too.
pub fn by_host<K>(text: &str) -> Option<Vec<(String, Set<K>)>> {
    let entry = |entry: &str| {
        let (host, list) = entry.split_once(':')?;
        let set = list.parse().ok().filter(|set: &Set<K>| !set.is_empty())?;
        is_host_name(host).then(|| (host.to_owned(), set))
    };
    let mut entries: Vec<_> = text.split('+').map(entry).collect::<Option<_>>()?;
    entries.shrink_to_fit();
    Some(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_replaces_the_last_one_and_goes_at_the_next_start() {
        let first = with_refusal("cpuset n1:0 memset n1:0 | ours|theirs", "n1", "no 'np'");
        let second = with_refusal(&first, "n2", "a | b");
        assert_eq!(refusal(&first), Some("n1: no np"));
        assert_eq!(refusal(&second), Some("n2: a  b"));
        assert_eq!(read(&second), read("cpuset n1:0 memset n1:0"));
        assert_eq!(write(&[], &second), "ours|theirs");
        assert_eq!(write(&[], &with_refusal("", "n1", "why")), "");
    }

    const TWO_HOSTS: &str = "cpuset tg036:8-15+tg037:0-3,6 memset tg036:1+tg037:0";

    #[test]
    fn a_layout_reads_back_as_it_was_written() {
        let layout = read(TWO_HOSTS);
        assert_eq!(
            layout[1],
            Entry {
                host: "tg037".into(),
                cpus: "0-3,6".parse().unwrap(),
                mems: "0".parse().ok()
            }
        );
        assert_eq!(write(&layout, ""), TWO_HOSTS);
    }

    #[test]
    fn an_earlier_layout_is_replaced_and_others_text_is_kept() {
        let layout = read(TWO_HOSTS);
        for old in [
            "cpuset old:0 memset old:0 | held by ops | call",
            "held by ops | call",
        ] {
            assert_eq!(
                write(&layout, old),
                format!("{TWO_HOSTS} | held by ops | call")
            );
        }
    }

    #[test]
    fn an_empty_layout_removes_the_earlier_one() {
        assert_eq!(
            [
                write(&[], TWO_HOSTS),
                write(&[], "cpuset a:0 memset a:0 | ops")
            ],
            ["", "ops"]
        );
    }

    #[test]
    fn prose_that_starts_with_cpuset_is_no_layout() {
        for comment in [
            "cpuset trouble: ask ops",
            "cpuset",
            "cpuset a:",
            "Job started on Wed Jul 03 at 12:16",
        ] {
            assert_eq!(read(comment), [], "{comment}");
        }
    }
}
