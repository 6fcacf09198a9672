//! The texts that the setuid helper has to read too. It has no standard library, so neither has
//! this file.

pub const STORE: &str = "/run/cpusetctl";
/// The directories in the store.
pub const TICKETS: &str = "ready";
pub const TASK_NOTES: &str = "tasks";

/// A ticket is `UID CGROUP MOUNT`, or `UID` alone for a job whose tasks pass unconfined. The uid is
/// `*` where such a job's owner is unknown.
pub fn fields(ticket: &str) -> (Option<u32>, Option<(&str, &str)>) {
    let mut fields = ticket.splitn(3, ' ');
    let uid = fields.next().and_then(|uid| uid.parse().ok());
    (uid, fields.next().zip(fields.next()))
}

/// From a job's task notes: the hierarchies besides the cpuset's in which v1 has the same cgroup.
pub fn other_mounts(notes: &str) -> impl Iterator<Item = &str> {
    notes.split(' ').filter(|word| word.starts_with('/'))
}

/// Safe as a file name, and never the name of a cgroup's control file.
pub fn is_job_id(text: &str) -> bool {
    text.len() <= 240
        && text.starts_with(|first: char| first.is_ascii_digit())
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._-[]:@".contains(&byte))
}

/// A process's cgroup for a controller, from the text of `/proc/PID/cgroup`: v1's if there is one, else v2's.
pub fn cgroup_of<'a>(membership: &'a str, controller: &str) -> Option<&'a str> {
    let is_its_v1_line = |line: &&str| {
        line.split(':')
            .nth(1)
            .is_some_and(|list| list.split(',').any(|name| name == controller))
    };
    let line = membership
        .lines()
        .find(is_its_v1_line)
        .or(membership.lines().find(|line| line.starts_with("0::")))?;
    line.splitn(3, ':').nth(2)
}
