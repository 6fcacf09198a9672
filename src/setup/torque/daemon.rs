//! Talks to a running Torque mom, and has it read its config again without harm.
//!
//! From 5.0.3 and 5.1.2 on, SIGHUP resets every setting of the mom, even the settings that only get
//! a value at start-up. For example, the mom loses its copy command, and then delivers no job's
//! output.
//!
//! So for the length of a reload, we replace the config by a copy with extra lines that pin the
//! mom's present values. The pins must not stay in the config, because nodes can share a config, or
//! the config can go into an image.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result};
use cpusetctl_linux::{
    problem::ErrorKind,
    sys::{
        Deadline, files,
        process::{self, Identity, Process},
    },
    text,
};
use cpusetctl_moms::{PbsMom, programs::quoted, torque::wiring::RESTART};
use cpusetctl_pbs::{MomHome, momctl::NO_SUCH_RESOURCE};
use nix::{
    sched::{CloneFlags, setns},
    sys::signal::{Signal, kill},
    unistd::{Pid, gethostname},
};

use super::{KEPT_CONFIG, mom_config, support};

/// The mom's settings that `momctl` can both show and change. They have the same names in the
/// config.
const LIVE_SETTINGS: [&str; 10] = [
    "rcpcmd",
    "status_update_time",
    "check_poll_time",
    "jobstartblocktime",
    "loglevel",
    "down_on_error",
    "enablemomrestart",
    "cuda_visible_devices",
    "memory_pressure_threshold",
    "memory_pressure_duration",
];
/// The usual paths of `xauth`. The mom doesn't tell which path it was built with.
const XAUTH_PATHS: [&str; 3] = [
    "/usr/bin/xauth",
    "/usr/X11R6/bin/xauth",
    "/usr/local/bin/xauth",
];
/// pbs_mom's options that take a value.
const OPTIONS_WITH_VALUE: &str = "aAcCdHlLMRsS";
const WHILE_STOPPED: &str = "stop pbs_mom, run this again, and start it with -p, which keeps its jobs (under systemd, first mend any fault that doctor finds in its unit)";

/// Lines for the config, with which a reload leaves the mom's other settings as they are.
pub struct Pins {
    /// The values that the mom gets at start-up. They go before the site's lines, which may overrule
    /// them.
    start_up: String,
    /// The values that the mom has now. They go after the site's lines.
    live: String,
}

pub struct Daemon<'a> {
    mom: &'a dyn PbsMom,
    pub identity: Identity,
    host: String,
    port: Option<u16>,
    version: String,
}

impl<'a> Daemon<'a> {
    /// Finds the mom's running daemons. Fails if a daemon can't be reloaded safely.
    pub fn running(mom: &'a dyn PbsMom) -> Result<Vec<Self>> {
        mom.home()
            .running_daemons()
            .filter_map(Process::find)
            .map(|found| Self::reach(mom, found.identity()))
            .collect()
    }

    /// Finds the host name and the port at which `momctl` reaches the daemon.
    fn reach(mom: &'a dyn PbsMom, identity: Identity) -> Result<Self> {
        let arguments = process::arguments(identity.pid);
        option(&arguments, 'c').map_or(Ok(()), |file| {
            check_is_linked(mom.home(), &mom.home().private().join(file))
        })?;
        // A second mom on a host has its service port in the name of its lock file, as in
        // `mom30001.lock`. `momctl` needs the manager's port, which is the next number.
        let from_lock = || {
            let names = files::names(&mom.home().private()).ok()?;
            names.iter().find_map(|name| {
                name.strip_prefix("mom")?
                    .strip_suffix(".lock")?
                    .parse::<u16>()
                    .ok()?
                    .checked_add(1)
            })
        };
        let port = option(&arguments, 'R')
            .and_then(|port| port.parse().ok())
            .or_else(from_lock);
        let mut daemon = Self {
            mom,
            identity,
            host: String::new(),
            port,
            version: String::new(),
        };
        let mut cause = String::new();
        for host in [host_name_of(identity.pid)?, "localhost".to_owned()] {
            daemon.host = host;
            match daemon.setting("version") {
                Ok(version) => {
                    return Ok(Self {
                        version: version.unwrap_or_default(),
                        ..daemon
                    });
                }
                Err(error) => cause = text::cause(&error),
            }
        }
        Err(ErrorKind::Node.error(
            format!("pbs_mom runs, but can't be asked for the settings that a reload would reset: {cause}"),
            format!("mend momctl -q version on this node; or {WHILE_STOPPED}"),
        ))
    }

    /// Asks the mom for one of its settings or resources. Returns `None` if the mom doesn't know
    /// the name.
    fn setting(&self, name: &str) -> Result<Option<String>> {
        let said = self.momctl(&["-q", name])?;
        let (_, value) = said
            .split_once(&format!("'{name}="))
            .with_context(|| format!("momctl said: {:.200}", said.trim()))?;
        let value = value
            .rsplit_once('\'')
            .map_or(value, |(value, _)| value)
            .trim();
        Ok((!value.starts_with(NO_SUCH_RESOURCE)).then(|| value.to_owned()))
    }

    fn momctl(&self, arguments: &[&str]) -> Result<String> {
        let server = self
            .mom
            .server(Deadline::after(self.mom.settings().client_timeout));
        server.momctl(&self.host, self.port, arguments)
    }

    /// Fails if the mom has lost its copy command, as it does at any plain SIGHUP.
    pub fn check_delivers_output(&self) -> Result<()> {
        if self
            .setting("rcpcmd")?
            .is_none_or(|command| !command.is_empty())
        {
            return Ok(());
        }
        Err(ErrorKind::Node.error(
            "a SIGHUP has emptied the mom's copy command, so it delivers no output that $usecp doesn't cover",
            format!(
                "{RESTART}; the output that it kept is in {}",
                self.mom.home().path.join("undelivered").display()
            ),
        ))
    }

    /// The `$prologalarm` that is in force, in seconds. The mom shows it only if there is a
    /// prologue or an epilogue.
    pub fn prologue_alarm(&self) -> Option<u64> {
        let diagnosis = self.momctl(&["-d", "1"]).ok()?;
        let mut lines = diagnosis.lines().filter(|line| line.starts_with("Prolog"));
        let (_, time) = lines.find_map(|line| line.split_once("Alarm Time:"))?;
        time.split_whitespace().next()?.parse().ok()
    }

    pub fn has_our_config(&self) -> bool {
        self.setting("cpusets").is_ok_and(|report| report.is_some())
    }

    pub fn check_version(&self) -> Result<()> {
        support::check_version(&self.version)
    }

    /// Whether the mom goes on calling a `$job_starter` that has left its config.
    pub fn keeps_its_starter(&self) -> bool {
        keeps_its_starter(&self.version)
    }

    /// Asks the mom for the values that a reload has to keep.
    pub fn pins(&self) -> Result<Pins> {
        let diagnosis = self.momctl(&["-d", "0"])?;
        let host = diagnosis.lines().find_map(|line| {
            Some(
                line.strip_prefix("Host: ")?
                    .split_once('/')?
                    .1
                    .split(' ')
                    .next()?
                    .to_owned(),
            )
        });
        let mut live = String::new();
        for (name, value) in LIVE_SETTINGS
            .map(|name| (name, self.setting(name)))
            .into_iter()
            .chain([("mom_host", Ok(host))])
        {
            let Some(line) = value?
                .filter(|value| !value.is_empty())
                .map(|value| format!("${name} {value}"))
            else {
                continue;
            };
            if line.len() > mom_config::MAX_LINE || line.contains(['#', '\n']) {
                return Err(ErrorKind::Node.error(
                    format!("a reload would lose this, which no config can hold: {line}"),
                    WHILE_STOPPED,
                ));
            }
            live += &format!("{line}\n");
        }
        Ok(Pins {
            start_up: start_up_values(&self.version),
            live,
        })
    }

    /// Has the mom read its config again, and waits until the mom goes by it. `is_wired` says
    /// whether the config now has our lines.
    pub fn reload(&self, pins: &Pins, is_wired: bool) -> Result<()> {
        let (config, kept) = paths(self.mom.home());
        let own = files::optional(fs::read(&config), "read", &config)?;
        let copy = [
            pins.start_up.as_bytes(),
            own.as_deref().unwrap_or_default(),
            b"\n",
            pins.live.as_bytes(),
        ]
        .concat();
        // A hard link keeps the site's very file, or its symbolic link, with its owner and its
        // security labels.
        own.iter()
            .try_for_each(|_| fs::hard_link(&config, &kept))
            .with_context(|| format!("can't create {}", kept.display()))?;
        let reloaded = files::replace(&config, &copy).and_then(|()| self.signal_and_wait(is_wired));
        if own.is_some() {
            finish_reload(self.mom.home())
        } else {
            files::remove(&config)
        }
        .and(reloaded)
    }

    fn signal_and_wait(&self, is_wired: bool) -> Result<()> {
        let pid = self.identity.pid;
        anyhow::ensure!(
            self.identity.is_alive(),
            "pbs_mom ({pid}) has exited meanwhile"
        );
        kill(Pid::from_raw(pid), Signal::SIGHUP)
            .with_context(|| format!("can't send SIGHUP to pbs_mom ({pid})"))?;
        // The mom reloads at the top of its main loop, and answers `momctl` further down. So the
        // first answer can come from the round in which the signal arrived, and we wait for three
        // answers.
        let (deadline, mut answers) = (self.mom.settings().start_deadline(), 0);
        while answers < 3 {
            answers += usize::from(
                self.setting("cpusets")
                    .is_ok_and(|report| report.is_some() == is_wired),
            );
            if answers == 0 && !deadline.pause() || deadline.has_passed() {
                return Err(ErrorKind::Node.error(
                    "pbs_mom hasn't taken up its new config",
                    format!("see its log, and {RESTART}"),
                ));
            }
        }
        Ok(())
    }
}

/// Puts the site's config back, if a reload has left a copy in its place.
pub fn finish_reload(mom: &MomHome) -> Result<()> {
    let (config, kept) = paths(mom);
    files::optional(fs::rename(&kept, &config), "restore", &config)?;
    // If both are names of the same file, `rename` does nothing and leaves the second name behind.
    files::remove(&kept)
}

/// Returns the host name that the process sees. A second mom on a kernel can have a UTS namespace
/// of its own. We enter that namespace in a separate thread, so that this program keeps its own
/// host name.
fn host_name_of(pid: process::Pid) -> Result<String> {
    let ask = move || {
        let _ = File::open(format!("/proc/{pid}/ns/uts"))
            .map(|names| setns(names, CloneFlags::CLONE_NEWUTS));
        gethostname()
    };
    Ok(thread::spawn(ask)
        .join()
        .ok()
        .context("a thread has panicked")??
        .to_string_lossy()
        .into_owned())
}

fn paths(mom: &MomHome) -> (PathBuf, PathBuf) {
    (
        mom.private().join("config"),
        mom.private().join(KEPT_CONFIG),
    )
}

/// Checks that `file`, which the mom was given with `-c`, is the same file as `mom_priv/config`. A
/// reload always reads `mom_priv/config`, but a restart reads `file`.
fn check_is_linked(mom: &MomHome, file: &Path) -> Result<()> {
    let (config, _) = paths(mom);
    if fs::canonicalize(file)
        .ok()
        .is_some_and(|file| fs::canonicalize(&config).ok() == Some(file))
    {
        return Ok(());
    }
    Err(ErrorKind::Node.error(
        format!(
            "pbs_mom was started with -c {}, but would reload {}",
            file.display(),
            config.display()
        ),
        format!("ln -sfb {} {}", quoted(file), quoted(&config)),
    ))
}

/// Finds an option's value as `getopt` would: `-c FILE`, `-cFILE` or `-pc FILE`.
fn option(arguments: &[String], wanted: char) -> Option<&str> {
    let (mut words, mut found) = (arguments.iter().skip(1), None);
    while let Some(word) = words.next() {
        let letters = word
            .strip_prefix('-')
            .filter(|letters| !letters.starts_with('-'))
            .unwrap_or("");
        let Some((at, letter)) = letters
            .char_indices()
            .find(|(_, letter)| OPTIONS_WITH_VALUE.contains(*letter))
        else {
            continue;
        };
        let value = Some(&letters[at + 1..])
            .filter(|rest| !rest.is_empty())
            .or_else(|| words.next().map(String::as_str));
        found = if letter == wanted { value } else { found };
    }
    found
}

/// Returns lines for the settings that a reload resets and that `momctl` can't show.
fn start_up_values(version: &str) -> String {
    // An old mom resets nothing at a reload. It must not get `$thread_unlink_calls` either, because
    // a reload doesn't start the threads that would then remove its jobs' files.
    if keeps_its_starter(version) {
        return String::new();
    }
    let xauth = XAUTH_PATHS.iter().find(|path| Path::new(path).exists());
    let mut lines = "$thread_unlink_calls true\n".to_owned();
    lines.extend(xauth.map(|path| format!("$xauthpath {path}\n")));
    lines
}

fn keeps_its_starter(version: &str) -> bool {
    matches!(
        support::numbers(version)[..],
        [..=4, ..] | [5, 0, ..=2, ..] | [5, 1, ..=1, ..]
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_option_is_found_however_it_is_spelt() {
        for (line, expected) in [
            ("-p -c /a", Some("/a")),
            ("-c/a", Some("/a")),
            ("-pc /a", Some("/a")),
            ("-A -c -d/c", None),
        ] {
            let arguments: Vec<_> = ["pbs_mom"]
                .into_iter()
                .chain(line.split(' '))
                .map(str::to_owned)
                .collect();
            assert_eq!(option(&arguments, 'c'), expected, "{line}");
        }
    }

    #[test]
    fn a_mom_that_resets_nothing_is_given_no_start_up_values() {
        assert_eq!(start_up_values("4.2.10"), "");
        assert!(start_up_values("6.1.3").contains("$thread_unlink_calls true"));
    }

    #[test]
    fn only_old_versions_keep_their_starter() {
        assert!(
            ["2.5.13", "4.2.10", "5.0.2", "5.1.1.2"]
                .into_iter()
                .all(keeps_its_starter)
        );
        assert!(
            !["5.0.3", "5.1.2", "6.0.2", "6.1.3.h5", "master", ""]
                .into_iter()
                .any(keeps_its_starter)
        );
    }
}
