//! Checks that the cpusetctl which sshd's PAM lines call exists. A wrong path can lock every user
//! out.

use std::path::Path;

use anyhow::Result;
use cpusetctl_linux::sys::files;
use cpusetctl_moms::programs::Programs;

use super::{Verdict, fault, fine, skipped};

const PAM: &str = "/etc/pam.d/sshd";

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
        None if programs.is_empty() => fine(format!("{PAM} has no line that calls adopt")),
        None => fine(format!("{PAM} calls adopt")),
    }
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
}
