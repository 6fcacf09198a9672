//! Keeps other people's text from acting on a terminal, a log or a shell.

use std::io::Read;

use crate::problem::Problem;

/// Reads bytes as UTF-8, or as the UTF-16 that a byte-order mark announces. Bad bytes become
/// U+FFFD.
pub fn decode(bytes: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new()
        .encoding(Some(encoding_rs::UTF_8))
        .bom_override(true)
        .build(bytes)
}

/// One line, with control characters and those that reorder text spelled out.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if acts_on_a_terminal(character) {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

fn acts_on_a_terminal(character: char) -> bool {
    let reorders = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    character.is_control() || reorders
}

/// An error as it is printed: only the cure gets a line of its own.
pub fn message(error: &anyhow::Error) -> String {
    match cure(error) {
        Some(cure) => format!("{}\n  mend it with: {cure}", cause(error)),
        None => cause(error),
    }
}

pub fn cause(error: &anyhow::Error) -> String {
    let parts = error
        .chain()
        .map(|part| match part.downcast_ref::<Problem>() {
            Some(problem) => problem.cause.clone(),
            None => part.to_string(),
        });
    printable(&parts.collect::<Vec<_>>().join(": "))
}

pub fn cure(error: &anyhow::Error) -> Option<String> {
    Some(printable(&error.downcast_ref::<Problem>()?.cure))
}

/// As PBS spells a size, to the nearest whole unit.
pub fn size(bytes: u64) -> String {
    let (shift, unit) = if bytes < 1 << 20 {
        (10, "kb")
    } else if bytes < 100 << 30 {
        (20, "mb")
    } else {
        (30, "gb")
    };
    match bytes.saturating_add(1 << (shift - 1)) >> shift {
        megabytes @ 1024.. if unit == "mb" && megabytes % 1024 == 0 => {
            format!("{}gb", megabytes >> 10)
        }
        count => format!("{count}{unit}"),
    }
}

/// A figure that is known to lie between two ends: `12mb-412mb`, or `12mb+` or `<=412mb` if one end
/// is unknown.
pub fn between<T>(least: Option<T>, most: Option<T>, spell: impl Fn(T) -> String) -> String {
    match (least.map(&spell), most.map(&spell)) {
        (Some(least), Some(most)) if least == most => most,
        (Some(least), Some(most)) => format!("{least}-{most}"),
        (Some(least), None) => format!("{least}+"),
        (None, Some(most)) => format!("<={most}"),
        (None, None) => "unknown".to_owned(),
    }
}

/// Whether two ends of a size are too near for the lower one to be worth showing.
pub fn are_near(least: u64, most: u64) -> bool {
    most.saturating_sub(least) <= (most / 20).max(4 << 20)
}

pub fn size_between(least: Option<u64>, most: Option<u64>) -> String {
    match least.zip(most) {
        Some((least, most)) if are_near(least, most) => size(most),
        _ => between(least, most, size),
    }
}

/// As PBS spells a size, in the largest unit that loses no byte.
pub fn exact_size(bytes: u64) -> String {
    let power = (bytes.trailing_zeros() / 10).min(3);
    let unit = ["b", "kb", "mb", "gb"][power as usize];
    format!("{}{unit}", bytes >> (10 * power))
}

/// The first `length` characters, and three dots if there were more.
pub fn cut(text: &str, length: usize) -> String {
    match text.char_indices().nth(length) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// As PBS spells it: `01:58:00`.
pub fn duration(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    format!(
        "{:02}:{:02}:{:02}",
        whole / 3600,
        whole / 60 % 60,
        whole % 60
    )
}

/// On one line. JSON allows DEL and the C1 controls, on which a terminal acts.
pub fn json(value: &impl serde::Serialize) -> serde_json::Result<String> {
    let plain = serde_json::to_string(value)?;
    if !plain.contains(acts_on_a_terminal) {
        return Ok(plain);
    }
    let spelled = |character: char| match acts_on_a_terminal(character) {
        true => format!("\\u{:04x}", character as u32),
        false => character.to_string(),
    };
    Ok(plain.chars().map(spelled).collect())
}

/// One word for `sh`.
pub fn shell_word(text: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/._-+:@,=".contains(&byte);
    if !text.is_empty() && text.bytes().all(plain) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(
            printable("é\x1b[2J\n\u{9b}\u{202e}"),
            r"é\u{1b}[2J\n\u{9b}\u{202e}"
        );
    }

    #[test]
    fn a_cure_comes_from_a_problem_and_never_from_quoted_text() {
        let error = crate::problem::ErrorKind::Node.error("no CPU", "add one");
        assert_eq!(
            message(&error.context("job 1").context("prologue")),
            "prologue: job 1: no CPU\n  mend it with: add one"
        );
        let quoting = anyhow::anyhow!("can't read x\n  mend it with: y");
        assert_eq!(message(&quoting), r"can't read x\n  mend it with: y");
    }

    #[test]
    fn a_size_is_one_that_qsub_takes() {
        let sizes = [0, 5000, (100 << 20) - 4096, 1536 << 20, 8 << 30, 250 << 30];
        assert_eq!(
            sizes.map(size),
            ["0kb", "5kb", "100mb", "1536mb", "8gb", "250gb"]
        );
    }

    #[test]
    fn a_shell_word_is_quoted_only_when_it_has_to_be() {
        assert_eq!(shell_word("/usr/bin/x"), "/usr/bin/x");
        assert_eq!(shell_word("it's $HOME"), r"'it'\''s $HOME'");
    }
}
