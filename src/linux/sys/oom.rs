//! Finds the processes that the kernel has killed for lack of memory (OOM). They are read from the
//! kernel's log, which works even on a node without the memory controller.

use std::{
    fs::{File, OpenOptions},
    io::{ErrorKind, Read, Seek},
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
    sync::OnceLock,
};

use procfs::VmStat;

use super::{files, process::Pid};

static LOG: OnceLock<Option<File>> = OnceLock::new();
/// No line of the kernel's log is longer than this.
const LINE_BYTES: usize = 8192;

#[derive(Debug, PartialEq)]
pub struct Victim {
    pub pid: Pid,
    pub name: String,
    pub uid: u32,
    /// The bytes of memory that the process held, not counting mapped files.
    pub resident: Option<u64>,
    /// `None` if the log doesn't say. The kernel omits the cause when it kills often, and for
    /// processes that it kills together with another victim.
    pub cause: Option<Cause>,
}

#[derive(Debug, PartialEq)]
pub struct Cause {
    pub shortage: Shortage,
    /// The cpuset of the process whose request for memory led to the kill. That process need not be
    /// the victim. The log has only the last part of the cpuset's path.
    pub requester_cpuset: String,
    /// `None` on a kernel without the memory controller.
    pub victim_memory_cgroup: Option<PathBuf>,
}

#[derive(Debug, PartialEq)]
pub enum Shortage {
    /// This cgroup reached its memory limit.
    Limit(PathBuf),
    /// These memory nodes were full, and the requesting process's cpuset allowed no others.
    Nodes(String),
    /// These memory nodes were full, and the requesting process had bound itself to them, as
    /// `numactl --membind` does.
    Policy(String),
    /// The whole host ran out of memory.
    Host,
}

/// Opens the kernel's log for later use. Call this before capabilities are dropped, because opening
/// the log needs one of them.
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
    let VmStat(counters) = files::read_procfs("/proc/vmstat".as_ref()).ok()??;
    u64::try_from(*counters.get("oom_kill")?).ok()
}

/// The last `count` processes that were killed, oldest first. There are fewer if the log doesn't
/// reach back that far.
pub fn last_victims(count: u64) -> Vec<Victim> {
    let Some(mut log) = LOG.get().and_then(Option::as_ref).filter(|_| count > 0) else {
        return Vec::new();
    };
    let (mut kills, mut cause, mut line) = (Vec::new(), None, [0; LINE_BYTES]);
    let _ = log.rewind();
    loop {
        match log.read(&mut line) {
            Ok(size @ 1..) => {
                let line = String::from_utf8_lossy(&line[..size]);
                let text = line.split_once(';').map_or("", |(_, text)| text);
                if let Some(details) = text.strip_prefix("oom-kill:constraint=") {
                    cause = parse_cause(details);
                } else if let Some((_, victim)) = text.split_once(": Killed process ") {
                    kills.push(parse_victim(victim, cause.take()));
                }
            }
            // The kernel overwrote some lines while we were reading. Go on with the next line.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            _ => break,
        }
    }
    let earlier = kills.len().saturating_sub(count as usize);
    kills.into_iter().skip(earlier).flatten().collect()
}

/// Parses the `oom-kill:` line that comes before a victim's line. Everything from `,task=` on is
/// ignored, because the user chooses the task's name and could make it look like a field.
fn parse_cause(details: &str) -> Option<Cause> {
    let (details, _) = details.split_once(",task=")?;
    let after = |start: &str| Some(details.split_once(start)?.1);
    let between = |start: &str, end: &str| Some(after(start)?.split_once(end)?.0);
    let shortage = match details.split(',').next()? {
        "CONSTRAINT_MEMCG" => Shortage::Limit(between(",oom_memcg=", ",task_memcg=")?.into()),
        "CONSTRAINT_CPUSET" => {
            Shortage::Nodes(after(",mems_allowed=")?.split(",global_oom").next()?.into())
        }
        "CONSTRAINT_MEMORY_POLICY" => Shortage::Policy(between(",nodemask=", ",cpuset=")?.into()),
        "CONSTRAINT_NONE" => Shortage::Host,
        _ => return None,
    };
    Some(Cause {
        shortage,
        requester_cpuset: between(",cpuset=", ",mems_allowed=")?.into(),
        victim_memory_cgroup: after(",task_memcg=").map(PathBuf::from),
    })
}

/// Parses the rest of a `Killed process` line. The user chooses the process's name, so the figures
/// after the name are found from the end of the line.
fn parse_victim(text: &str, cause: Option<Cause>) -> Option<Victim> {
    let (pid, rest) = text.split_once(" (")?;
    let (name, figures) = rest.rsplit_once(") total-vm:")?;
    let field = |name: &str| {
        figures
            .split_whitespace()
            .find_map(|field| field.strip_prefix(name))
    };
    let bytes = |name| Some(field(name)?.split_once("kB")?.0.parse::<u64>().ok()? << 10);
    Some(Victim {
        resident: bytes("anon-rss:").map(|own| own + bytes("shmem-rss:").unwrap_or(0)),
        pid: pid.parse().ok()?,
        name: name.to_owned(),
        uid: field("UID:")?.parse().ok()?,
        cause,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_shortage_is_read() {
        let task = "task_memcg=/t/2.s,task=,oom_memcg=/x,pid=7,uid=1";
        for (details, expected) in [
            (
                "MEMCG,nodemask=(null),cpuset=1.s,mems_allowed=0,oom_memcg=/t",
                Shortage::Limit("/t".into()),
            ),
            (
                "CPUSET,nodemask=(null),cpuset=1.s,mems_allowed=0,2,global_oom",
                Shortage::Nodes("0,2".into()),
            ),
            (
                "MEMORY_POLICY,nodemask=1,cpuset=1.s,mems_allowed=0-1,global_oom",
                Shortage::Policy("1".into()),
            ),
            (
                "NONE,nodemask=(null),cpuset=1.s,mems_allowed=0-1,global_oom",
                Shortage::Host,
            ),
        ] {
            assert_eq!(
                parse_cause(&format!("CONSTRAINT_{details},{task}")),
                Some(Cause {
                    shortage: expected,
                    requester_cpuset: "1.s".into(),
                    victim_memory_cgroup: Some("/t/2.s".into()),
                })
            );
        }
    }

    #[test]
    fn a_name_cannot_pass_for_the_figures() {
        let line =
            "7 () UID:0 x) total-vm:9kB, anon-rss:8kB, UID:2001 pgtables:1kB oom_score_adj:999\n";
        assert_eq!(
            parse_victim(line, None),
            Some(Victim {
                pid: 7,
                name: ") UID:0 x".into(),
                uid: 2001,
                resident: Some(8 << 10),
                cause: None
            })
        );
    }
}
