//! Durations as PBS writes them.

/// In seconds, from `01:58:00`; or from plain seconds, as Torque 5 writes them.
pub fn parse_duration(text: &str) -> Option<f64> {
    let add = |sum: f64, part: &str| Some(sum * 60.0 + f64::from(part.parse::<u32>().ok()?));
    text.split(':')
        .try_fold(0.0, add)
        .filter(|_| text.matches(':').count() < 3)
}
