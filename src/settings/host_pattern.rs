//! The shell pattern in a header such as `[node."gpu*"]`. The `glob` crate does the matching.
//!
//! This file refuses what a shell would read otherwise than the admin meant. For example, pdsh and
//! Slurm write sixteen hosts as `n[01-16]`, but to a shell that is `n0`, `n1` and `n6`.

use std::str::FromStr;

use anyhow::{Result, bail, ensure};

/// The longest name that a host can have.
pub const MAX_PATTERN_LENGTH: usize = 255;
const BRACKET_RULE: &str = "let a bracket stand for one character, as in a shell: \
                            n[01-16] is a section for \"n0[1-9]\" and one for \"n1[0-6]\"";

pub struct HostPattern {
    text: String,
    glob: glob::Pattern,
}

impl HostPattern {
    /// Whether the host `name` fits the pattern. Letter case doesn't matter in host names.
    pub fn fits(&self, name: &str) -> bool {
        self.glob.matches(&name.to_ascii_lowercase())
    }

    pub fn as_written(&self) -> &str {
        &self.text
    }
}

/// An error tells the admin how to write the pattern.
impl FromStr for HostPattern {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        ensure!(
            (1..=MAX_PATTERN_LENGTH).contains(&text.len()),
            "give it 1 to {MAX_PATTERN_LENGTH} characters"
        );
        // Dots without letters are allowed, because a node can be named by its IP address.
        ensure!(
            !text.contains('.') || !text.contains(|each: char| each.is_ascii_alphabetic()),
            "leave out the domain, since it is matched against short names"
        );
        check_characters(text)?;

        // A shell reads `[^a]` as `[!a]`, and `**` as `*`. The `glob` crate does neither.
        let mut for_glob = text.to_ascii_lowercase().replace("[^", "[!");
        while for_glob.contains("**") {
            for_glob = for_glob.replace("**", "*");
        }
        Ok(Self {
            text: text.to_owned(),
            glob: for_glob.parse()?,
        })
    }
}

/// Allows wildcards, brackets, and the characters that host names are made of.
fn check_characters(text: &str) -> Result<()> {
    let mut rest = text;
    while let Some(first) = rest.bytes().next() {
        rest = match (first, rest.find(']')) {
            (b'[', Some(end)) => {
                check_bracket(&rest.as_bytes()[1..end])?;
                &rest[end + 1..]
            }
            _ if first.is_ascii_alphanumeric() || b"-_.*?".contains(&first) => &rest[1..],
            _ => bail!("write one name with *, ? and [0-9], and another section for each other"),
        };
    }
    Ok(())
}

/// Allows ranges and single characters, as in `[a-f_]`. A range of digits beside a single digit, as
/// in `[1-16]`, is refused, because it was surely meant as a range of numbers.
fn check_bracket(inside: &[u8]) -> Result<()> {
    let is_negated = matches!(inside.first(), Some(b'!' | b'^'));
    let mut rest = &inside[usize::from(is_negated)..];
    ensure!(!rest.is_empty(), BRACKET_RULE);
    let (mut has_digit_range, mut has_single_digit) = (false, false);
    while !rest.is_empty() {
        rest = match rest {
            [from, b'-', to, rest @ ..] if from <= to => {
                has_digit_range |= from.is_ascii_digit();
                rest
            }
            [single, rest @ ..] if single.is_ascii_alphanumeric() || *single == b'_' => {
                has_single_digit |= single.is_ascii_digit();
                rest
            }
            // A dash stands for itself only at the end.
            [b'-'] => &[],
            _ => bail!(BRACKET_RULE),
        };
    }
    ensure!(!(has_digit_range && has_single_digit), BRACKET_RULE);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(text: &str) -> HostPattern {
        text.parse().unwrap()
    }

    #[test]
    fn a_pattern_fits_what_it_would_in_a_shell_in_any_letter_case() {
        for (text, fitting, others) in [
            ("n1", "n1 N1", "n10 n an1"),
            ("GPU*", "gpu gpu-12", "xgpu gp"),
            ("*a*b", "ab xaxbxb", "ba abx"),
            ("n?", "n1 nx", "n n12"),
            ("n[0-35-9]", "n0 n3 n9", "n4 n00"),
            ("n[135]x", "n3x", "n2x"),
            ("n[!0-4]", "n5 nx", "n4"),
            ("n[^0-4]", "n5 nx", "n4"),
            ("N[A-C-]***x", "nbx n-12x", "ndx"),
            ("10.0.0.*", "10.0.0.7", "10.0.1.7"),
        ] {
            let fits = |name| pattern(text).fits(name);
            assert!(fitting.split(' ').all(fits), "{text}");
            assert!(!others.split(' ').any(fits), "{text}");
        }
    }

    #[test]
    fn another_tools_list_of_hosts_is_refused() {
        for text in [
            "n[1-16]",
            "n[01-16]",
            "n[10-12]",
            "n[8-12]",
            "n[1,3]",
            "n{1,2}",
            "n1,n2",
            "n1 n2",
            "n[1",
            "n[]",
            "n1.example.org",
            "é",
            "",
        ] {
            assert!(text.parse::<HostPattern>().is_err(), "{text}");
        }
    }
}
