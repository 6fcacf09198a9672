//! Folds the names of hosts into a list such as `gpu1,n[001-480,482]`, which pdsh and clush take.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

/// Names that differ only in one number: the text before it, the text after it, and the width to
/// which it is padded with zeros.
type Family<'a> = (&'a str, &'a str, usize);

pub fn fold<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let names = Vec::from_iter(names.into_iter().map(|name| (name, split(name))));
    let padded: BTreeSet<Family> = (names.iter().filter_map(|(_, parts)| *parts))
        .filter(|(_, digits, _)| digits.starts_with('0'))
        .map(|(before, digits, after)| (before, after, digits.len()))
        .collect();
    let mut families = BTreeMap::<Family, BTreeSet<u64>>::new();
    for (name, parts) in names {
        let Some((before, digits, after)) = parts else {
            families.entry((name, "", usize::MAX)).or_default();
            continue;
        };
        // `n10` goes with `n09` if there is one, and with `n9` otherwise.
        let family = padded.get(&(before, after, digits.len())).copied();
        let numbers = families.entry(family.unwrap_or((before, after, 1)));
        numbers.or_default().extend(digits.parse::<u64>());
    }
    families
        .iter()
        .map(|(family, numbers)| spell(*family, numbers))
        .join(",")
}

/// Splits a name around the last number before its domain.
fn split(name: &str) -> Option<(&str, &str, &str)> {
    let is_digit = |character: char| character.is_ascii_digit();
    let end = name.split('.').next()?.rfind(is_digit)? + 1;
    let start = name[..end].trim_end_matches(is_digit).len();
    name[start..end].parse::<u32>().ok()?;
    Some((&name[..start], &name[start..end], &name[end..]))
}

fn spell((before, after, width): Family, numbers: &BTreeSet<u64>) -> String {
    let runs = (numbers.iter().map(|&number| (number, number))).coalesce(|one, next| {
        (one.1 + 1 == next.0)
            .then_some((one.0, next.1))
            .ok_or((one, next))
    });
    let mut runs = runs.map(|(first, last)| match first == last {
        true => format!("{first:0width$}"),
        false => format!("{first:0width$}-{last:0width$}"),
    });
    match numbers.len() {
        0 | 1 => format!("{before}{}{after}", runs.join("")),
        _ => format!("{before}[{}]{after}", runs.join(",")),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_that_differ_in_their_last_number_are_folded() {
        for (names, folded) in [
            ("n3 n1 n2 n9 n10 n5", "n[1-3,5,9-10]"),
            ("n08 n09 n10 n100 n7", "n[7,100],n[08-10]"),
            ("n0 n1 head gpu01", "gpu01,head,n[0-1]"),
            ("r1n1 r1n2 r2n1", "r1n[1-2],r2n1"),
            ("c1-ib.x2.org c2-ib.x2.org", "c[1-2]-ib.x2.org"),
            ("n n1 n99999999999999999999", "n1,n,n99999999999999999999"),
        ] {
            assert_eq!(super::fold(names.split(' ')), folded);
        }
    }
}
