//! Formats errors, sizes and times for people. Also escapes text that users control, such as a
//! job's name, so that it can't act on a terminal, a log or a shell.

use std::io::Read;

use crate::problem::Problem;

/// Decodes a file that a user wrote or saved. The file is UTF-8, unless a byte-order mark says that
/// it is UTF-16, as Windows tools write. Invalid bytes become U+FFFD.
pub fn decode(bytes: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new()
        .encoding(Some(encoding_rs::UTF_8))
        .bom_override(true)
        .build(bytes)
}

/// Makes text safe to print on one line. Control characters, and Unicode characters that change the
/// direction of text, become escapes such as `\n` and `\u{1b}`.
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

/// An error as it is printed: the cause on one line, and the cure, if there is one, on the next.
pub fn message(error: &anyhow::Error) -> String {
    match cure(error) {
        Some(cure) => format!("{}\n  mend it with: {cure}", cause(error)),
        None => cause(error),
    }
}

/// What went wrong, with its context and without the cure: `job 7.server: there is no GPU 3`. Use
/// this to quote an error inside another error.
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

/// Formats a size as PBS does, rounded to a whole unit: `1536mb` or `8gb`.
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

/// Formats a figure of which only the bounds are known: `12mb-412mb`. If one bound is unknown too,
/// the result is `12mb+` or `<=412mb`.
pub fn between<T>(least: Option<T>, most: Option<T>, spell: impl Fn(T) -> String) -> String {
    match (least.map(&spell), most.map(&spell)) {
        (Some(least), Some(most)) if least == most => most,
        (Some(least), Some(most)) => format!("{least}-{most}"),
        (Some(least), None) => format!("{least}+"),
        (None, Some(most)) => format!("<={most}"),
        (None, None) => "unknown".to_owned(),
    }
}

/// Whether two bounds of a size are so close (5% or 4 MiB) that the upper bound is enough to show.
pub fn are_near(least: u64, most: u64) -> bool {
    most.saturating_sub(least) <= (most / 20).max(4 << 20)
}

pub fn size_between(least: Option<u64>, most: Option<u64>) -> String {
    match least.zip(most) {
        Some((least, most)) if are_near(least, most) => size(most),
        None if most == Some(0) => size(0),
        _ => between(least, most, size),
    }
}

/// Formats a size as PBS does, without rounding: 1,025 KiB is `1025kb`.
pub fn exact_size(bytes: u64) -> String {
    let power = (bytes.trailing_zeros() / 10).min(3);
    let unit = ["b", "kb", "mb", "gb"][power as usize];
    format!("{}{unit}", bytes >> (10 * power))
}

/// Shortens text to its first `length` characters, and adds `...` if anything was cut off.
pub fn cut(text: &str, length: usize) -> String {
    match text.char_indices().nth(length) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// A number with its noun: `2 CPUs`, but `1 CPU`. The noun is given in the plural.
pub fn counted(count: impl std::fmt::Display, plural: &str) -> String {
    let count = count.to_string();
    let singular = plural.strip_suffix('s').filter(|_| count == "1");
    format!("{count} {}", singular.unwrap_or(plural))
}

/// Formats a duration as PBS does: `01:58:00`.
pub fn duration(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    format!(
        "{:02}:{:02}:{:02}",
        whole / 3600,
        whole / 60 % 60,
        whole % 60
    )
}

/// Formats a value as one line of JSON that is safe to print. JSON allows DEL and the C1 control
/// characters unescaped, but a terminal acts on them, so this escapes them too.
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

/// Quotes text, where that is needed, so that `sh` reads it as one word.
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
    fn only_one_of_a_thing_is_singular() {
        let texts = [0, 1, 2, 11].map(|count| counted(count, "CPUs"));
        assert_eq!(texts, ["0 CPUs", "1 CPU", "2 CPUs", "11 CPUs"]);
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
