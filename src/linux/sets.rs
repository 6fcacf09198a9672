//! Sets of numbers, written as the kernel writes them: `0-3,8`.
//!
//! Slots, CPUs, memory nodes and GPUs each have their own type, so the compiler refuses code that
//! uses a slot number as a CPU number.

use std::{fmt, marker::PhantomData, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The highest number that a list may contain. Linux can be built for 8,192 CPUs at most.
pub const MAX_NUMBER: u32 = 65_535;

/// Slot numbers, as the server gives them in `exec_host`.
pub type Slots = Set<kind::Slot>;
/// The kernel's CPU numbers.
pub type Cpus = Set<kind::Cpu>;
/// The kernel's NUMA node numbers.
pub type Mems = Set<kind::Mem>;
/// GPU numbers, as the server gives them in `exec_gpus`.
pub type Gpus = Set<kind::Gpu>;
/// The minor numbers of devices.
pub type Minors = Set<kind::Minor>;

/// Pairs of a first and a last number. Most sets have one or two ranges, which need no allocation.
type Ranges = smallvec::SmallVec<[(u32, u32); 2]>;

/// Marker types that tell the kinds of set apart.
pub mod kind {
    #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
    pub struct Slot;
    #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
    pub struct Cpu;
    #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
    pub struct Mem;
    #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
    pub struct Gpu;
    #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
    pub struct Minor;
}

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Set<K> {
    /// The ranges are sorted and include both ends. No two ranges overlap or touch.
    ranges: Ranges,
    kind: PhantomData<K>,
}

impl<K> Set<K> {
    /// Sorts the ranges, and merges any that overlap or touch.
    pub(crate) fn from_ranges(mut ranges: Ranges) -> Self {
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        Self {
            ranges,
            kind: PhantomData,
        }
    }

    pub fn single(number: u32) -> Self {
        Self::from_ranges(smallvec::smallvec![(number, number)])
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub fn len(&self) -> usize {
        self.ranges
            .iter()
            .map(|(first, last)| (last - first) as usize + 1)
            .sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.ranges.iter().flat_map(|&(first, last)| first..=last)
    }

    /// The first and last number of each range, in ascending order.
    pub fn ranges(&self) -> &[(u32, u32)] {
        &self.ranges
    }

    pub fn first(&self) -> Option<u32> {
        self.ranges.first().map(|range| range.0)
    }

    pub fn last(&self) -> Option<u32> {
        self.ranges.last().map(|range| range.1)
    }

    /// The parts of this set's ranges that lie in `first..=last`.
    fn within(&self, first: u32, last: u32) -> impl Iterator<Item = (u32, u32)> + '_ {
        let start = self.ranges.partition_point(|range| range.1 < first);
        self.ranges[start..]
            .iter()
            .take_while(move |range| range.0 <= last)
            .map(move |range| (range.0.max(first), range.1.min(last)))
    }

    pub fn contains(&self, number: u32) -> bool {
        self.within(number, number).next().is_some()
    }

    pub fn intersects(&self, other: &Self) -> bool {
        self.ranges
            .iter()
            .any(|&(first, last)| other.within(first, last).next().is_some())
    }

    pub fn is_subset(&self, other: &Self) -> bool {
        self.ranges
            .iter()
            .all(|&range| other.within(range.0, range.1).next() == Some(range))
    }

    pub fn union(&self, other: &Self) -> Self {
        Self::union_of([self, other])
    }

    pub fn union_of<'a>(sets: impl IntoIterator<Item = &'a Self>) -> Self
    where
        K: 'a,
    {
        Self::from_ranges(
            sets.into_iter()
                .flat_map(|set| &set.ranges)
                .copied()
                .collect(),
        )
    }

    pub fn intersection(&self, other: &Self) -> Self {
        let parts = self
            .ranges
            .iter()
            .flat_map(|&(first, last)| other.within(first, last));
        Self::from_ranges(parts.collect())
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut kept = Ranges::new();
        for &(first, last) in &self.ranges {
            let mut next = first;
            for (hole_first, hole_last) in other.within(first, last) {
                if hole_first > next {
                    kept.push((next, hole_first - 1));
                }
                next = hole_last + 1;
            }
            if next <= last {
                kept.push((next, last));
            }
        }
        Self::from_ranges(kept)
    }
}

impl Slots {
    /// Reads slot N as kernel CPU N, which is how users read `exec_host`.
    pub fn as_cpus(&self) -> Cpus {
        Set {
            ranges: self.ranges.clone(),
            kind: PhantomData,
        }
    }
}

impl<K> FromIterator<u32> for Set<K> {
    fn from_iter<I: IntoIterator<Item = u32>>(numbers: I) -> Self {
        Self::from_ranges(numbers.into_iter().map(|number| (number, number)).collect())
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct ListError(String);

impl fmt::Display for ListError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for ListError {}

impl<K> FromStr for Set<K> {
    type Err = ListError;

    fn from_str(list: &str) -> Result<Self, ListError> {
        let range = |item: &str| {
            let refuse = |why: &str| ListError(format!("\"{:.40}\" {why}", item.trim()));
            let number = |digits: &str| {
                let digits = digits.trim();
                if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
                    return Err(refuse("is no number or range, as in the list 0-3,8"));
                }
                let allowed = digits.parse().ok().filter(|&number| number <= MAX_NUMBER);
                allowed.ok_or_else(|| refuse(&format!("is past the limit of {MAX_NUMBER}")))
            };
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let (first, last) = (number(first)?, number(last)?);
            if first > last {
                return Err(refuse("runs backwards"));
            }
            Ok((first, last))
        };
        if list.trim().is_empty() {
            return Ok(Self::from_ranges(Ranges::new()));
        }
        list.split(',')
            .map(range)
            .collect::<Result<_, _>>()
            .map(Self::from_ranges)
    }
}

impl<K> fmt::Display for Set<K> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (first, last)) in self.ranges.iter().enumerate() {
            let comma = if index == 0 { "" } else { "," };
            if first == last {
                write!(out, "{comma}{first}")?;
            } else {
                write!(out, "{comma}{first}-{last}")?;
            }
        }
        Ok(())
    }
}

impl<K> fmt::Debug for Set<K> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{{{self}}}")
    }
}

impl<K> Serialize for Set<K> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de, K> Deserialize<'de> for Set<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_list_is_put_in_order_and_merged() {
        assert_eq!(
            " 8, 2 - 3,0-1,9,3\n".parse::<Cpus>().unwrap().to_string(),
            "0-3,8-9"
        );
    }

    #[test]
    fn a_bad_list_is_refused_with_its_cause() {
        for (list, cause) in [
            ("0-4000000000", "limit"),
            ("99999999999999999999", "limit"),
            ("3-1", "backwards"),
            ("1,,2", "no number"),
            ("1 2", "no number"),
            ("+1", "no number"),
            ("-1", "no number"),
        ] {
            let error = list.parse::<Cpus>().unwrap_err().to_string();
            assert!(error.contains(cause), "{list}: {error}");
        }
    }

    #[test]
    fn every_operation_agrees_with_a_plain_set() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut plain =
                || -> BTreeSet<u32> { (0..random.usize(..20)).map(|_| random.u32(..24)).collect() };
            let (a, b) = (plain(), plain());
            let set = |numbers: &BTreeSet<u32>| numbers.iter().copied().collect::<Cpus>();
            let (x, y) = (set(&a), set(&b));
            assert_eq!(x.union(&y), set(&(&a | &b)));
            assert_eq!(x.intersection(&y), set(&(&a & &b)));
            assert_eq!(x.without(&y), set(&(&a - &b)));
            assert_eq!(x.intersects(&y), !a.is_disjoint(&b));
            assert_eq!(x.is_subset(&y), a.is_subset(&b));
            assert_eq!((x.len(), x.contains(7)), (a.len(), a.contains(&7)));
            assert_eq!(
                (x.first(), x.last()),
                (a.first().copied(), a.last().copied())
            );
            assert_eq!(x.to_string().parse(), Ok(x));
        }
    }
}
