//! Tells from an observed run's forecast what confining the job would have done to it. Pure.

use cpusetctl_linux::text::size;
use cpusetctl_node::history::forecast::Shortfall;
use serde::Serialize;

use super::Line;

/// A job counts as shrunk if it kept this many times more CPUs busy than it would have had. Less is
/// no more than a launcher's or a helper thread's share.
const NOTABLY_MORE: f64 = 1.2;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Shrunk,
    Refused,
    Killed,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Shrunk => "shrunk",
            Self::Refused => "refused",
            Self::Killed => "killed",
        }
    }

    pub fn cure(self) -> &'static str {
        match self {
            Self::Shrunk => {
                "have the job ask for every CPU that it uses; on Torque that is -l nodes=1:ppn=N, since ncpus=N gets one slot"
            }
            Self::Refused => {
                "run cpusetctl doctor on that node, unless the job's own request is the cause"
            }
            Self::Killed => {
                "have the job ask for more memory, or leave limit_memory off for its queue; the mom counts shared pages once for each process, so a job of many processes may have fitted"
            }
        }
    }
}

/// Each harm that the run would have come to on the line's host, with the reason.
pub fn of(line: &Line) -> Vec<(Kind, String)> {
    let Some(forecast) = &line.forecast else {
        return Vec::new();
    };
    let granted_fewer = forecast.shortfall.map(|Shortfall { asked, granted }| {
        format!("it asked for {asked} CPUs, and would have been confined to {granted}")
    });
    let used_more = || {
        // The mom counts whole seconds.
        let busy = forecast.used.cpu_seconds? / (line.walltime? + 1.0);
        let threads = forecast.threads?;
        (busy > threads as f64 * NOTABLY_MORE)
            .then(|| format!("it kept {busy:.1} CPUs busy, and would have had {threads}"))
    };
    let memory = forecast.used.memory.zip(forecast.memory_limit);
    let held_more = memory.filter(|(used, limit)| used > limit);
    let held_more = held_more.map(|(used, limit)| {
        let (used, limit) = (size(used), size(limit));
        format!("the mom saw it hold {used}, and its limit would have been {limit}")
    });
    [
        (Kind::Refused, forecast.refusal.clone()),
        (Kind::Shrunk, granted_fewer.or_else(used_more)),
        (Kind::Killed, held_more),
    ]
    .into_iter()
    .filter_map(|(kind, reason)| Some((kind, reason?)))
    .collect()
}

/// Whether the run would have had a memory limit, and nothing shows if it would have kept to that.
pub fn lacks_a_sample(line: &Line) -> bool {
    let forecast = line.forecast.as_ref();
    forecast.is_some_and(|it| it.memory_limit.is_some() && it.used.memory.is_none())
}

#[cfg(test)]
mod tests {
    use cpusetctl_node::history::forecast::{Forecast, MomsUsage};

    use super::{Kind::*, *};

    #[test]
    fn a_job_is_harmed_only_if_it_used_more_than_it_would_have_had() {
        for (cpu_seconds, megabytes, expected) in [
            (200.0, 100, &[][..]),
            (240.0, 100, &[]),
            (241.0, 100, &[Shrunk]),
            (10.0, 101, &[Killed]),
            (900.0, 900, &[Shrunk, Killed]),
        ] {
            let forecast = Forecast {
                threads: Some(2),
                memory_limit: Some(100 << 20),
                used: MomsUsage {
                    cpu_seconds: Some(cpu_seconds),
                    memory: Some(megabytes << 20),
                },
                ..Forecast::default()
            };
            let line = Line {
                walltime: Some(99.0),
                forecast: Some(Box::new(forecast)),
                ..Line::default()
            };
            let kinds = Vec::from_iter(of(&line).into_iter().map(|(kind, _)| kind));
            assert_eq!(kinds, expected, "{cpu_seconds} s, {megabytes} MB");
        }
    }
}
