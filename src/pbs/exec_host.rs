//! A job's `exec_host`, which lists its hosts and its slots on each: `n1/0-3+n2/8-11`. Each part
//! between the plus signs is an entry, and a host can have several entries.

use std::{collections::HashMap, str::FromStr};

use anyhow::{Context, Result, ensure};
use cpusetctl_linux::{
    host_name::{is_host_name, same_host},
    problem::{ErrorKind, NodeFault},
    sets::Slots,
};

/// The job's hosts, in the order in which they are first named. A host's entries are merged.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExecHost(pub Vec<Host>);

#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub name: String,
    /// Empty if the host is named without slots.
    pub slots: Slots,
    /// The position of the host's first entry. The host's port has the same position in
    /// `exec_port`.
    pub entry: usize,
    /// How many entries the host has.
    pub entries: usize,
    /// The number of CPUs on this host. OpenPBS writes an entry as `host/N*C`, where C is the
    /// number of CPUs and N names no CPU. An entry without `*C` counts one for each of its slots.
    pub count: usize,
}

impl ExecHost {
    /// Finds the node called `name` among the job's hosts.
    pub fn host(&self, name: &str) -> Result<&Host> {
        find_host(&self.0, |host| &host.name, name).ok_or_else(|| {
            let names: Vec<_> = self
                .0
                .iter()
                .take(8)
                .map(|host| host.name.as_str())
                .collect();
            NodeFault::Name.mark(ErrorKind::Input.error(
                format!(
                    "this node is {name}, but exec_host names {}",
                    names.join(", ")
                ),
                "set node_name in the settings to the server's name for this node",
            ))
        })
    }

    pub fn total_slots(&self) -> usize {
        self.0.iter().map(|host| host.count).sum()
    }
}

impl FromStr for ExecHost {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut hosts: Vec<(Host, smallvec::SmallVec<[Slots; 1]>)> = Vec::with_capacity(1);
        let mut positions = HashMap::new();
        for (entry, part) in text.split('+').enumerate() {
            let (name, slots, count) = parse_entry(part).map_err(|cause| {
                ErrorKind::Input.error(
                    format!("bad exec_host entry \"{:.80}\": {cause}", part.trim()),
                    "write it as qstat -f does, such as n1/0-3+n2/8-11",
                )
            })?;
            let position = *positions.entry(name).or_insert_with(|| {
                hosts.push((
                    Host {
                        name: name.to_owned(),
                        slots: Slots::default(),
                        entry,
                        entries: 0,
                        count: 0,
                    },
                    Default::default(),
                ));
                hosts.len() - 1
            });
            hosts[position].0.count += count;
            hosts[position].0.entries += 1;
            hosts[position].1.push(slots);
        }
        let merged = hosts.into_iter().map(|(host, slots)| Host {
            slots: Slots::union_of(&slots),
            ..host
        });
        Ok(Self(merged.collect()))
    }
}

fn parse_entry(entry: &str) -> Result<(&str, Slots, usize)> {
    let (host, numbers) = entry.split_once('/').unwrap_or((entry, ""));
    let name = host.split(':').next().unwrap_or("").trim();
    ensure!(is_host_name(name), "it doesn't start with a host name");
    let (list, count) = numbers
        .split_once('*')
        .map_or((numbers, None), |(list, count)| (list, Some(count)));
    let slots: Slots = list.parse()?;
    let count = match count {
        Some(count) => usize::from(
            count
                .trim()
                .parse::<u16>()
                .ok()
                .context("no count after *")?,
        ),
        None => slots.len(),
    };
    Ok((name, slots, count))
}

/// If `name` is a NUMA board of `host`, returns the board's number. A Torque that is built with
/// NUMA support has the nodes `n1-0`, `n1-1` and so on in place of `n1`.
pub fn board_number(name: &str, host: &str) -> Option<u32> {
    let (owner, number) = name.rsplit_once('-')?;
    // Torque never writes leading zeros, so `n1-00` is a host and not a board.
    let is_plain = number == "0" || !number.starts_with('0');
    (is_plain && same_host(owner, host)).then(|| number.parse().ok())?
}

/// Finds the item for the host `name`. An exact name is best. Next comes the same host with more or
/// less of its domain, and last a NUMA board of the host. If several items fit equally, none is
/// chosen.
///
/// Only board 0 can stand for its host, because only its slots count from the host's first CPU.
pub fn find_host<'a, T>(items: &'a [T], name_of: impl Fn(&T) -> &str, name: &str) -> Option<&'a T> {
    let only = |fits: &dyn Fn(&str) -> bool| {
        let mut alike = items.iter().filter(|item| fits(name_of(item)));
        alike.next().filter(|_| alike.next().is_none())
    };
    items
        .iter()
        .find(|item| name_of(item).eq_ignore_ascii_case(name))
        .or_else(|| only(&|other| same_host(other, name)))
        .or_else(|| {
            only(&|other| board_number(other, name).is_some())
                .filter(|item| board_number(name_of(item), name) == Some(0))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slots(exec_host: &str, node: &str) -> Result<String> {
        Ok(exec_host.parse::<ExecHost>()?.host(node)?.slots.to_string())
    }

    #[test]
    fn a_hosts_slots_are_the_union_of_its_entries() {
        for (exec_host, node, expected) in [
            ("n/1+n/0", "n", "0-1"),
            ("n/2-11,13,16-18", "n", "2-11,13,16-18"),
            ("n/0-1+m/0+n/4-5", "n", "0-1,4-5"),
            ("n1/0-3+n2/8-11", "n2", "8-11"),
            ("n1.example.org/0-3", "n1", "0-3"),
            ("N1/0-3", "n1.example.org", "0-3"),
            ("n:15002/14*2", "n", "14"),
            ("ip-10-0-1-168/0-1+ip-10-0-1/2", "ip-10-0-1", "2"),
        ] {
            assert_eq!(slots(exec_host, node).unwrap(), expected, "{exec_host}");
        }
    }

    #[test]
    fn a_missing_host_gets_an_error_that_names_both_and_the_setting() {
        let error = slots("n1.example.org/0-3", "n10").unwrap_err().to_string();
        assert!(
            ["n10", "n1.example.org", "node_name"]
                .iter()
                .all(|word| error.contains(word)),
            "{error}"
        );
    }

    #[test]
    fn a_short_name_that_fits_two_hosts_is_not_guessed() {
        assert!(slots("n1.a.org/0+n1.b.org/1", "n1").is_err());
    }

    #[test]
    fn a_hosts_only_numa_board_stands_for_it() {
        for (exec_host, node, expected) in [
            ("n1-0/1+n1-0/0", "n1", Some("0-1")),
            ("n1-0/2", "n1.example.org", Some("2")),
            ("n1.example.org-0/2", "n1.example.org", Some("2")),
            ("c-0-0/1+c-0-0-0/2", "c-0-0", Some("1")),
            ("n1-0/1+n1.example.org/2", "n1", Some("2")),
            ("n1-0/0+n1-1/0", "n1", None),
            ("n1-1/0", "n1", None),
            ("n1-00/0", "n1", None),
            ("n10-0/0", "n1", None),
        ] {
            let found = slots(exec_host, node).ok();
            assert_eq!(found.as_deref(), expected, "{exec_host}");
        }
    }

    #[test]
    fn bad_entries_are_refused() {
        for text in [
            "",
            "/0",
            "n/x",
            "n/0+",
            "n/0*",
            "n/0-4000000000",
            "-n/0",
            "a b/0",
        ] {
            assert!(text.parse::<ExecHost>().is_err(), "{text}");
        }
    }
}
