//! Where `audit`, `usage` and `nodes` get the server's side from.

use std::{
    fs::File,
    io::{self, BufReader, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;

use super::moms::AnyMom;
use crate::{
    pbs::server::Listing, problem::ErrorKind, saved::Saved, settings::Settings, sys::Deadline, text,
};

/// A large server takes its time over a full listing, and no job waits for this one.
const CLUSTER_TIMEOUTS: u32 = 12;

/// The files, or else the server. It is never freed, which for a large cluster takes a tenth of the
/// run.
pub fn read(paths: &[PathBuf], settings: &Settings, nodes: Listing) -> Result<&'static mut Saved> {
    let saved = Box::leak(Box::<Saved>::default());
    if paths.is_empty() {
        ask(settings, &[nodes, Listing::Jobs], saved)?;
    }
    for path in paths {
        let (name, input) = open(path, "a file of saved output")?;
        saved.read(
            &name,
            BufReader::with_capacity(1 << 16, text::decode(input)),
        )?;
    }
    saved.add_logged_jobs();
    Ok(saved)
}

/// For an input that has none of `what`.
pub fn lacks(saved: &Saved, what: &str, cure: &str) -> anyhow::Error {
    let why = saved
        .unread
        .map_or(String::new(), |form| format!(": {form}"));
    ErrorKind::Input.error(format!("the input has no {what}{why}"), cure)
}

/// With its name for messages. `kind` is what the command takes.
pub fn open(path: &Path, kind: &str) -> Result<(String, Box<dyn Read>)> {
    if path == Path::new("-") {
        return Ok(("standard input".to_owned(), Box::new(io::stdin().lock())));
    }
    let file = File::open(path).map_err(|error| {
        ErrorKind::Input.error(
            format!("can't read {}: {error}", path.display()),
            format!("give {kind}, or - for standard input"),
        )
    })?;
    Ok((path.display().to_string(), Box::new(file)))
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
