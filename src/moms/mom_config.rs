//! Reads a mom's `mom_priv/config`. Torque and OpenPBS both give a line a name and a value, as in
//! `$prologalarm 300`.

use cpusetctl_linux::sys::files;
use cpusetctl_pbs::MomHome;

/// Returns the config's text. The text is empty if the file is missing or can't be read.
pub fn read(home: &MomHome) -> String {
    let text = files::read(&home.private().join("config"));
    text.ok().flatten().unwrap_or_default()
}

/// Returns the value of every line with that name. Letter case doesn't matter in a name.
pub fn directives<'a>(config: &'a str, name: &str) -> impl DoubleEndedIterator<Item = &'a str> {
    let lines = config.lines().map(split);
    lines
        .filter(move |(key, _)| key.eq_ignore_ascii_case(name))
        .map(|(_, value)| value)
}

/// Returns the value that the mom goes by, which is that of the last line with that name.
pub fn directive<'a>(config: &'a str, name: &str) -> Option<&'a str> {
    directives(config, name).next_back()
}

/// Splits a line into its name and its value, and drops any comment.
pub fn split(line: &str) -> (&str, &str) {
    let line = line.split('#').next().unwrap_or("").trim();
    line.split_once(char::is_whitespace)
        .map_or((line, ""), |(key, value)| (key, value.trim()))
}

/// Returns the first word of a value, for a directive whose value is one number or one name.
pub fn first_word(value: &str) -> &str {
    value.split_whitespace().next().unwrap_or("")
}

/// Reads a switch as Torque does. Returns `None` if the switch is absent or its value makes no sense.
pub fn switch(config: &str, name: &str) -> Option<bool> {
    let value = directive(config, name)?.to_ascii_lowercase();
    match value.chars().next()? {
        't' | 'y' | '1' => Some(true),
        'f' | 'n' | '0' => Some(false),
        _ => [("on", true), ("off", false)]
            .into_iter()
            .find_map(|(word, on)| (value == word).then_some(on)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn switches_are_read_as_the_mom_reads_them() {
        for (value, expected) in [
            ("False", Some(false)),
            ("0", Some(false)),
            ("off", Some(false)),
            ("yes # no", Some(true)),
            ("maybe", None),
        ] {
            assert_eq!(
                switch(&format!("$x true\n$x {value}\n"), "$x"),
                expected,
                "{value}"
            );
        }
    }
}
