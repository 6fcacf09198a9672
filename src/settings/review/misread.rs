//! Finds valid lines that don't mean what they seem to, such as `reserved_memory = "0.1"`, which is 0.
//!
//! The loader accepts these lines, so they stop no job. `config` and `doctor` report them.

use std::collections::HashSet;

use cpusetctl_linux::{machine::gpu, text};

use super::{cures, host_list};
use crate::{
    BadLine, File,
    file::{Entry, Fault, Scope},
    values,
};

/// A size below this most likely has the wrong unit.
const SMALL_SIZE: u64 = 32 << 20;

/// What is wrong, and the cure.
type Objection = (String, String);

/// The lines that are surely mistakes.
pub fn misread_lines(file: &File) -> Vec<BadLine> {
    let of_name = |name: &str| range_of_hosts(name, host_list::from_first_to_last(name)?);
    let mut faults = objections_to_values(file, misread_value);
    faults.extend(objections_to_patterns(file, of_name));
    file.bad_lines(faults)
}

/// The lines that may be mistakes.
pub fn doubtful_lines(file: &File) -> Vec<BadLine> {
    let of_name = |name: &str| range_of_hosts(name, host_list::from_number_to_number(name)?);
    let mut faults = objections_to_values(file, doubtful_value);
    // A site may really have hosts with names such as `n01-16`, so only the first is mentioned.
    faults.extend(objections_to_patterns(file, of_name).take(1));
    file.bad_lines(faults)
}

fn objections_to_values(
    file: &File,
    object: fn(&Entry) -> Option<Objection>,
) -> Vec<Fault<'static>> {
    let entries = file.sections.iter().flat_map(|section| &section.entries);
    entries
        .filter_map(|entry| {
            let (cause, cure) = object(entry)?;
            Some(Fault::new(entry.offset, cause, cure))
        })
        .collect()
}

fn objections_to_patterns(
    file: &File,
    object: impl Fn(&str) -> Option<Objection>,
) -> impl Iterator<Item = Fault<'static>> {
    file.sections.iter().filter_map(move |section| {
        let Scope::Nodes(pattern) = &section.scope else {
            return None;
        };
        let (cause, cure) = object(pattern.as_written())?;
        Some(Fault::new(section.offset, cause, cure))
    })
}

/// The objection to a section's `name` that looks like a range of hosts. `meant` has the patterns for
/// that range. A name with a bracket gets no objection, since that is how to say that one host is meant.
fn range_of_hosts(name: &str, meant: Vec<String>) -> Option<Objection> {
    Some((
        format!("\"{name}\" is one host's name, and no range of hosts"),
        format!(
            "{}; or, if a host has that name, [node.\"{}\"]",
            cures::write_sections(&meant),
            name.replace('-', "[-]")
        ),
    ))
    .filter(|_| !name.contains('['))
}

fn misread_value(Entry { key, value, .. }: &Entry) -> Option<Objection> {
    let wanted = match &**key {
        "reserved_memory" | "default_memory" => {
            let is_written_as_zero = !value.as_str()?.contains(|each| ('1'..='9').contains(&each));
            let bytes = values::size(value).ok()?;
            // A size too large to count is read as `u64::MAX`.
            (bytes == 0 && !is_written_as_zero || bytes == u64::MAX).then_some(values::A_SIZE)
        }
        "gpus" => {
            let (addresses, mut seen) = (values::addresses(value).ok()?, HashSet::new());
            let is_sound = |each| gpu::normalize_address(each).is_some() && seen.insert(each);
            (!addresses.iter().map(String::as_str).all(is_sound))
                .then_some("each GPU's whole PCI address once, as in [\"0000:3b:00.0\"]")
        }
        "start_timeout" | "client_timeout" | "kill_timeout" | "orphan_grace" => {
            let is_zero = values::seconds(value).ok()?.is_zero();
            is_zero.then_some("a number of seconds that doesn't round to 0")
        }
        _ => None,
    };
    Some((
        format!("bad value for {key}"),
        format!("give it {}", wanted?),
    ))
}

fn doubtful_value(Entry { key, value, .. }: &Entry) -> Option<Objection> {
    match &**key {
        "reserved_memory" | "default_memory" => {
            let bytes = values::size(value).ok()?;
            (1..SMALL_SIZE).contains(&bytes).then(|| {
                (
                    format!("{key} is only {}", text::exact_size(bytes)),
                    "check its unit; a point is a decimal point".to_owned(),
                )
            })
        }
        "reserved" => {
            let number = values::count(value).ok().filter(|&number| number > 0)?;
            Some((
                format!("this reserves the one CPU that has the number {number}"),
                format!(
                    "write reserved = \"{number}\" for that, or reserved_cores = {number} for so many cores"
                ),
            ))
        }
        _ => None,
    }
}
