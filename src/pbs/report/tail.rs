//! The part of a report that follows its `end`: what the node says of itself, and which starts it has
//! refused. Releases before 1.4.0 stop reading at `end`, so they skip all of it. For example:
//!
//! `;node:1.4.0/exact/811c9dc5/811c9dc5/;refused:12.head/21/1798199100/no_such_user;`
//!
//! Each field ends with `;`, so that a field which Torque has cut short is known as such. A reader
//! skips the fields and parts that it doesn't know, so a later release can add some.

use std::fmt::{self, Write};

use serde::{Deserialize, Deserializer, Serialize, de};

use crate::JobId;

/// This field is older than the others, and so need not end with `;`.
const INVALID_SETTINGS: &str = "invalid-settings";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tail {
    pub has_invalid_settings: bool,
    /// `None` if the node has a release before 1.4.0, or if the tail `is_cut`.
    pub profile: Option<Profile>,
    /// The latest refusal comes first.
    pub refusals: Vec<Refusal>,
    pub is_cut: bool,
}

/// What `doctor --cluster` shows of a node.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub release: String,
    pub mode: String,
    /// The digest of the settings that are in force on the node.
    pub settings: String,
    /// The digest of its whole settings file, with the sections for other nodes.
    pub file: String,
    /// What the last health check has found. Only OpenPBS's hook gives this, because a Torque mom
    /// sends the check's words by itself.
    pub fault: Option<String>,
}

/// The last time that a node has refused to start a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    #[serde(deserialize_with = "job_id")]
    pub job: JobId,
    /// The job's `run_count` at that start. A Torque mom isn't told of it.
    pub run: Option<u32>,
    /// In seconds since 1970.
    pub time: u64,
    pub cause: String,
}

fn job_id<'de, D: Deserializer<'de>>(input: D) -> Result<JobId, D::Error> {
    String::deserialize(input)?
        .parse()
        .map_err(de::Error::custom)
}

impl fmt::Display for Tail {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.has_invalid_settings {
            write!(out, ";{INVALID_SETTINGS}")?;
        }
        if let Some(it) = &self.profile {
            let fault = it.fault.as_deref().unwrap_or("");
            let parts = [&*it.release, &it.mode, &it.settings, &it.file, fault];
            write!(out, ";node:{}", parts.map(escape).join("/"))?;
        }
        let mut last_cause = "";
        for it in &self.refusals {
            // The members of an array are often refused for one cause, which is then given once.
            let cause = if it.cause == last_cause {
                ""
            } else {
                &it.cause
            };
            let run = it.run.map_or(String::new(), |run| run.to_string());
            let job = escape(it.job.as_str());
            write!(out, ";refused:{job}/{run}/{}/{}", it.time, escape(cause))?;
            last_cause = &it.cause;
        }
        if self.profile.is_some() || !self.refusals.is_empty() {
            out.write_char(';')?;
        }
        Ok(())
    }
}

impl Tail {
    /// Reads what follows a report's `end`. A damaged field is left out, since the jobs before it
    /// are still sound.
    pub fn parse(text: &str) -> Self {
        let (whole, last) = text.rsplit_once(';').unwrap_or_default();
        let mut tail = Self {
            has_invalid_settings: text.split(';').any(|field| field == INVALID_SETTINGS),
            is_cut: !last.is_empty() && last != INVALID_SETTINGS,
            ..Self::default()
        };
        for (name, parts) in whole.split(';').filter_map(|field| field.split_once(':')) {
            let parts = parts.split('/').map(unescape);
            match name {
                "node" => tail.profile = profile(parts),
                "refused" => tail.refusals.extend(refusal(parts, tail.refusals.last())),
                _ => {}
            }
        }
        tail
    }
}

fn profile(mut parts: impl Iterator<Item = String>) -> Option<Profile> {
    Some(Profile {
        release: parts.next()?,
        mode: parts.next()?,
        settings: parts.next()?,
        file: parts.next()?,
        fault: parts.next().filter(|fault| !fault.is_empty()),
    })
}

fn refusal(mut parts: impl Iterator<Item = String>, before: Option<&Refusal>) -> Option<Refusal> {
    Some(Refusal {
        job: parts.next()?.parse().ok()?,
        run: parts.next()?.parse().ok(),
        time: parts.next()?.parse().ok()?,
        cause: match parts.next()? {
            cause if cause.is_empty() => before?.cause.clone(),
            cause => cause,
        },
    })
}

/// Spells text without any character that the report, a mom's status or XML gives a meaning to. A
/// blank becomes `_`, and any other such byte becomes `%` and two hexadecimal digits.
fn escape(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for byte in text.bytes() {
        match byte {
            b' ' => safe.push('_'),
            _ if byte.is_ascii_alphanumeric() || b"-.[]".contains(&byte) => safe.push(byte.into()),
            _ => safe += &format!("%{byte:02X}"),
        }
    }
    safe
}

fn unescape(text: &str) -> String {
    let text = text.replace('_', " ");
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or(""));
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2).unwrap_or_default();
        bytes.extend(u8::from_str_radix(digits, 16));
        bytes.extend(rest.bytes());
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TAIL: &str = ";invalid-settings;node:1.4.0/align/0000000a/0000000b/%2Frun_is_full;\
        refused:12[3].head/21/900/no_such_user;refused:12[2].head/20/890/;refused:7.head//5/why;";

    #[test]
    fn a_tail_reads_back_as_it_was_written() {
        let tail = Tail::parse(TAIL);
        assert_eq!(tail.to_string(), TAIL);
        assert_eq!(tail.refusals[1].cause, "no such user");
        assert_eq!(tail.refusals[2].run, None);
        assert_eq!(tail.profile.unwrap().fault.unwrap(), "/run is full");
    }

    #[test]
    fn the_tails_of_earlier_and_later_releases_are_read() {
        assert_eq!(Tail::parse(""), Tail::default());
        let marked = Tail::parse(";invalid-settings");
        assert!(marked.has_invalid_settings && !marked.is_cut && marked.profile.is_none());
        let later = Tail::parse(";new;other:1/2;node:2.0.0/exact/a/b//more;refused:damaged;");
        assert_eq!(later.to_string(), ";node:2.0.0/exact/a/b/;");
    }

    #[test]
    fn a_field_that_is_cut_short_is_left_out() {
        let whole = Tail::parse(TAIL);
        for length in 0..TAIL.len() {
            let cut = Tail::parse(&TAIL[..length]);
            assert!(whole.refusals.starts_with(&cut.refusals), "{length}");
            assert!(cut.profile.is_none() || cut.profile == whole.profile);
        }
        assert!(Tail::parse(";node:1.4.0/exact/0000000a/0000").is_cut);
    }

    #[test]
    fn any_text_is_carried_in_harmless_characters() {
        let text = "a,b=c+d|e;f/g 'h' \"i\" <j> (k) 5%_ \u{e9}\n";
        assert_eq!(unescape(&escape(text)), text);
        assert!(!escape(text).contains(|it| ",=+|;/ '\"<(\n".contains(it)));
        assert_eq!(unescape("a%%zzb%\u{e9}%4"), "ab");
    }
}
