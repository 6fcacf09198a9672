//! The shell patterns of `[node."PATTERN"]`. libc could match one against a name, but not tell
//! whether two of them share a name.

mod parts;

use std::{
    collections::{HashSet, VecDeque},
    str::FromStr,
};

use anyhow::{Result, bail, ensure};

/// No host has a longer name.
const MAX_LENGTH: usize = 255;
/// What a name is made of, the most usual first.
const ALPHABET: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyz-_.";

#[derive(Clone, Debug)]
pub struct Pattern {
    steps: Vec<Step>,
    text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Step {
    /// One character, of a set that has a bit for each of ASCII's.
    One(u128),
    Star,
}

impl Pattern {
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

    /// Its shortest name.
    pub fn example(&self) -> String {
        self.shared_name(self).unwrap_or_default()
    }

    /// The shortest name that fits both.
    pub fn shared_name(&self, other: &Self) -> Option<String> {
        let (ours, theirs) = (&self.steps, &other.steps);
        // Most pairs differ before their first star, or after their last.
        if differ(ours.iter().zip(theirs)) || differ(ours.iter().rev().zip(theirs.iter().rev())) {
            return None;
        }
        let (mut queue, mut seen) = (VecDeque::from([(0, 0, String::new())]), HashSet::new());
        while let Some((here, there, name)) = queue.pop_front() {
            if !seen.insert((here, there)) {
                continue;
            }
            let steps = (ours.get(here), theirs.get(there));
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

fn differ<'a>(pairs: impl Iterator<Item = (&'a Step, &'a Step)>) -> bool {
    let mut shared = pairs.map_while(|pair| match pair {
        (Step::One(one), Step::One(other)) => Some(one & other),
        _ => None,
    });
    shared.any(|set| set == 0)
}

/// Host names have no letter case.
fn bit(byte: u8) -> u128 {
    1 << (byte.to_ascii_lowercase() & 0x7f)
}

/// An error is the cure.
impl FromStr for Pattern {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut rest = text.trim();
        ensure!(
            (1..=MAX_LENGTH).contains(&rest.len()),
            "give it 1 to {MAX_LENGTH} characters"
        );
        ensure!(
            !rest.contains('.') || !rest.contains(|each: char| each.is_ascii_alphabetic()),
            "leave out the domain, since it is matched against short names"
        );
        let mut steps = Vec::new();
        while let Some(first) = rest.bytes().next() {
            let (step, length) = match (first, rest.find(']')) {
                (b'*', _) => (Step::Star, 1),
                (b'?', _) => (Step::One(u128::MAX), 1),
                (b'[', Some(end)) => (Step::One(bracket(&rest.as_bytes()[1..end])?), end + 1),
                _ if ALPHABET.contains(&first.to_ascii_lowercase()) => (Step::One(bit(first)), 1),
                _ => {
                    bail!("write one name with *, ? and [0-9], and another section for each other")
                }
            };
            steps.push(step);
            rest = &rest[length..];
        }
        let text = text.trim().to_owned();
        Ok(Self { steps, text })
    }
}

fn bracket(inside: &[u8]) -> Result<u128> {
    const CURE: &str = "let a bracket stand for one character, as in a shell: \
                        n[01-16] is a section for \"n0[1-9]\" and one for \"n1[0-6]\"";
    let is_negated = matches!(inside.first(), Some(b'!' | b'^'));
    let mut rest = &inside[usize::from(is_negated)..];
    let (mut set, mut has_range, mut has_digit) = (0, false, false);
    while !rest.is_empty() {
        rest = match rest {
            [from, b'-', to, rest @ ..] if from <= to => {
                set = (*from..=*to).fold(set, |set, byte| set | bit(byte));
                has_range |= from.is_ascii_digit();
                rest
            }
            [single, rest @ ..] if single.is_ascii_alphanumeric() || *single == b'_' => {
                set |= bit(*single);
                has_digit |= single.is_ascii_digit();
                rest
            }
            [b'-'] => &[],
            _ => bail!(CURE),
        };
    }
    if inside.ends_with(b"-") {
        set |= bit(b'-');
    }
    // pdsh's and Slurm's `n[1-16]` is a pattern too, but of other hosts.
    ensure!(set != 0 && !(has_range && has_digit), CURE);
    Ok(if is_negated { !set } else { set })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(text: &str) -> Pattern {
        text.parse().unwrap()
    }

    #[test]
    fn a_pattern_fits_what_it_would_in_a_shell_in_any_letter_case() {
        for (text, fitting, others) in [
            ("n1", "n1 N1", "n10 n an1"),
            ("GPU*", "gpu gpu-12", "xgpu gp"),
            ("*a*b", "ab xaxbxb", "ba abx"),
            ("n?", "n1 nx", "n n12"),
            ("n[0-35-9]", "n0 n3 n9", "n4 n00"),
            ("n[135]x", "n3x", "n2x"),
            ("n[!0-4]", "n5 nx", "n4"),
            ("10.0.0.*", "10.0.0.7", "10.0.1.7"),
        ] {
            let fits = |name| pattern(text).fits(name);
            assert!(fitting.split(' ').all(fits), "{text}");
            assert!(!others.split(' ').any(fits), "{text}");
        }
    }

    #[test]
    fn another_tools_list_of_hosts_is_refused() {
        for text in [
            "n[1-16]",
            "n[01-16]",
            "n[10-12]",
            "n[8-12]",
            "n[1,3]",
            "n{1,2}",
            "n1,n2",
            "n1 n2",
            "n[1",
            "n[]",
            "n1.example.org",
            "é",
            "",
        ] {
            assert!(text.parse::<Pattern>().is_err(), "{text}");
        }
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
            let shortest = names.iter().find(|name| one.fits(name) && other.fits(name));
            assert_eq!(
                one.shared_name(&other).map(|name| name.len()),
                shortest.map(String::len),
                "{one:?} {other:?}"
            );
        }
    }
}
