//! Durations as PBS writes them.

/// Returns the seconds in a duration such as `01:58:00`. Torque 5 writes plain seconds instead.
pub fn parse_duration(text: &str) -> Option<f64> {
    let add = |sum: f64, part: &str| Some(sum * 60.0 + f64::from(part.parse::<u32>().ok()?));
    text.split(':')
        .try_fold(0.0, add)
        .filter(|_| text.matches(':').count() < 3)
}
