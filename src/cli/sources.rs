//! Reads the input of `audit`, `usage` and `nodes`, from files or from the server.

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

/// A listing of the whole cluster may take this many times `client_timeout`. A large server is slow
/// to give one, and no job is waiting for it.
const CLUSTER_TIMEOUTS: u32 = 12;

/// Reads the files, or asks the server if there are none. The result is leaked on purpose, because
/// freeing it would take a tenth of the run time for a large cluster. `nodes` is `Hosts` for an
/// audit, which needs their reports, and `Vnodes` for a command that only counts.
pub fn read(paths: &[PathBuf], settings: &Settings, nodes: Listing) -> Result<&'static mut Saved> {
    let saved = Box::leak(Box::<Saved>::default());
    saved.skips_status = matches!(nodes, Listing::Vnodes);
    if paths.is_empty() {
        ask(settings, &[nodes, Listing::Jobs], saved)?;
    }
    let mut useless = Vec::new();
    for path in paths {
        useless.extend(read_file(path, saved)?);
    }
    // A useless file counts as damage only beside useful input. If all the files are useless, the
    // command itself says what it needs.
    if saved.records() > 0 || saved.is_idle {
        useless.into_iter().for_each(|why| saved.add_damage(why));
    }
    saved.add_logged_jobs();
    Ok(saved)
}

/// Reads one file. If the file has text but no records, returns a message that says so.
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

/// The error for an input that lacks `what`, such as "nodes".
pub fn lacks(saved: &Saved, what: &str, cure: &str) -> anyhow::Error {
    let why = saved
        .unread
        .map_or(String::new(), |form| format!(": {form}"));
    ErrorKind::Input.error(format!("the input has no {what}{why}"), cure)
}

pub fn lacks_nodes(saved: &Saved) -> anyhow::Error {
    let cure = "give the output of pbsnodes -a, or on OpenPBS of pbsnodes -av";
    lacks(saved, "nodes", cure)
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

/// Returns a line for each of the first damaged records, and the error to end the command with.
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
