//! Sizes as PBS writes them: `23000mb`, `4gb`, `1024`.

use anyhow::Result;

use crate::problem::ErrorKind;

const WORD_BYTES: f64 = 8.0;

/// Parses a size into bytes. Every prefix is a power of 1,024, and the unit `w` is a word of 8
/// bytes.
pub fn parse_size(text: &str) -> Result<u64> {
    let lower = text.trim().to_ascii_lowercase();
    let digits = lower.find(|character: char| !character.is_ascii_digit() && character != '.');
    let (number, unit) = lower.split_at(digits.unwrap_or(lower.len()));
    let unit = unit.trim_start();
    let power = unit
        .chars()
        .next()
        .and_then(|prefix| "kmgtp".find(prefix))
        .map_or(0, |index| index + 1);
    let factor = match &unit[power.min(1)..] {
        "" | "b" | "ib" => Some(1.0),
        "w" => Some(WORD_BYTES),
        _ => None,
    };
    match number.parse::<f64>().ok().zip(factor) {
        Some((number, factor)) => Ok((number * factor * 1024f64.powi(power as i32)) as u64),
        None => Err(ErrorKind::Input.error(
            format!("\"{}\" is not a size", crate::text::cut(text, 40)),
            "write it as 512mb or 4gb",
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_powers_of_1024() {
        for (text, bytes) in [
            ("7", 7),
            ("7b", 7),
            ("2kw", 16384),
            ("23000mb", 23000 << 20),
            ("1.5 GiB", 3 << 29),
            ("4G", 4 << 30),
        ] {
            assert_eq!(parse_size(text).unwrap(), bytes, "{text}");
        }
        for text in ["", "gb", "-1", "4xb", "4é", "1e3"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
