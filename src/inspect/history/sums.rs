//! Sums runs by user, queue, group or array. Pure.

use std::{cmp::Reverse, collections::BTreeMap};

use compact_str::CompactString;
use serde::Serialize;

use super::{
    Ending,
    totals::{Total, ratio},
};

/// What some runs have in common. In JSON it is one field, such as `"queue": "batch"`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Key {
    User(Option<CompactString>),
    Queue(Option<CompactString>),
    Group(Option<CompactString>),
    /// The array's id, such as `21[].head`.
    Array(CompactString),
}

impl Key {
    pub fn user(run: &Total) -> Option<Self> {
        Some(Self::User(run.user.map(Into::into)))
    }

    pub fn queue(run: &Total) -> Option<Self> {
        Some(Self::Queue(run.queue.map(Into::into)))
    }

    pub fn group(run: &Total) -> Option<Self> {
        Some(Self::Group(run.group.map(Into::into)))
    }

    /// `None` for a job that is no member of an array.
    pub fn array(run: &Total) -> Option<Self> {
        let (number, rest) = run.id.split_once('[')?;
        Some(Self::Array(
            format!("{number}[]{}", rest.split_once(']')?.1).into(),
        ))
    }

    pub fn name(&self) -> Option<&str> {
        match self {
            Self::User(name) | Self::Queue(name) | Self::Group(name) => name.as_deref(),
            Self::Array(id) => Some(id),
        }
    }
}

/// The sums of the runs with one key. Each efficiency, and each amount that was held and not used,
/// covers only the runs for which it is known.
#[derive(Debug, Default, Serialize)]
pub struct Sum {
    #[serde(flatten)]
    pub key: Option<Key>,
    pub runs: usize,
    /// How many runs have hosts whose lines are not in the input.
    pub runs_in_part: usize,
    pub held_cpu_seconds: Option<f64>,
    /// How many runs are missing from `held_cpu_seconds`, wholly or in part.
    pub runs_without_held_time: usize,
    pub cpu_seconds: Option<f64>,
    /// How many runs are missing from `cpu_seconds`.
    pub runs_without_cpu_time: usize,
    pub cpu_efficiency: Option<f64>,
    pub unused_cpu_seconds: Option<f64>,
    /// How many runs are missing from `unused_cpu_seconds`.
    pub runs_without_cpu_efficiency: usize,
    /// What each run asked for beyond the upper end of its memory, times its walltime.
    pub unused_memory_byte_seconds: Option<f64>,
    pub memory_efficiency: Option<f64>,
    /// The lower end, where that differs from `memory_efficiency`.
    pub memory_efficiency_at_least: Option<f64>,
    /// `memory_efficiency` includes the mom's samples from an accounting log, so it can be too low.
    pub memory_is_sampled: bool,
    pub oom_kills: Option<u64>,
    /// How many runs are missing from `oom_kills`, wholly or in part.
    pub runs_without_oom_kills: usize,
    /// How many runs have ended in each way, where that is known.
    pub endings: BTreeMap<Ending, usize>,
}

pub struct Sums {
    key_of: fn(&Total) -> Option<Key>,
    by_key: BTreeMap<Key, SoFar>,
}

#[derive(Default)]
struct SoFar {
    total: Sum,
    /// The CPU time used and held, of the runs whose CPU efficiency is known.
    cpu_used: f64,
    cpu_held: f64,
    /// Memory is summed in byte-seconds, since a long run keeps its memory from others for longer.
    memory_least: f64,
    memory_most: f64,
    memory_asked: f64,
}

impl Sums {
    /// `key_of` is one of the functions of `Key`. A run without a key is left out.
    pub fn by(key_of: fn(&Total) -> Option<Key>) -> Self {
        let by_key = BTreeMap::new();
        Self { key_of, by_key }
    }

    pub fn add(&mut self, run: &Total) {
        let Some(key) = (self.key_of)(run) else {
            return;
        };
        let sums = self.by_key.entry(key).or_default();
        let total = &mut sums.total;
        total.runs += 1;
        if let Some(ending) = run.ending {
            *total.endings.entry(ending).or_default() += 1;
        }
        total.runs_in_part += usize::from(!run.is_whole);
        let add = |sum: &mut Option<f64>, lacking: &mut usize, seconds: Option<f64>| match seconds {
            Some(seconds) => *sum.get_or_insert(0.0) += seconds,
            None => *lacking += 1,
        };
        let lacking = &mut total.runs_without_held_time;
        add(&mut total.held_cpu_seconds, lacking, run.held_seconds);
        let lacking = &mut total.runs_without_cpu_time;
        add(&mut total.cpu_seconds, lacking, run.cpu_seconds);
        total.runs_without_held_time +=
            usize::from(run.held_seconds.is_some() && run.held_is_at_least);
        total.runs_without_oom_kills += usize::from(run.oom_kills_is_at_least);
        match run.oom_kills {
            Some(kills) => {
                total.oom_kills = Some(kills.saturating_add(total.oom_kills.unwrap_or(0)))
            }
            None => total.runs_without_oom_kills += 1,
        }

        if let (Some(_), Some(used), Some(held)) =
            (run.cpu_efficiency, run.cpu_seconds, run.held_seconds)
        {
            sums.cpu_used += used;
            sums.cpu_held += held;
            *total.unused_cpu_seconds.get_or_insert(0.0) += (held - used).max(0.0);
        } else {
            total.runs_without_cpu_efficiency += 1;
        }
        if let (Some(most), Some(asked), Some(seconds)) =
            (run.memory_needed, run.memory_request, run.walltime)
        {
            let least = match run.is_memory_in_doubt {
                true => run.memory_needed_at_least.unwrap_or(0),
                false => most,
            };
            total.memory_is_sampled |= run.memory_is_sampled;
            sums.memory_least += least as f64 * seconds;
            sums.memory_most += most as f64 * seconds;
            sums.memory_asked += asked as f64 * seconds;
            let unused = asked.saturating_sub(most) as f64 * seconds;
            *total.unused_memory_byte_seconds.get_or_insert(0.0) += unused;
        }
    }

    /// Returns the sums, with the most CPU time that was held and not used first. Memory that was not
    /// used breaks a tie.
    pub fn finish(self) -> Vec<Sum> {
        let finish = |(key, sums): (_, SoFar)| {
            let most = ratio(sums.memory_most, sums.memory_asked);
            let least = ratio(sums.memory_least, sums.memory_asked);
            Sum {
                key: Some(key),
                cpu_efficiency: ratio(sums.cpu_used, sums.cpu_held),
                memory_efficiency: most,
                memory_efficiency_at_least: least.filter(|_| least != most),
                ..sums.total
            }
        };
        let mut totals: Vec<_> = self.by_key.into_iter().map(finish).collect();
        let unused = |sum: &Sum| {
            [sum.unused_cpu_seconds, sum.unused_memory_byte_seconds]
                .map(|it| it.unwrap_or(0.0) as u128)
        };
        totals.sort_by_key(|sum| Reverse(unused(sum)));
        totals
    }
}
