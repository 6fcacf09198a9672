//! Checks that a job's history can be read from a login node.

use std::{
    io::{self, Read, Write},
    os::fd::AsFd,
    path::Path,
    time::Duration,
};

use anyhow::Result;
use cpusetctl_linux::{
    sys::{Deadline, background::Background, files, privilege, process},
    text,
};
use cpusetctl_node::history::share;
use cpusetctl_pbs::Flavor;

use super::{Doctor, Verdict, advice, fault, fine, skipped};

const PATIENCE: Duration = Duration::from_secs(3);
/// Each health check sends the lines that wait, so none should be this old.
const LATE: Duration = Duration::from_secs(300);

pub fn check(doctor: &Doctor) -> Result<Verdict> {
    let (node, settings) = (doctor.node, doctor.node.settings);
    let servers_history = || {
        let attributes = node.mom.server(doctor.deadline).attributes().ok()?;
        Some(
            attributes
                .get("job_history_enable")
                .eq_ignore_ascii_case("true"),
        )
    };
    match (&settings.history_dir, doctor.flavor) {
        _ if !settings.history => fine("it is off"),
        (Some(directory), _) => shared(directory),
        (None, Flavor::Torque) => {
            fine("it stays on this node; with history_dir, login nodes can read it too")
        }
        (None, Flavor::OpenPbs) => match servers_history() {
            None => skipped("the server can't be asked"),
            Some(true) => fine("each job's figures go to the server"),
            Some(false) => advice(
                "the server forgets a job when it ends, so history --job finds it only on its nodes",
                "qmgr -c 'set server job_history_enable = true', or set history_dir",
            ),
        },
    }
}

fn shared(directory: &Path) -> Result<Verdict> {
    if !privilege::is_root() {
        return skipped("only root can try history_dir");
    }
    let (outbox, path) = (
        share::outbox(),
        text::shell_word(&directory.to_string_lossy()),
    );
    let waiting = files::names(&outbox)?;
    let is_late = |name: &&String| {
        let age = outbox
            .join(name)
            .metadata()
            .and_then(|found| found.modified());
        age.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > LATE))
    };
    match (
        why_unwritable(directory)?,
        waiting.iter().filter(is_late).count(),
    ) {
        (Some(cause), _) => fault(
            format!("{cause}; the lines wait in {}", outbox.display()),
            format!(
                "mount the share, see that it has room, and mkdir {path}; if it squashes root, chown nobody {path} on its server"
            ),
        ),
        (None, 0) => fine(format!("it also goes to {path}")),
        (None, count) => advice(
            format!("{count} lines for history_dir have waited for over five minutes"),
            "see why in journalctl -t cpusetctl; cpusetctl health sends them now",
        ),
    }
}

/// Writes to the share from a child process, since the share can hang.
fn why_unwritable(directory: &Path) -> Result<Option<String>> {
    let probe = directory
        .join(share::ALL)
        .join(format!(".probe-{}", process::uptime()));
    let (mut reader, writer) = io::pipe()?;
    let child = Background::start(Some(writer.as_fd()), || {
        let tried = share::prepare(directory)
            .and_then(|()| files::replace(&probe, b"\n"))
            .and_then(|()| files::remove(&probe));
        if let Err(error) = tried {
            let _ = writeln!(io::stdout(), "{error:#}");
        }
    })?;
    drop(writer);
    if !child.wait(Deadline::after(PATIENCE)) {
        return Ok(Some(format!("{} doesn't answer", directory.display())));
    }
    let mut cause = String::new();
    reader.read_to_string(&mut cause)?;
    Ok(Some(cause.trim().to_owned()).filter(|cause| !cause.is_empty()))
}
