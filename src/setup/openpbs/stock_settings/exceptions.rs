//! Turns the stock hook's lists of hosts into patterns for `[node."…"]` sections. Pure.

use cpusetctl_moms::openpbs::stock_hosts::Hosts;
use cpusetctl_settings::review::Pattern;

/// The most times that one pattern is split. More splits would give too many sections.
const MAX_SPLITS: usize = 10_000;

/// The hosts that need a section, because they differ from a host that no list names. Each host is
/// taken to have no `vntype`.
#[derive(Default)]
pub struct Exceptions {
    pub patterns: Vec<Pattern>,
    /// Patterns of which only some hosts differ, where no smaller patterns can say which.
    pub undecided: Vec<Pattern>,
}

/// Returns the patterns in all the set's lists of names.
fn patterns(hosts: &Hosts) -> Vec<&Pattern> {
    match hosts {
        Hosts::All(_) | Hosts::Typed(_) => Vec::new(),
        Hosts::Named(list) => list.iter().collect(),
        Hosts::Not(hosts) => patterns(hosts),
        Hosts::Both(both) => both.iter().flat_map(patterns).collect(),
    }
}

pub fn exceptions(hosts: &Hosts) -> Exceptions {
    let (usual, mut found) = (hosts.include(None, None), Exceptions::default());
    for pattern in patterns(hosts) {
        let (mut parts, mut splits) = (vec![pattern.clone()], 0);
        while let Some(part) = parts.pop() {
            match on_all_of(hosts, &part) {
                Ok(is_on) => found.patterns.extend((is_on != usual).then_some(part)),
                Err(Some(smaller)) if splits < MAX_SPLITS => parts.extend(smaller),
                Err(_) => found.undecided.push(pattern.clone()),
            }
            splits += 1;
        }
    }
    found
        .undecided
        .dedup_by(|one, other| one.as_written() == other.as_written());
    found
}

/// Returns true if every host that fits `part` is in `hosts`, and false if none is. If only some
/// are, the error holds smaller patterns to ask about instead, where `part` can be split.
fn on_all_of(hosts: &Hosts, part: &Pattern) -> Result<bool, Option<Vec<Pattern>>> {
    let mut smaller = None;
    let mut by_name = |list: &[Pattern]| {
        let overlaps = |each: &&Pattern| each.shared_name(part).is_some();
        let overlapping: Vec<_> = list.iter().filter(overlaps).collect();
        if overlapping.is_empty() || overlapping.iter().any(|each| each.covers(part)) {
            return Some(!overlapping.is_empty());
        }
        if smaller.is_none() {
            smaller = overlapping.iter().find_map(|each| part.split_by(each));
        }
        None
    };
    let by_type = |list: &[Pattern]| Some(Hosts::Typed(list.to_vec()).include(None, None));
    hosts.decide(&mut by_name, &by_type).ok_or(smaller)
}
