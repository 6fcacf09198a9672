//! Lines that can be read, but that don't mean what they seem to. Pure.
//!
//! A node can start jobs with such a line, and does. `config` and `doctor` report it.

use std::collections::HashSet;

use super::{
    BadLine, cures,
    file::{Entry, Fault, File, Scope},
    host_list, values,
};
use crate::{machine::gpu, text};

/// A size below this has most likely the wrong unit.
const SMALL_SIZE: u64 = 32 << 20;

/// What is wrong, and the cure.
type Objection = (String, String);

impl File<'_> {
    /// The lines that are surely mistakes.
    pub fn misread_lines(&self) -> Vec<BadLine> {
        let of_name = |name: &str| range_of_hosts(name, host_list::from_first_to_last(name)?);
        let mut faults = self.objections_to_values(misread_value);
        faults.extend(self.objections_to_patterns(of_name));
        self.lines(faults)
    }

    /// The lines that may be mistakes.
    pub fn doubtful_lines(&self) -> Vec<BadLine> {
        let of_name = |name: &str| range_of_hosts(name, host_list::from_number_to_number(name)?);
        let mut faults = self.objections_to_values(doubtful_value);
        // A site whose hosts do have such names is told once.
        faults.extend(self.objections_to_patterns(of_name).take(1));
        self.lines(faults)
    }

    fn objections_to_values(&self, object: fn(&Entry) -> Option<Objection>) -> Vec<Fault> {
        let entries = self.sections.iter().flat_map(|section| &section.entries);
        entries
            .filter_map(|entry| Some(fault(entry.at, object(entry)?)))
            .collect()
    }

    fn objections_to_patterns(
        &self,
        object: impl Fn(&str) -> Option<Objection>,
    ) -> impl Iterator<Item = Fault> {
        self.sections.iter().filter_map(move |section| {
            let Scope::Nodes(pattern) = &section.scope else {
                return None;
            };
            Some(fault(section.at, object(pattern.as_written())?))
        })
    }
}

fn fault(at: usize, (cause, cure): Objection) -> Fault {
    Fault { at, cause, cure }
}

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
            let is_zero = !value.as_str()?.contains(|each| ('1'..='9').contains(&each));
            let bytes = values::size(value).ok()?;
            (bytes == 0 && !is_zero || bytes == u64::MAX).then_some(values::A_SIZE)
        }
        "gpus" => {
            let (addresses, mut seen) = (values::addresses(value)?, HashSet::new());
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
