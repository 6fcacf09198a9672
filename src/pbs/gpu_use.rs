//! Says in one sentence what a run's GPUs did. Pure.

use cpusetctl_linux::text::{counted, size};
use cpusetctl_node::history::Line;

/// `None` if the GPUs were never sampled.
pub fn in_words(run: &Line) -> Option<String> {
    let (samples, count) = (run.gpu_samples?, run.gpus.as_ref()?.len());
    let (gpus, was) = match count {
        1 => ("GPU".to_owned(), "was"),
        count => (format!("{count} GPUs"), "were"),
    };
    let busy = |part: f64| format!("{was} busy {:.0} % of the time", part * 100.0);
    let energy = |joules: f64| match joules / 3600.0 {
        hours @ ..1000.0 => format!("used {hours:.1} Wh"),
        hours => format!("used {:.1} kWh", hours / 1000.0),
    };
    let parts = [
        run.gpu_utilization.map(busy),
        run.gpu_memory_peak
            .map(|bytes| format!("held {} at the peak", size(bytes))),
        run.gpu_joules.map(energy),
    ];
    let parts = Vec::from_iter(parts.into_iter().flatten());
    let samples = counted(samples, "samples");
    (!parts.is_empty()).then(|| format!("its {gpus} {} (from {samples})", parts.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sentence_has_what_is_known_and_says_that_it_is_sampled() {
        let run = Line {
            gpus: "0-3".parse().ok(),
            gpu_samples: Some(12),
            gpu_utilization: Some(0.031),
            gpu_memory_peak: Some(2 << 30),
            gpu_joules: Some(5_400_000.0),
            ..Line::default()
        };
        assert_eq!(
            in_words(&run).unwrap(),
            "its 4 GPUs were busy 3 % of the time, held 2gb at the peak, used 1.5 kWh (from 12 samples)"
        );
        let instance = Line {
            gpus: "5".parse().ok(),
            gpu_samples: Some(1),
            gpu_utilization: None,
            gpu_joules: None,
            ..run
        };
        assert_eq!(
            in_words(&instance).unwrap(),
            "its GPU held 2gb at the peak (from 1 sample)"
        );
        assert_eq!(
            in_words(&Line {
                gpu_samples: None,
                ..instance
            }),
            None
        );
    }
}
