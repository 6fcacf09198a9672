//! Reads a mom's `mom_priv/config`.

/// The value of `$name`, as pbs_mom reads it: in any letter case, and the last one wins.
pub fn directive<'a>(config: &'a str, name: &str) -> Option<&'a str> {
    config
        .lines()
        .map(split)
        .rfind(|(key, _)| key.eq_ignore_ascii_case(name))
        .map(|(_, value)| value)
}

pub fn split(line: &str) -> (&str, &str) {
    let line = line.split('#').next().unwrap_or("").trim();
    line.split_once(char::is_whitespace)
        .map_or((line, ""), |(key, value)| (key, value.trim()))
}
