//! Checks that the cpusetctl which sshd's PAM lines call exists. A wrong path can lock every user
//! out. Also checks that SELinux lets `adopt` find a user's jobs.

use std::{fs, io, path::Path, process::Command, time::Duration};

use anyhow::Result;
use cpusetctl_linux::{
    sys::{Deadline, child, files},
    ticket::STORE,
};
use cpusetctl_moms::programs::{Programs, quoted};

use super::{Verdict, fault, fine, skipped};

const PAM: &str = "/etc/pam.d/sshd";
/// The type that our SELinux module gives to the store.
const STORE_TYPE: &str = "cpusetctl_runtime_t";
/// The module's path below the installation's prefix.
const MODULE: &str = "share/selinux/packages/cpusetctl.cil";
const TIME_FOR_STAT: Duration = Duration::from_secs(5);

pub fn check() -> Result<Verdict> {
    let Ok(text) = files::read(Path::new(PAM)) else {
        return skipped(format!("only root can read {PAM}"));
    };
    let text = text.unwrap_or_default();
    let programs: Vec<_> = called_programs(&text).collect();
    match programs
        .iter()
        .find(|program| !Path::new(program).is_file())
    {
        Some(missing) => fault(
            format!("{PAM} calls {missing}, which is not there"),
            format!("put {} in its place", Programs::find()?.main.display()),
        ),
        None if programs.is_empty() => fine(format!(
            "{PAM} has no line that calls adopt, so ssh logins are in no job"
        )),
        None if calls_in_account_stage(&text) && selinux_enforces() => check_selinux(),
        None => fine(format!("{PAM} calls adopt")),
    }
}

/// Only the account stage runs in sshd's SELinux domain. The session stage runs in the user's.
fn calls_in_account_stage(pam: &str) -> bool {
    pam.lines()
        .filter(|line| {
            line.trim_start_matches([' ', '\t', '-'])
                .starts_with("account")
        })
        .any(|line| called_programs(line).next().is_some())
}

fn selinux_enforces() -> bool {
    fs::read("/sys/fs/selinux/enforce").is_ok_and(|value| value.starts_with(b"1"))
}

fn check_selinux() -> Result<Verdict> {
    let harm = "SELinux keeps adopt from refusing users who have no job";
    let relabel = format!("restorecon -Ri {STORE}");
    // The kernel answers EINVAL for a context that its policy doesn't know.
    let context = format!("system_u:object_r:{STORE_TYPE}:s0");
    match fs::write("/sys/fs/selinux/context", context) {
        Ok(()) => {}
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
            let main = Programs::find()?.main;
            let prefix = main.ancestors().nth(2).unwrap_or(Path::new("/"));
            return fault(
                format!("{harm}, since cpusetctl's module isn't loaded"),
                format!("semodule -i {} && {relabel}", quoted(&prefix.join(MODULE))),
            );
        }
        Err(error) => return skipped(format!("can't ask SELinux for its policy: {error}")),
    }
    let label = child::run(
        Command::new("stat").args(["--format=%C", STORE]),
        Deadline::after(TIME_FOR_STAT),
    )?;
    // A store that doesn't exist yet gets the right label when it is made.
    if label.status == Some(0) && !label.output.contains(STORE_TYPE) {
        return fault(
            format!("{harm}, since {STORE} has the wrong label"),
            relabel,
        );
    }
    fine(format!("{PAM} calls adopt, and SELinux has its module"))
}

fn called_programs(pam: &str) -> impl Iterator<Item = &str> {
    let lines = pam
        .lines()
        .filter_map(|line| line.split('#').next())
        .filter(|line| line.contains("pam_exec"));
    lines
        .flat_map(str::split_whitespace)
        .filter(|word| word.starts_with('/') && word.ends_with("/cpusetctl"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_program_of_a_line_that_is_in_force_counts() {
        let pam = "#session optional pam_exec.so /old/cpusetctl adopt\r\n\
                   session\toptional  pam_exec.so log=/var/log/cpusetctl /opt/cpusetctl adopt\r\n\
                   session optional pam_exec.so /usr/bin/other\n";
        assert_eq!(
            super::called_programs(pam).collect::<Vec<_>>(),
            ["/opt/cpusetctl"]
        );
    }

    #[test]
    fn only_our_own_account_line_needs_the_selinux_module() {
        for (pam, expected) in [
            ("account required pam_exec.so /bin/cpusetctl adopt", true),
            (" -account required pam_exec.so /bin/cpusetctl adopt", true),
            ("#account required pam_exec.so /bin/cpusetctl adopt", false),
            ("session optional pam_exec.so /bin/cpusetctl adopt", false),
            ("account required pam_exec.so /bin/other", false),
        ] {
            assert_eq!(super::calls_in_account_stage(pam), expected, "{pam}");
        }
    }
}
