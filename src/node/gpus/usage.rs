//! With `gpu_usage`, adds up samples of what each job's GPUs do.
//!
//! A driver tells only what a GPU is doing now. So each sample stands for the time since the one before.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{
    Node, Phase,
    history::Line,
    machine::gpu::{Reading, Survey},
    sys::{Deadline, process},
};

/// A sample stands for no more time than this, so that it can't stand for a long gap in the samples.
const MOST_SECONDS_PER_SAMPLE: f64 = 900.0;
/// A mean is given only if the samples stand for this part of the run.
const LEAST_COVERED: f64 = 0.5;
/// A running job's next sample is due within this time.
const SECONDS_TO_NEXT_SAMPLE: f64 = 300.0;
/// How long the sampling child waits for the node's lock.
const PATIENCE: Duration = Duration::from_secs(2);

/// The samples of all of a job's GPUs on this node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuUsage {
    samples: u32,
    /// When the last sample was taken, in nanoseconds since boot.
    last: u64,
    utilization: Mean,
    watts: Mean,
    /// The most bytes that the GPUs held together.
    memory_peak: Option<u64>,
    /// The most that the GPUs were filled, added up over them: 1.5 for two that were three quarters full.
    pub fill_peak: Option<f64>,
}

/// A mean over time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Mean {
    sum: f64,
    seconds: f64,
}

impl Mean {
    fn add(&mut self, value: Option<f64>, seconds: f64) {
        if let Some(value) = value {
            self.sum += value * seconds;
            self.seconds += seconds;
        }
    }

    fn over(self, seconds: f64) -> Option<f64> {
        (self.seconds > 0.0 && self.seconds >= seconds * LEAST_COVERED)
            .then(|| self.sum / self.seconds)
    }
}

impl GpuUsage {
    /// Adds one reading of each GPU. A figure that any of them lacks is unknown. `began` is the run's
    /// start, in nanoseconds since boot as `now` is.
    fn add(&mut self, readings: &[Reading], began: u64, now: u64) {
        let seconds = Duration::from_nanos(now.saturating_sub(self.last.max(began))).as_secs_f64();
        let seconds = seconds.min(MOST_SECONDS_PER_SAMPLE);
        let sum =
            |figure: fn(&Reading) -> Option<f64>| readings.iter().map(figure).sum::<Option<f64>>();
        let utilization = sum(|it| it.utilization).map(|sum| sum / readings.len() as f64);
        self.utilization.add(utilization, seconds);
        self.watts.add(sum(|it| it.watts), seconds);
        self.memory_peak = self
            .memory_peak
            .max(readings.iter().map(|it| it.used_bytes).sum());
        let fill =
            sum(|it| Some(it.used_bytes? as f64 / it.total_bytes.filter(|&all| all > 0)? as f64));
        self.fill_peak = self.fill_peak.into_iter().chain(fill).reduce(f64::max);
        (self.samples, self.last) = (self.samples + 1, now);
    }

    /// Fills in the GPUs' figures of a line that has its walltime. For a job that `goes_on`, the time since
    /// the last sample doesn't count against the means, or they would come and go between two samples.
    pub fn describe(&self, run: &mut Line, goes_on: bool) {
        let (seconds, excused) = (
            run.seconds(),
            if goes_on { SECONDS_TO_NEXT_SAMPLE } else { 0.0 },
        );
        let mean = |mean: Mean| mean.over(seconds? - excused);
        run.gpu_utilization = mean(self.utilization).map(|part| (part * 1000.0).round() / 1000.0);
        run.gpu_joules = mean(self.watts)
            .zip(seconds)
            .map(|(watts, seconds)| (watts * seconds).round());
        (run.gpu_memory_peak, run.gpu_samples) = (self.memory_peak, Some(self.samples));
    }
}

/// Adds a sample to the record of each running job that has GPUs.
pub(super) fn sample(node: &Node, survey: &Survey) -> Result<()> {
    let now = process::uptime();
    for job in node
        .all()?
        .iter()
        .filter(|job| job.phase() == Phase::Running)
    {
        let gpus = job
            .record
            .iter()
            .flat_map(|record| record.placement.gpu_details.values());
        let readings = Vec::from_iter(gpus.map(|gpu| survey.reading(gpu)));
        if readings
            .iter()
            .any(|reading| *reading != Reading::default())
        {
            node.change(job, Deadline::after(PATIENCE), |locked| {
                locked.amend_record(|record| {
                    record
                        .gpu_usage
                        .get_or_insert_default()
                        .add(&readings, record.run.began, now);
                })
            })?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The line of a run of `walltime` seconds on two GPUs. Each sample is a time and the first GPU's
    /// utilization. The second GPU idles.
    fn line(samples: &[(u64, Option<f64>)], walltime: f64, goes_on: bool) -> Line {
        let mut usage = GpuUsage::default();
        for &(seconds, utilization) in samples {
            let reading = |utilization: Option<f64>| Reading {
                utilization,
                used_bytes: Some((utilization.unwrap_or(0.0) * 1000.0) as u64 + 1),
                total_bytes: Some(2000),
                watts: utilization.map(|part| 50.0 + 200.0 * part),
            };
            usage.add(
                &[reading(utilization), reading(Some(0.0))],
                0,
                seconds * 1_000_000_000,
            );
        }
        let mut run = Line {
            walltime: Some(walltime),
            ..Line::default()
        };
        usage.describe(&mut run, goes_on);
        run
    }

    #[test]
    fn each_sample_counts_for_the_time_since_the_last() {
        let run = line(
            &[
                (1, Some(0.0)),
                (2, Some(0.0)),
                (10, Some(0.0)),
                (100, Some(1.0)),
            ],
            120.0,
            false,
        );
        assert_eq!(
            (
                run.gpu_utilization,
                run.gpu_joules,
                run.gpu_memory_peak,
                run.gpu_samples
            ),
            (Some(0.45), Some(280.0 * 120.0), Some(1002), Some(4))
        );
    }

    #[test]
    fn a_running_job_keeps_its_mean_until_its_next_sample() {
        let means =
            [true, false].map(|goes_on| line(&[(5, Some(1.0))], 120.0, goes_on).gpu_utilization);
        assert_eq!(means, [Some(0.5), None]);
    }

    #[test]
    fn samples_that_stand_for_little_of_the_run_give_no_mean() {
        for samples in [
            &[(1, Some(0.0))][..],
            &[(60, Some(1.0)), (9000, Some(1.0))],
            &[
                (800, None),
                (1600, None),
                (2400, None),
                (3200, None),
                (4000, None),
                (4800, None),
            ],
        ] {
            let run = line(samples, 9000.0, true);
            assert_eq!((run.gpu_utilization, run.gpu_joules), (None, None));
            assert!(run.gpu_memory_peak.is_some());
        }
    }
}
