//! Reads and writes a job's published layout, which says which CPUs and memory nodes the job has on
//! each host.
//!
//! On Torque, the layout comes first in the job's comment, and any other text follows it:
//! `cpuset tg036:8-15+tg037:0-3 memset tg036:1+tg037:0 | other text`. On OpenPBS, the layout is in
//! the resources `cpuset` and `memset`.
//!
//! A long layout is folded: hosts with the same CPUs share an entry, which names them by their
//! places in `exec_host`. For example, `cpuset #1-4,6:0-15+#5:8-15` gives the fifth host CPUs 8-15.
//! Names couldn't be folded in general, since a site's names need not count up.

use std::collections::{BTreeMap, HashMap};

use cpusetctl_linux::sets::{
    Cpus, Mems, Set,
    kind::{Cpu, Mem},
};

use itertools::Itertools;

use super::{ExecHost, Host, is_host_name};

/// A layout is folded if it would be longer than this.
const LONGEST_UNFOLDED: usize = 4096;
const SEPARATOR: &str = " | ";
/// The start of the part of a comment that says why a node has refused to start the job.
const REFUSED: &str = "cpusetctl: refused on ";
const KILLED: &str = "cpusetctl: killed for memory on ";

/// A job's layout on one host.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub host: String,
    pub cpus: Cpus,
    pub mems: Option<Mems>,
}

/// Places of hosts in `exec_host`, counted from 1. A host that is listed again keeps its first place.
type Places = Set<Host>;

/// One list of a layout, such as `n1:0-3+n2:4-7`.
enum List<K> {
    Named(Vec<(String, Set<K>)>),
    Folded(Vec<(Places, Set<K>)>),
}

pub fn has_layout(comment: &str) -> bool {
    split(comment).0.is_some()
}

/// Whether the comment starts as a folded layout does, even if the rest is damaged.
pub fn looks_folded(comment: &str) -> bool {
    let rest = comment.trim_start().strip_prefix("cpuset");
    rest.is_some_and(|rest| rest.trim_start().starts_with('#'))
}

/// The layout in the comment of a job on `hosts`. The list is empty if there is no layout, or if a
/// folded layout is for more hosts than those.
pub fn read(comment: &str, hosts: &ExecHost) -> Vec<Entry> {
    let layout = split(comment).0;
    layout.map_or(Vec::new(), |(cpus, mems)| {
        entries(cpus.by_name(hosts), mems.by_name(hosts))
    })
}

/// Returns the comment `old` with the new layout of a job on `hosts`. An earlier run's layout and
/// refusal are removed, and other people's text is kept. With an empty layout, only their text is
/// left.
pub fn write(layout: &[Entry], hosts: &ExecHost, old: &str) -> String {
    let cpus = layout.iter().map(|entry| (&entry.host, &entry.cpus));
    let mems = (layout.iter()).filter_map(|entry| Some((&entry.host, entry.mems.as_ref()?)));
    let mut ours = format!(
        "cpuset {} memset {}",
        named(cpus.clone()),
        named(mems.clone())
    );
    if ours.len() > LONGEST_UNFOLDED
        && let Some((cpus, mems)) = folded(cpus, hosts).zip(folded(mems, hosts))
    {
        ours = format!("cpuset {cpus} memset {mems}");
    }
    match of_others(old).as_str() {
        others if layout.is_empty() => others.to_owned(),
        "" => ours,
        others => format!("{ours}{SEPARATOR}{others}"),
    }
}

fn named<'a, K: 'a>(list: impl Iterator<Item = (&'a String, &'a Set<K>)>) -> String {
    list.map(|(host, set)| format!("{host}:{set}")).join("+")
}

/// Returns `None` if a host of the list isn't among `hosts`.
fn folded<'a, K: 'a>(
    list: impl Iterator<Item = (&'a String, &'a Set<K>)>,
    hosts: &ExecHost,
) -> Option<String> {
    let place_of: HashMap<_, _> = hosts.0.iter().map(|host| &host.name).zip(1..).collect();
    let mut alike = HashMap::<_, Vec<u32>>::new();
    for (host, set) in list {
        (alike.entry(set.to_string()).or_default()).push(*place_of.get(host)?);
    }
    let groups = alike.into_iter().sorted_by_key(|(_, places)| places[0]);
    let entry = |(set, places): (String, Vec<u32>)| format!("#{}:{set}", Places::from_iter(places));
    Some(groups.map(entry).join("+"))
}

/// The refusal in a comment, as `HOST: CAUSE`.
pub fn refusal(comment: &str) -> Option<&str> {
    Some(comment.split_once(REFUSED)?.1.split('|').next()?.trim())
}

/// What others have written into a comment, such as the scheduler's reason for not running the job.
pub fn of_others(comment: &str) -> String {
    without_refusal(split(comment).1).trim().to_owned()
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

/// Whether the comment says that a run of the job was killed for memory.
pub fn has_kill(comment: &str) -> bool {
    comment.contains(KILLED)
}

/// Returns the comment `old`, with the words that the job was killed for memory on `host`.
pub fn with_kill(old: &str, host: &str) -> String {
    let parts = [old.trim(), &format!("{KILLED}{host}")];
    parts.iter().filter(|part| !part.is_empty()).join(SEPARATOR)
}

/// Removes what we have said of an earlier run: its refusal, or its kill.
fn without_refusal(comment: &str) -> String {
    let parts = comment.split('|');
    let others: Vec<_> = parts
        .filter(|part| {
            ![REFUSED, KILLED]
                .iter()
                .any(|ours| part.trim().starts_with(ours))
        })
        .collect();
    others.join("|")
}

/// A layout's list of CPUs, and its list of memory nodes.
type Lists = (List<Cpu>, List<Mem>);

/// Returns a comment's layout, and the text after it.
fn split(comment: &str) -> (Option<Lists>, &str) {
    let (first, others) = comment.split_once('|').unwrap_or((comment, ""));
    parse(first).map_or((None, comment), |layout| (Some(layout), others))
}

fn parse(text: &str) -> Option<Lists> {
    match text.split_whitespace().collect::<Vec<_>>()[..] {
        ["cpuset", cpus] => Some((List::parse(cpus)?, List::Named(Vec::new()))),
        ["cpuset", cpus, "memset", mems] => List::parse(cpus).zip(List::parse(mems)),
        _ => None,
    }
}

impl<K: Clone> List<K> {
    fn parse(text: &str) -> Option<Self> {
        if !text.starts_with('#') {
            return by_host(text).map(Self::Named);
        }
        let groups = pairs(text, |places| {
            places.strip_prefix('#')?.parse::<Places>().ok()
        })?;
        // Each host has one place. This check also keeps a short text from unfolding to a huge one.
        let all = Places::union_of(groups.iter().map(|(places, _)| places));
        let count: usize = groups.iter().map(|(places, _)| places.len()).sum();
        (count == all.len() && all.first() > Some(0)).then_some(Self::Folded(groups))
    }

    /// A folded list is returned in the order of `hosts`. It is empty if `hosts` lacks one of its
    /// places, because the other places may then have shifted too.
    fn by_name(self, hosts: &ExecHost) -> Vec<(String, Set<K>)> {
        let groups = match self {
            Self::Named(list) => return list,
            Self::Folded(groups) => groups,
        };
        if (groups.iter()).any(|(places, _)| places.last() > Some(hosts.0.len() as u32)) {
            return Vec::new();
        }
        let each_host = groups.iter().flat_map(|(places, set)| {
            (places.iter()).map(move |place| (&hosts.0[place as usize - 1], set))
        });
        (each_host.sorted_by_key(|(host, _)| host.entry))
            .map(|(host, set)| (host.name.clone(), set.clone()))
            .collect()
    }
}

/// Reads a layout from OpenPBS's `resources_used.cpuset` and `resources_used.memset`. Each looks
/// like `'{"tg037": "2-3", "tg036": "1"}'`.
pub fn read_resources(cpus: &str, mems: &str) -> Option<Vec<Entry>> {
    Some(entries(object(cpus)?, object(mems).unwrap_or_default()))
}

/// Reads one such resource, which has a set for each host.
pub fn object<K>(text: &str) -> Option<Vec<(String, Set<K>)>> {
    let by_host: BTreeMap<String, Set<K>> = serde_json::from_str(&plain_json(text)).ok()?;
    Some(by_host.into_iter().collect())
}

/// Takes away the quotes, escapes and line breaks that OpenPBS adds to a resource's JSON.
pub(crate) fn plain_json(text: &str) -> String {
    text.replace(
        |sign: char| sign.is_whitespace() || matches!(sign, '\\' | '\''),
        "",
    )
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
    pairs(text, |host| is_host_name(host).then(|| host.to_owned()))
}

/// Reads `KEY:SET+KEY:SET`, where no set is empty.
fn pairs<T, K>(text: &str, read_key: impl Fn(&str) -> Option<T>) -> Option<Vec<(T, Set<K>)>> {
    let entry = |entry: &str| {
        let (key, list) = entry.split_once(':')?;
        let set = list.parse().ok().filter(|set: &Set<K>| !set.is_empty())?;
        Some((read_key(key)?, set))
    };
    let mut entries: Vec<_> = text.split('+').map(entry).collect::<Option<_>>()?;
    entries.shrink_to_fit();
    Some(entries)
}

#[cfg(test)]
mod tests {
    use super::{Entry, ExecHost, has_layout, refusal, with_refusal};

    fn read(comment: &str) -> Vec<Entry> {
        super::read(comment, &ExecHost::default())
    }

    fn write(layout: &[Entry], old: &str) -> String {
        super::write(layout, &ExecHost::default(), old)
    }

    /// A job on `count` hosts. `cpus` gives the CPUs at each place, or "" for an unconfined host.
    fn wide(count: usize, cpus: impl Fn(usize) -> String) -> (ExecHost, Vec<Entry>) {
        let name = |place| format!("x{}c{}s0.compute.example.org", place % 7, place / 7);
        let slots: Vec<_> = (1..=count).map(|place| name(place) + "/0").collect();
        let layout = (1..=count).map(|place| Entry {
            host: name(place),
            cpus: cpus(place).parse().unwrap(),
            mems: "0-1".parse().ok(),
        });
        let layout = layout.filter(|entry| !entry.cpus.is_empty()).collect();
        (slots.join("+").parse().unwrap(), layout)
    }

    #[test]
    fn hosts_of_a_wide_job_that_are_alike_share_an_entry() {
        let (hosts, layout) = wide(10_000, |place| match place {
            5 => "8-15".into(),
            9 => String::new(),
            _ => "0-15".into(),
        });
        let text = super::write(&layout, &hosts, "ops");
        let expected = "cpuset #1-4,6-8,10-10000:0-15+#5:8-15 memset #1-8,10-10000:0-1 | ops";
        assert_eq!(text, expected);
        assert_eq!(super::read(&text, &hosts), layout);
        // A requeued job has no hosts, but its old layout is still known as ours.
        assert!(has_layout(&text) && read(&text).is_empty());
        assert_eq!(write(&[], &text), "ops");
        assert_eq!(super::read(&text, &wide(9_999, |_| String::new()).0), []);
    }

    #[test]
    fn ten_thousand_hosts_fit_even_if_no_two_neighbours_are_alike() {
        let (hosts, layout) = wide(10_000, |place| {
            format!("{0},{1}", place % 191, place % 191 + 192)
        });
        let text = super::write(&layout, &hosts, "");
        assert!(text.len() < 100_000, "{}", text.len());
        assert_eq!(super::read(&text, &hosts), layout);
    }

    #[test]
    fn a_small_job_names_its_hosts() {
        let (hosts, layout) = wide(32, |_| "0-15".into());
        assert_eq!(read(&super::write(&layout, &hosts, "")), layout);
    }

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
            "cpuset #0:1",
            "cpuset #1-2:1+#2:3",
            "cpuset #1:1+a:3",
            "Job started on Wed Jul 03 at 12:16",
        ] {
            assert!(!has_layout(comment), "{comment}");
        }
    }
}
