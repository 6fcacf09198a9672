//! Runs another program, never past a deadline.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, Read},
    os::fd::AsFd,
    process::{Child, Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::Deadline;
use crate::{problem::Blame, text};

const MAX_TEXT_BYTES: u64 = 1 << 20;
const MAX_MESSAGE_BYTES: u64 = 4096;

pub struct Finished<T> {
    /// `None` if a signal ended it.
    pub status: Option<i32>,
    pub output: T,
    /// The last two lines of its standard error, which hold the cause and the status.
    pub message: String,
}

pub fn run(command: &mut Command, deadline: Deadline) -> Result<Finished<String>> {
    stream(command, deadline, |output| {
        let mut text = String::new();
        // `stream` reports a time-out, and decoded text has no other way to fail.
        let _ = output.take(MAX_TEXT_BYTES).read_to_string(&mut text);
        text
    })
}

/// Hands the program's output to `consume` as it comes.
pub fn stream<T>(
    command: &mut Command,
    deadline: Deadline,
    consume: impl FnOnce(&mut dyn BufRead) -> T,
) -> Result<Finished<T>> {
    let name = command.get_program().to_string_lossy().into_owned();
    let allowed = deadline.left();
    let spawned = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = spawned.with_context(|| format!("can't run {name}"))?;
    let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).context("no pipes")?;
    let mut stdout = BufReader::new(text::decode(Timed(stdout, deadline)));
    let output = consume(&mut stdout);
    let drained = io::copy(&mut stdout, &mut io::sink());
    let Some(status) = drained.ok().and_then(|_| wait(&mut child, deadline)) else {
        // It may be unkillable, so it is not waited for long.
        let _ = child.kill();
        wait(&mut child, Deadline::after(Duration::from_millis(100)));
        let cause = format!("{name} didn't finish within {:.1} s", allowed.as_secs_f64());
        return Err(Blame::Passing
            .error(cause, "see that the service that it talks to is up, or raise client_timeout"));
    };
    let mut message = Vec::new();
    // The pipe can outlive the program, in a child of its own.
    let _ = Timed(stderr, Deadline::after(Duration::from_millis(10)))
        .take(MAX_MESSAGE_BYTES)
        .read_to_end(&mut message);
    let message = String::from_utf8_lossy(&message);
    let lines: Vec<_> = message.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let message = lines[lines.len().saturating_sub(2)..].join("; ");
    Ok(Finished { status: status.code(), output, message })
}

fn wait(child: &mut Child, deadline: Deadline) -> Option<std::process::ExitStatus> {
    let deadline = Deadline::after(deadline.left());
    loop {
        match child.try_wait().ok()? {
            None if deadline.pause() => {}
            status => return status,
        }
    }
}

struct Timed<R>(R, Deadline);

impl<R: Read + AsFd> Read for Timed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = PollTimeout::try_from(self.1.left()).unwrap_or(PollTimeout::MAX);
        if self.1.has_passed() || poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], left)? == 0 {
            return Err(ErrorKind::TimedOut.into());
        }
        self.0.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, milliseconds: u64) -> Result<Finished<String>> {
        run(Command::new("sh").args(["-c", script]), Deadline::after(Duration::from_millis(milliseconds)))
    }

    #[test]
    fn status_output_and_message_come_back() {
        let finished =
            shell("echo out; echo first >&2; echo cause >&2; echo last >&2; exit 153", 60_000).unwrap();
        assert_eq!(
            (finished.status, finished.output.as_str(), finished.message.as_str()),
            (Some(153), "out\n", "cause; last")
        );
    }

    #[test]
    fn a_program_that_hangs_or_never_stops_talking_is_a_passing_fault() {
        for script in ["exec sleep 600", "exec sleep 600 >&-", "exec yes"] {
            assert_eq!(Blame::of(&shell(script, 50).err().unwrap()), Blame::Passing, "{script}");
        }
    }
}
