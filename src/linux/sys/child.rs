//! Runs another program, such as `qstat`, and kills it if it runs past a deadline.

use std::{
    io::{self, BufRead, BufReader, Read},
    os::fd::AsFd,
    process::{Child, ChildStderr, ChildStdout, Command, ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::Deadline;
use crate::problem::ErrorKind;

const MAX_TEXT_BYTES: u64 = 1 << 20;
const MAX_MESSAGE_BYTES: usize = 4096;

pub struct Finished<T> {
    /// The exit status, or `None` if a signal killed the program.
    pub status: Option<i32>,
    pub output: T,
    /// The last two lines of the program's standard error. PBS's clients print the cause of a
    /// failure and their status there.
    pub message: String,
}

/// Runs the program and returns the first MiB of its output.
pub fn run(command: &mut Command, deadline: Deadline) -> Result<Finished<String>> {
    stream(command, deadline, |output| {
        let mut bytes = Vec::new();
        // Reading fails only at the deadline, and `stream` reports that.
        let _ = output.take(MAX_TEXT_BYTES).read_to_end(&mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    })
}

/// Runs the program, and lets `consume` read its output while it runs. The output is raw bytes, and
/// need not be valid UTF-8.
pub fn stream<T>(
    command: &mut Command,
    deadline: Deadline,
    consume: impl FnOnce(&mut dyn BufRead) -> T,
) -> Result<Finished<T>> {
    let name = command.get_program().to_string_lossy().into_owned();
    let allowed = deadline.left();
    let spawned = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn();
    let mut child = spawned.with_context(|| format!("can't run {name}"))?;
    let (stdout, stderr) = child
        .stdout
        .take()
        .zip(child.stderr.take())
        .context("no pipes")?;
    let mut pipes = Pipes {
        stdout,
        stderr: Some(stderr),
        message: Vec::new(),
        deadline,
    };
    let mut stdout = BufReader::new(&mut pipes);
    let output = consume(&mut stdout);
    let drained = io::copy(&mut stdout, &mut io::sink());
    drop(stdout);
    let Some(status) = drained
        .ok()
        .and_then(|_| wait(&mut child, deadline, &mut pipes))
    else {
        // Wait only briefly after the kill, because a child that is stuck in the kernel doesn't
        // die.
        let _ = child.kill();
        wait(
            &mut child,
            Deadline::after(Duration::from_millis(100)),
            &mut pipes,
        );
        let cause = format!("{name} didn't finish within {:.1} s", allowed.as_secs_f64());
        return Err(ErrorKind::Transient.error(
            cause,
            "see that the service that it talks to is up, or raise client_timeout",
        ));
    };
    let message = String::from_utf8_lossy(&pipes.message);
    let lines: Vec<_> = message
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty())
        .collect();
    let message = lines[lines.len().saturating_sub(2)..].join("; ");
    Ok(Finished {
        status: status.code(),
        output,
        message,
    })
}

/// Waits for the program to exit. Returns `None` if the deadline passes first.
fn wait(child: &mut Child, deadline: Deadline, pipes: &mut Pipes) -> Option<ExitStatus> {
    let deadline = Deadline::after(deadline.left());
    loop {
        let status = child.try_wait().ok()?;
        // Read what is there, but don't wait for the pipe to close. The program may have started a
        // child that keeps the pipe open.
        while pipes.take_message() && !deadline.has_passed() {}
        if status.is_some() || !deadline.pause() {
            return status;
        }
    }
}

/// Reads a program's standard output until a deadline. It also empties standard error, because a
/// full pipe would block the program.
struct Pipes {
    stdout: ChildStdout,
    /// `None` once the program has closed its standard error.
    stderr: Option<ChildStderr>,
    /// The last bytes that came through standard error.
    message: Vec<u8>,
    deadline: Deadline,
}

impl Pipes {
    /// Reads from standard error without waiting, and returns whether there was anything to read.
    fn take_message(&mut self) -> bool {
        let Some(stderr) = &mut self.stderr else {
            return false;
        };
        if poll(
            &mut [PollFd::new(stderr.as_fd(), PollFlags::POLLIN)],
            PollTimeout::ZERO,
        ) != Ok(1)
        {
            return false;
        }
        let mut buffer = [0; MAX_MESSAGE_BYTES];
        let size = stderr.read(&mut buffer).unwrap_or(0);
        self.message.extend(&buffer[..size]);
        self.message
            .drain(..self.message.len().saturating_sub(MAX_MESSAGE_BYTES));
        self.stderr.take_if(|_| size == 0).is_none()
    }
}

impl Read for Pipes {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.deadline.has_passed() {
            let open = [self.stdout.as_fd()]
                .into_iter()
                .chain(self.stderr.as_ref().map(AsFd::as_fd));
            let mut pipes: Vec<_> = open
                .map(|pipe| PollFd::new(pipe, PollFlags::POLLIN))
                .collect();
            poll(
                &mut pipes,
                PollTimeout::try_from(self.deadline.left()).unwrap_or(PollTimeout::MAX),
            )?;
            if pipes[0].any() == Some(true) {
                return self.stdout.read(buffer);
            }
            self.take_message();
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, milliseconds: u64) -> Result<Finished<String>> {
        run(
            Command::new("sh").args(["-c", script]),
            Deadline::after(Duration::from_millis(milliseconds)),
        )
    }

    #[test]
    fn status_output_and_message_come_back() {
        let finished = shell(
            "echo out; echo first >&2; echo cause >&2; echo last >&2; exit 153",
            60_000,
        )
        .unwrap();
        assert_eq!(
            (
                finished.status,
                finished.output.as_str(),
                finished.message.as_str()
            ),
            (Some(153), "out\n", "cause; last")
        );
    }

    #[test]
    fn a_flood_on_standard_error_blocks_nothing() {
        for script in [
            "seq 50000 >&2; echo out",
            "echo out; exec >&-; seq 50000 >&2",
        ] {
            let finished = shell(script, 60_000).unwrap();
            assert_eq!(
                (finished.output.as_str(), finished.message.as_str()),
                ("out\n", "49999; 50000")
            );
        }
    }

    #[test]
    fn a_program_that_hangs_or_never_stops_talking_is_a_passing_fault() {
        for script in [
            "exec sleep 600",
            "exec sleep 600 >&-",
            "exec yes",
            "exec yes >&2",
        ] {
            assert_eq!(
                ErrorKind::of(&shell(script, 50).err().unwrap()),
                ErrorKind::Transient,
                "{script}"
            );
        }
    }
}
