//! Keeps the node's report within what a mom can send to the server without harm to itself.
//!
//! The config line `varattr !COMMAND` makes the mom send the command's output as a field of its
//! status. The mom doesn't check that field's length. (The directive `$varattr` is no alternative,
//! since its buffer holds only 9 kB, and is not checked either.)

use std::fs;

use cpusetctl_linux::sys::files;
use cpusetctl_pbs::{MomHome, report};

/// From `$loglevel` 7 on, a mom copies each field into a log buffer of 16,384 bytes.
const LIMIT: usize = 16_000;
/// Before 4.5, a mom builds its whole status, with its list of jobs, in a buffer of that size.
const LIMIT_BEFORE_4_5: usize = 1_023;

/// The report's `line` as the field `varattr`.
pub fn varattr(mom: &MomHome, line: &str) -> String {
    let field = report::to_varattr(line, LIMIT);
    if field.len() > LIMIT_BEFORE_4_5 && is_before_4_5(mom) {
        return report::to_varattr(line, LIMIT_BEFORE_4_5);
    }
    field
}

/// The mom can't be asked for its version while it waits for us. But its job files are binary before
/// 4.5, and XML from then on.
fn is_before_4_5(mom: &MomHome) -> bool {
    let directory = mom.jobs_directory();
    let names = files::names(&directory).unwrap_or_default();
    let job_files = names.iter().filter(|name| name.ends_with(".JB"));
    let mut contents = job_files.filter_map(|name| fs::read(directory.join(name)).ok());
    let first_byte = contents.find_map(|content| content.first().copied());
    first_byte.is_some_and(|byte| byte != b'<')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_is_cut_where_it_would_overflow_the_moms_buffer() {
        let home = temp_dir::TempDir::new().unwrap();
        let mom = MomHome::at(home.path().to_owned());
        fs::create_dir_all(mom.jobs_directory()).unwrap();
        fs::write(mom.jobs_directory().join("1.s.JB"), "").unwrap();
        for (job_file, line, sent) in [
            (&b"<?xml"[..], 12_000, 12_008),
            (b"<?xml", 20_000, 16_000),
            (b"\0\x03\x02\0", 12_000, 1_023),
        ] {
            fs::write(mom.jobs_directory().join("2.s.JB"), job_file).unwrap();
            assert_eq!(varattr(&mom, &"1".repeat(line)).len(), sent);
        }
    }
}
