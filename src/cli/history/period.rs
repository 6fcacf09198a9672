//! The times that `--since` and `--until` take.

use anyhow::Result;
use cpusetctl_linux::{problem::ErrorKind, sys::calendar};

const DAY: u64 = 86_400;

/// Parses both flags into seconds since 1970. A day that is given for `--until` counts to its end.
pub fn period(
    since: Option<&str>,
    until: Option<&str>,
    now: u64,
) -> Result<(Option<u64>, Option<u64>)> {
    let end_of = |text: &str| {
        let word = text.trim().to_ascii_lowercase();
        let is_day =
            word.contains('-') && !word.contains(':') || word == "today" || word == "yesterday";
        parse_time(text, now).map(|time| if is_day { time + DAY - 1 } else { time })
    };
    let since = since.map(|text| parse_time(text, now)).transpose()?;
    match until.map(end_of).transpose()? {
        Some(until) if since > Some(until) => {
            Err(ErrorKind::Input.error("--since is later than --until", "swap them"))
        }
        until => Ok((since, until)),
    }
}

/// Returns seconds since 1970. A date is read in this host's time zone.
fn parse_time(text: &str, now: u64) -> Result<u64> {
    let lower = text.trim().to_ascii_lowercase();
    let midnight = |time| calendar::parse(calendar::spell(time).split(' ').next()?, "%Y-%m-%d");
    let digits = lower
        .find(|character: char| !character.is_ascii_digit())
        .unwrap_or(lower.len());
    let (number, unit) = lower.split_at(digits);
    let ago = |seconds: u64| {
        Some(now.saturating_sub(number.parse::<u64>().ok()?.saturating_mul(seconds)))
    };
    let time = match unit.trim().trim_end_matches(" ago") {
        "now" if number.is_empty() => Some(now),
        "today" if number.is_empty() => midnight(now),
        "yesterday" if number.is_empty() => midnight(now).and_then(|today| midnight(today - 1)),
        // A plain number is seconds since 1970. A shorter one was meant as a date, such as 20240302.
        "" if number.len() > 8 || number == "0" => number.parse().ok(),
        "s" => ago(1),
        "m" | "min" | "minute" | "minutes" => ago(60),
        "h" | "hour" | "hours" => ago(3600),
        "d" | "day" | "days" => ago(DAY),
        "w" | "week" | "weeks" => ago(7 * DAY),
        _ if number.len() == 4 => ["", " %H:%M", " %H:%M:%S"].iter().find_map(|clock| {
            calendar::parse(&lower.replace('t', " "), &format!("%Y-%m-%d{clock}"))
        }),
        _ => None,
    };
    time.ok_or_else(|| {
        ErrorKind::Input.error(
            format!("\"{text:.40}\" is not a time"),
            "write it as 2024-03-02, '2024-03-02 08:30', yesterday, 12h or 7d",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_of_one_day_has_all_of_it_and_none_runs_backwards() {
        let (since, until) = period(Some("2024-03-01"), Some("2024-03-01"), 0).unwrap();
        assert_eq!(until.unwrap() - since.unwrap(), DAY - 1);
        assert!(period(Some("2024-03-02"), Some("2024-03-01"), 0).is_err());
    }

    #[test]
    fn a_time_is_read_in_each_spelling_and_an_ambiguous_one_is_refused() {
        let now = parse_time("2024-03-02 08:30:05", 0).unwrap();
        for (text, expected) in [
            ("2024-03-01", "2024-03-01 00:00"),
            ("2024-03-01T23:59", "2024-03-01 23:59"),
            (" Yesterday", "2024-03-01 00:00"),
            ("today", "2024-03-02 00:00"),
            ("90m", "2024-03-02 07:00"),
            ("2 days ago", "2024-02-29 08:30"),
            (&now.to_string(), "2024-03-02 08:30"),
        ] {
            assert_eq!(
                calendar::spell(parse_time(text, now).unwrap()),
                expected,
                "{text}"
            );
        }
        for text in [
            "",
            "03/02/2024",
            "24-03-02",
            "2024-02-30",
            "20240302",
            "7",
            "d",
            "2024-03-02 8",
        ] {
            assert!(parse_time(text, now).is_err(), "{text}");
        }
    }
}
