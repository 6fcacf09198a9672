//! Dates and times in the node's time zone.

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};

/// Formats seconds since 1970 as `2024-03-02 08:30`. A time past the year 9999 is shown as 1970.
pub fn spell(time: u64) -> String {
    let seconds = i64::try_from(time).unwrap_or(0);
    let timestamp = Timestamp::from_second(seconds).unwrap_or_default();
    let local = TimeZone::system().to_datetime(timestamp);
    local.strftime("%Y-%m-%d %H:%M").to_string()
}

/// Parses all of `text` by a `strptime` format, and returns seconds since 1970. A date that doesn't
/// exist, such as 30 February, gives `None`.
pub fn parse(text: &str, format: &str) -> Option<u64> {
    let local = DateTime::strptime(format, text).ok()?;
    let timestamp = TimeZone::system().to_timestamp(local).ok()?;
    timestamp.as_second().try_into().ok()
}
