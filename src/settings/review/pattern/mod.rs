//! Compares shell patterns with each other. The `glob` crate can match a pattern against a name, but
//! it can't tell whether some name fits two patterns.

mod parts;

use std::collections::{HashSet, VecDeque};

use crate::HostPattern;

/// The characters of host names. A made-up name uses the earliest of them that fits.
const ALPHABET: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyz-_.";
/// The step for `?`.
const ANY: Step = Step::One(u128::MAX);

/// A shell pattern, taken apart into steps. For example, `n[1-3]*` has three steps.
#[derive(Clone, Debug)]
pub struct Pattern {
    steps: Vec<Step>,
    text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Step {
    /// One character out of a set. The set has a bit for each ASCII character.
    One(u128),
    /// Any number of characters.
    Star,
}

impl Pattern {
    pub fn of_section(pattern: &HostPattern) -> Self {
        let text = pattern.as_written().to_owned();
        let steps =
            steps_of(&text.replace("[^", "[!")).expect("the loader has checked its characters");
        Self { steps, text }
    }

    pub fn fits(&self, name: &str) -> bool {
        let steps = name.bytes().map(|byte| Step::One(bit(byte)));
        let name = Self {
            steps: steps.collect(),
            text: String::new(),
        };
        self.shared_name(&name).is_some()
    }

    pub fn as_written(&self) -> &str {
        &self.text
    }

    pub fn shortest_name(&self) -> String {
        self.shared_name(self).unwrap_or_default()
    }

    /// The shortest name that fits both patterns, if any name does.
    ///
    /// This is a breadth-first search. Each state is a position in our steps, a position in the other
    /// pattern's steps, and the name that has led there.
    pub fn shared_name(&self, other: &Self) -> Option<String> {
        let (ours, theirs) = (&self.steps, &other.steps);
        // Most pairs of patterns need no search, because they differ before their first star or after
        // their last.
        if differ(ours.iter().zip(theirs)) || differ(ours.iter().rev().zip(theirs.iter().rev())) {
            return None;
        }
        let (mut queue, mut seen) = (VecDeque::from([(0, 0, String::new())]), HashSet::new());
        while let Some((here, there, name)) = queue.pop_front() {
            if !seen.insert((here, there)) {
                continue;
            }
            let steps = (ours.get(here), theirs.get(there));
            // A star can stand for nothing, so skipping it makes the name no longer.
            if steps.0 == Some(&Step::Star) {
                queue.push_front((here + 1, there, name.clone()));
            }
            if steps.1 == Some(&Step::Star) {
                queue.push_front((here, there + 1, name.clone()));
            }
            let (set, here, there) = match steps {
                (None, None) => return Some(name),
                (Some(Step::One(one)), Some(Step::One(other))) => {
                    (one & other, here + 1, there + 1)
                }
                (Some(Step::One(set)), Some(Step::Star)) => (*set, here + 1, there),
                (Some(Step::Star), Some(Step::One(set))) => (*set, here, there + 1),
                _ => continue,
            };
            if let Some(&byte) = ALPHABET.iter().find(|&&byte| set & bit(byte) != 0) {
                queue.push_back((here, there, format!("{name}{}", char::from(byte))));
            }
        }
        None
    }
}

/// Whether some pair of steps, before the first star of either pattern, has no character in common.
fn differ<'a>(pairs: impl Iterator<Item = (&'a Step, &'a Step)>) -> bool {
    let mut shared = pairs.map_while(|pair| match pair {
        (Step::One(one), Step::One(other)) => Some(one & other),
        _ => None,
    });
    shared.any(|set| set == 0)
}

/// The set that has only this character. Letter case doesn't matter in host names.
fn bit(byte: u8) -> u128 {
    1 << (byte.to_ascii_lowercase() & 0x7f)
}

/// Reads a pattern as Python's `fnmatch` does. Returns `None` if it has a character that isn't ASCII
/// outside its brackets.
fn steps_of(text: &str) -> Option<Vec<Step>> {
    let (mut rest, mut steps) = (text, Vec::new());
    while let Some(first) = rest.bytes().next() {
        let (step, length) = match (first, rest.find(']')) {
            (b'*', _) => (Step::Star, 1),
            (b'?', _) => (ANY, 1),
            (b'[', Some(end)) => (Step::One(bracket(&rest.as_bytes()[1..end])), end + 1),
            _ if first.is_ascii() => (Step::One(bit(first)), 1),
            _ => return None,
        };
        steps.push(step);
        rest = &rest[length..];
    }
    Some(steps)
}

/// The set of characters that a bracket stands for. `inside` is the text between `[` and `]`.
fn bracket(inside: &[u8]) -> u128 {
    let (mut rest, mut set) = (inside.strip_prefix(b"!").unwrap_or(inside), 0);
    while let [first, after @ ..] = rest {
        let (last, after) = match after {
            [b'-', last, after @ ..] => (last, after),
            _ => (first, after),
        };
        let range = (*first..=*last).filter(u8::is_ascii);
        (set, rest) = (range.fold(set, |set, byte| set | bit(byte)), after);
    }
    if inside.starts_with(b"!") { !set } else { set }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(text: &str) -> Pattern {
        Pattern::of_section(&text.parse().unwrap())
    }

    #[test]
    fn two_patterns_share_a_name_if_any_short_name_fits_both() {
        let mut random = fastrand::Rng::with_seed(1);
        let names: Vec<String> = (1..512u32)
            .map(|number| format!("{number:b}")[1..].to_owned())
            .collect();
        for _ in 0..200 {
            let mut any = || {
                let parts = (0..random.usize(1..=4)).map(|_| random.choice(["0", "1", "?", "*"]));
                pattern(&parts.flatten().collect::<String>())
            };
            let (one, other) = (any(), any());
            // The loader's matcher is the judge of what fits.
            let judges = [&one, &other].map(|each| each.text.parse::<HostPattern>().unwrap());
            let fits_both = |name: &&String| judges.iter().all(|judge| judge.fits(name));
            let shortest = names.iter().find(fits_both);
            assert_eq!(
                one.shared_name(&other).map(|name| name.len()),
                shortest.map(String::len),
                "{one:?} {other:?}"
            );
        }
    }
}
