//! The OOM killer's victims, from the kernel's log. That needs no memory controller.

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
/// No line of the log is longer.
const LINE_BYTES: usize = 8192;

#[derive(Debug, PartialEq)]
pub struct Victim {
    pub pid: Pid,
    pub name: String,
    pub uid: u32,
    /// The bytes that it held, without the files that it had mapped.
    pub resident: Option<u64>,
    /// The kernel leaves it out when it kills often, and for those that die along with a victim.
    pub cause: Option<Cause>,
}

#[derive(Debug, PartialEq)]
pub struct Cause {
    pub shortage: Shortage,
    /// The last part of the cpuset's name, of the process that asked for memory. That need not be
    /// the victim.
    pub askers_cpuset: String,
    /// `None` on a kernel without the memory controller.
    pub victims_memory_cgroup: Option<PathBuf>,
}

#[derive(Debug, PartialEq)]
pub enum Shortage {
    /// The limit of that cgroup was reached.
    Limit(PathBuf),
    /// The memory nodes of the asker's cpuset were full.
    Nodes(String),
    /// The nodes that the asker had bound its memory to, as with `numactl --membind`, were full.
    Policy(String),
    Host,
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
    let VmStat(counters) = files::read_procfs("/proc/vmstat".as_ref()).ok()??;
    u64::try_from(*counters.get("oom_kill")?).ok()
}

/// The last `count` processes that were killed, or as many as the log has, the first first.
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
                    kills.push(parse(victim, cause.take()));
                }
            }
            // Lines that were overwritten meanwhile.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            _ => break,
        }
    }
    let earlier = kills.len().saturating_sub(count as usize);
    kills.into_iter().skip(earlier).flatten().collect()
}

/// From the line before a victim's. The user's text in it comes after all of these fields.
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
        askers_cpuset: between(",cpuset=", ",mems_allowed=")?.into(),
        victims_memory_cgroup: after(",task_memcg=").map(PathBuf::from),
    })
}

/// The name is the user's text, so what follows it is read from the end.
fn parse(text: &str, cause: Option<Cause>) -> Option<Victim> {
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
                    askers_cpuset: "1.s".into(),
                    victims_memory_cgroup: Some("/t/2.s".into()),
                })
            );
        }
    }

    #[test]
    fn a_name_cannot_pass_for_the_figures() {
        let line =
            "7 () UID:0 x) total-vm:9kB, anon-rss:8kB, UID:2001 pgtables:1kB oom_score_adj:999\n";
        assert_eq!(
            parse(line, None),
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
