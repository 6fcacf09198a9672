//! Splits and joins patterns, for `setup`, which translates the host lists of OpenPBS's stock hook.
//!
//! The settings file has no way to say "`n?` but not `n1`". Such a set of hosts has to be written as
//! the patterns of its parts, in this case `n[!1]`.

use std::collections::{HashMap, hash_map::Entry};

use super::{ALPHABET, ANY, Pattern, Step, bit, steps_of};
use crate::{MAX_PATTERN_LENGTH, review::host_list};

impl Pattern {
    /// Reads a pattern as Python's `fnmatch` does, for which `[01-16]` is one of 0, 1 and 6. If a node
    /// section would refuse or misread that text, the result is spelled in another way. Returns `None`
    /// if the pattern fits no host's name.
    pub fn of_fnmatch(text: &str) -> Option<Self> {
        let steps = steps_of(text)?;
        let is_same = |ours: &Self| ours.steps == steps && !is_taken_for_a_range(text);
        let as_written = text.parse().ok().map(|valid| Self::of_section(&valid));
        as_written.filter(is_same).or_else(|| Self::of_steps(steps))
    }

    /// Spells the steps as a node section takes them. Returns `None` if no name fits the steps, or if
    /// the text would be too long for a section.
    fn of_steps(steps: Vec<Step>) -> Option<Self> {
        let mut text: String = steps.iter().map(spell).collect::<Option<_>>()?;
        if is_taken_for_a_range(&text) {
            text = text.replace('-', "[-]");
        }
        (1..=MAX_PATTERN_LENGTH)
            .contains(&text.len())
            .then_some(Self { steps, text })
    }

    /// Whether every name that fits `other` also fits this pattern. If both patterns have stars, the
    /// answer can wrongly be false.
    pub fn covers(&self, other: &Self) -> bool {
        // `covered[n]` says whether our steps so far cover the first `n` steps of `other`.
        let mut covered = vec![false; other.steps.len() + 1];
        covered[0] = true;
        for ours in &self.steps {
            let before = covered.clone();
            covered[0] &= *ours == Step::Star;
            for (index, theirs) in other.steps.iter().enumerate() {
                covered[index + 1] = match (ours, theirs) {
                    (Step::Star, _) => before[index + 1] || covered[index],
                    (Step::One(ours), Step::One(theirs)) => {
                        before[index] && members(theirs & !ours).is_empty()
                    }
                    (Step::One(_), Step::Star) => false,
                };
            }
        }
        covered[other.steps.len()]
    }

    /// Splits this pattern at one place where `other` is narrower. For example, `n?` split by `n1` gives
    /// `n1` and `n[!1]`. After enough splits, each part is wholly inside or wholly outside `other`.
    /// Returns `None` if the two patterns differ only between the stars of `other`.
    pub fn split_by(&self, other: &Self) -> Option<Vec<Self>> {
        let reversed = |steps: &[Step]| steps.iter().rev().copied().collect::<Vec<_>>();
        let parts = split_start(&self.steps, &other.steps)
            .or_else(|| {
                let parts = split_start(&reversed(&self.steps), &reversed(&other.steps))?;
                Some(parts.map(|part| reversed(&part)))
            })?
            .into_iter();
        Some(parts.filter_map(Self::of_steps).collect())
    }

    /// Fewer patterns for the same names. Patterns that differ in only one step are joined, so that
    /// `n1` and `n2` become `n[12]`.
    pub fn joined(patterns: &[Self]) -> Vec<Self> {
        let mut all: Vec<_> = patterns.iter().map(|each| each.steps.clone()).collect();
        for place in (0..all.iter().map(Vec::len).max().unwrap_or(0)).rev() {
            let (mut fewer, mut index_of) = (Vec::<Vec<Step>>::new(), HashMap::new());
            for steps in all {
                let Some(&Step::One(set)) = steps.get(place) else {
                    fewer.push(steps);
                    continue;
                };
                match index_of.entry((steps[..place].to_vec(), steps[place + 1..].to_vec())) {
                    Entry::Vacant(entry) => {
                        entry.insert(fewer.len());
                        fewer.push(steps);
                    }
                    Entry::Occupied(entry) => {
                        if let Step::One(so_far) = &mut fewer[*entry.get()][place] {
                            *so_far |= set;
                        }
                    }
                }
            }
            all = fewer;
        }
        all.into_iter().filter_map(Self::of_steps).collect()
    }
}

/// Whether `config` would refuse the text as a range of hosts, as it does `n01-n16`. A single host of
/// that name has to be written `n01[-]n16`.
fn is_taken_for_a_range(text: &str) -> bool {
    !text.contains('[') && host_list::from_first_to_last(text).is_some()
}

/// Splits `ours` at the first step where `theirs` is narrower. The search ends at the first star of
/// `theirs`, because the steps after a star have no fixed position.
fn split_start(ours: &[Step], theirs: &[Step]) -> Option<[Vec<Step>; 2]> {
    for (index, step) in ours.iter().enumerate() {
        let with = |middle: &[Step]| [&ours[..index], middle, &ours[index + 1..]].concat();
        match (step, theirs.get(index)) {
            (_, Some(Step::Star)) => return None,
            (Step::Star, _) => return Some([with(&[]), with(&[ANY, Step::Star])]),
            (Step::One(ours), Some(Step::One(theirs))) if !members(ours & !theirs).is_empty() => {
                return Some([ours & theirs, ours & !theirs].map(|set| with(&[Step::One(set)])));
            }
            _ => {}
        }
    }
    None
}

/// The characters in `set` that a short host name can have. A dash comes last, because anywhere else
/// in a bracket it would mean a range.
fn members(set: u128) -> String {
    let letters = ALPHABET.iter().filter(|byte| byte.is_ascii_alphanumeric());
    let members = letters.chain(b"_-").filter(|&&byte| set & bit(byte) != 0);
    members.map(|&byte| char::from(byte)).collect()
}

/// The step as a pattern has it, or `None` if no character of a host name fits the step.
fn spell(step: &Step) -> Option<String> {
    let Step::One(set) = *step else {
        return Some("*".to_owned());
    };
    let (inside, outside) = (members(set), members(!set));
    let is_run = "0123456789".contains(&inside);
    Some(match (inside.len(), outside.len()) {
        (0, _) => return None,
        (1, _) => inside,
        (_, 0) => "?".to_owned(),
        (count @ 3.., _) if is_run => format!("[{}-{}]", &inside[..1], &inside[count - 1..]),
        (count, others) if others < count => format!("[!{outside}]"),
        _ => format!("[{inside}]"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_of_pythons_keeps_its_meaning_in_a_spelling_that_a_section_can_have() {
        for (theirs, ours) in [
            ("gpu[a-f]*", Some("gpu[a-f]*")),
            ("n[01-16]", Some("n[016]")),
            ("n[1,3]", Some("n[13]")),
            ("n[^1]", Some("n1")),
            ("n01-n16", Some("n01[-]n16")),
            ("n1,n2", None),
            ("n{1..2}", None),
            (" n1", None),
            ("", None),
        ] {
            let found = Pattern::of_fnmatch(theirs);
            assert_eq!(found.as_ref().map(Pattern::as_written), ours, "{theirs}");
        }
    }

    #[test]
    fn names_that_differ_in_one_character_are_joined() {
        let name = |number| Pattern::of_fnmatch(&format!("n{number:02}")).unwrap();
        let joined = Pattern::joined(&(1..=32).map(name).collect::<Vec<_>>());
        let texts: Vec<_> = joined.iter().map(Pattern::as_written).collect();
        assert_eq!(texts, ["n0[1-9]", "n[12][0-9]", "n3[0-2]"]);
    }
}
