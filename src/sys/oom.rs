//! The OOM killer's victims, from the kernel's log. That needs no memory controller.

use std::{
    fs::{File, OpenOptions},
    io::{ErrorKind, Read, Seek},
    os::unix::fs::OpenOptionsExt,
    sync::OnceLock,
};

use super::{files, process::Pid};

static LOG: OnceLock<Option<File>> = OnceLock::new();
/// No line of the log is longer.
const LINE_BYTES: usize = 8192;

#[derive(Debug, PartialEq)]
pub struct Victim {
    pub pid: Pid,
    pub name: String,
    pub uid: u32,
    pub oom_score_adj: u16,
}

/// Opening the kernel's log takes a capability that is dropped afterwards.
pub fn open_log() {
    LOG.get_or_init(|| {
        OpenOptions::new()
            .read(true)
            .custom_flags(nix::libc::O_NONBLOCK)
            .open("/dev/kmsg")
            .ok()
    });
}

/// How many processes the kernel has killed for memory since boot.
pub fn kill_count() -> Option<u64> {
    let counters = files::read("/proc/vmstat".as_ref()).ok()??;
    counters
        .lines()
        .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

/// The processes killed since `kill_count` was `before`, newest first.
pub fn victims_since(before: u64) -> Vec<Victim> {
    let count = kill_count().unwrap_or(0).saturating_sub(before) as usize;
    let Some(mut log) = LOG.get().and_then(Option::as_ref).filter(|_| count > 0) else {
        return Vec::new();
    };
    let (mut kills, mut line) = (Vec::new(), [0; LINE_BYTES]);
    let _ = log.rewind();
    loop {
        match log.read(&mut line) {
            Ok(size @ 1..) => {
                let line = String::from_utf8_lossy(&line[..size]);
                kills.extend(
                    line.split_once(": Killed process ")
                        .map(|(_, victim)| parse(victim)),
                );
            }
            // Lines that were overwritten meanwhile.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            _ => return kills.into_iter().rev().take(count).flatten().collect(),
        }
    }
}

/// The name is the user's text, so what follows it is read from the end.
fn parse(text: &str) -> Option<Victim> {
    let (pid, rest) = text.split_once(" (")?;
    let (name, figures) = rest.rsplit_once(") total-vm:")?;
    let field = |name: &str| {
        figures
            .split_whitespace()
            .find_map(|field| field.strip_prefix(name))
    };
    Some(Victim {
        pid: pid.parse().ok()?,
        name: name.to_owned(),
        uid: field("UID:")?.parse().ok()?,
        oom_score_adj: field("oom_score_adj:")?.parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_the_figures() {
        let line =
            "7 () UID:0 x) total-vm:9kB, anon-rss:8kB, UID:2001 pgtables:1kB oom_score_adj:999\n";
        assert_eq!(
            parse(line),
            Some(Victim {
                pid: 7,
                name: ") UID:0 x".into(),
                uid: 2001,
                oom_score_adj: 999
            })
        );
    }
}
