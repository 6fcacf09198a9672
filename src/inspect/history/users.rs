//! Sums runs by user. Pure.

use std::collections::BTreeMap;

use compact_str::CompactString;
use serde::Serialize;

use super::totals::{Total, ratio};

/// The sums of one user. Each efficiency covers only the runs for which it is known.
#[derive(Debug, Default, Serialize)]
pub struct UserTotal {
    pub user: Option<CompactString>,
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
    pub memory_efficiency: Option<f64>,
    /// The lower end, where that differs from `memory_efficiency`.
    pub memory_efficiency_at_least: Option<f64>,
    /// `memory_efficiency` includes the mom's samples from an accounting log, so it can be too low.
    pub memory_is_sampled: bool,
    pub oom_kills: Option<u64>,
    /// How many runs are missing from `oom_kills`, wholly or in part.
    pub runs_without_oom_kills: usize,
}

#[derive(Default)]
pub struct Users(BTreeMap<Option<CompactString>, Sums>);

#[derive(Default)]
struct Sums {
    total: UserTotal,
    /// The CPU time used and held, of the runs whose CPU efficiency is known.
    cpu_used: f64,
    cpu_held: f64,
    /// Memory is summed in byte-seconds, since a long run keeps its memory from others for longer.
    memory_least: f64,
    memory_most: f64,
    memory_asked: f64,
}

impl Users {
    pub fn add(&mut self, run: &Total) {
        let sums = self.0.entry(run.user.map(Into::into)).or_default();
        let total = &mut sums.total;
        total.runs += 1;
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
        }
    }

    /// Returns each user's sums. The user who held the most CPU time comes first.
    pub fn finish(self) -> Vec<UserTotal> {
        let finish = |(user, sums): (_, Sums)| {
            let most = ratio(sums.memory_most, sums.memory_asked);
            let least = ratio(sums.memory_least, sums.memory_asked);
            UserTotal {
                user,
                cpu_efficiency: ratio(sums.cpu_used, sums.cpu_held),
                memory_efficiency: most,
                memory_efficiency_at_least: least.filter(|_| least != most),
                ..sums.total
            }
        };
        let mut totals: Vec<_> = self.0.into_iter().map(finish).collect();
        let held = |total: &UserTotal| total.held_cpu_seconds.unwrap_or(0.0);
        totals.sort_by(|one, other| held(other).total_cmp(&held(one)));
        totals
    }
}
