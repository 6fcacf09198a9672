//! Where `audit` and `usage` get the server's side from.

use std::{
    fs::File,
    io::{self, BufReader, Read},
    path::PathBuf,
    time::Duration,
};

use anyhow::Result;

use super::moms::AnyMom;
use crate::{problem::ErrorKind, saved::Saved, settings::Settings, sys::Deadline, text};

/// A large server takes its time over a full listing, and no job waits for this one.
const CLUSTER_TIMEOUTS: u32 = 12;

/// The files, or else the server. It is never freed, which for a large cluster takes a tenth of the
/// run.
pub fn read(paths: &[PathBuf], settings: &Settings) -> Result<&'static mut Saved> {
    Ok(Box::leak(Box::new(if paths.is_empty() {
        cluster(settings)?
    } else {
        files(paths)?
    })))
}

fn files(paths: &[PathBuf]) -> Result<Saved> {
    let mut saved = Saved::default();
    for path in paths {
        let (name, input): (_, Box<dyn Read>) = match path.to_str() {
            Some("-") => ("standard input".to_owned(), Box::new(io::stdin().lock())),
            _ => {
                let refuse = |error| {
                    ErrorKind::Input.error(
                        format!("can't read {}: {error}", path.display()),
                        "give a file of saved output, or - for standard input",
                    )
                };
                (
                    path.display().to_string(),
                    Box::new(File::open(path).map_err(refuse)?),
                )
            }
        };
        saved.read(
            &name,
            BufReader::with_capacity(1 << 16, text::decode(input)),
        )?;
    }
    Ok(saved)
}

fn cluster(settings: &Settings) -> Result<Saved> {
    let limit: Duration = settings.client_timeout * CLUSTER_TIMEOUTS;
    let server = AnyMom::detect(settings)
        .get()
        .server(Deadline::after(limit));
    let mut saved = Saved::default();
    server.list_everything(|command, output| saved.read(command, output))?;
    Ok(saved)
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
