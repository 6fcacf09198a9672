//! Where `audit`, `usage` and `nodes` get the server's side from.

use std::{
    io::BufRead,
    mem::take,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use cpusetctl_inspect::saved::Saved;
use cpusetctl_linux::{
    problem::ErrorKind,
    sys::{Deadline, input},
    text,
};
use cpusetctl_pbs::server::Listing;
use cpusetctl_settings::Settings;

use super::moms::AnyMom;

/// A large server takes its time over a full listing, and no job waits for this one.
const CLUSTER_TIMEOUTS: u32 = 12;

/// The files, or else the server. It is never freed, which for a large cluster takes a tenth of the
/// run.
pub fn read(paths: &[PathBuf], settings: &Settings, nodes: Listing) -> Result<&'static mut Saved> {
    let saved = Box::leak(Box::<Saved>::default());
    if paths.is_empty() {
        ask(settings, &[nodes, Listing::Jobs], saved)?;
    }
    let mut useless = Vec::new();
    for path in paths {
        useless.extend(read_file(path, saved)?);
    }
    // If no file gives anything, the command says what it needs.
    if saved.records() > 0 || saved.is_idle {
        useless.into_iter().for_each(|why| saved.add_damage(why));
    }
    saved.add_logged_jobs();
    Ok(saved)
}

/// Returns what to say of a file that has text, and gives nothing.
fn read_file(path: &Path, saved: &mut Saved) -> Result<Option<String>> {
    let (name, mut text) = input::open(path, "a file of saved output")?;
    // The log of a quiet day is empty, and so is the output of qstat on an idle server.
    if text.fill_buf().is_ok_and(<[u8]>::is_empty) {
        saved.notes.push(format!("{name} is empty"));
        return Ok(None);
    }
    let (records, was_idle, unread) = (
        saved.records(),
        take(&mut saved.is_idle),
        saved.unread.take(),
    );
    saved.read(&name, text)?;
    let why = saved
        .unread
        .map_or(String::new(), |form| format!(": {form}"));
    let is_useless = saved.records() == records && !saved.is_idle;
    if !is_useless && saved.unread.is_some() {
        saved
            .notes
            .push(format!("a part of {name} is left out{why}"));
    }
    saved.is_idle |= was_idle;
    saved.unread = unread.or(saved.unread);
    Ok(is_useless.then(|| format!("{name} has no jobs, nodes or cpusets{why}")))
}

/// For an input that has none of `what`.
pub fn lacks(saved: &Saved, what: &str, cure: &str) -> anyhow::Error {
    let why = saved
        .unread
        .map_or(String::new(), |form| format!(": {form}"));
    ErrorKind::Input.error(format!("the input has no {what}{why}"), cure)
}

pub fn note_lines(notes: &[String]) -> String {
    let line = |note: &String| format!("note: {}\n", text::printable(note));
    notes.iter().map(line).collect()
}

pub fn ask(settings: &Settings, listings: &[Listing], saved: &mut Saved) -> Result<()> {
    let limit: Duration = settings.client_timeout * CLUSTER_TIMEOUTS;
    let server = AnyMom::detect(settings)
        .get()
        .server(Deadline::after(limit));
    listings.iter().try_for_each(|&listing| {
        server.list(listing, |command, output| saved.read(command, output))
    })
}

/// The lines that tell of records that were left out, and the error that they amount to.
pub fn damage(saved: &Saved) -> (Vec<String>, Option<anyhow::Error>) {
    let error = (saved.damaged > 0).then(|| {
        let cause = format!(
            "{} damaged {} left out; the first: {}",
            saved.damaged,
            if saved.damaged == 1 {
                "record was"
            } else {
                "records were"
            },
            saved.damage[0]
        );
        ErrorKind::Input.error(
            cause,
            "save the output again, straight into a file; qstat -x is the safest on Torque",
        )
    });
    (saved.damage.clone(), error)
}
