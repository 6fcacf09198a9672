//! Says what a job's exit status means. Pure.
//!
//! Both moms give a script's own status as it is, and 256 plus the signal for a script that a signal
//! has ended. A shell gives 128 plus the signal for its last command. A negative status is the mom's
//! own, and the two moms number those differently.

use cpusetctl_node::history::Ending;
use nix::sys::signal::Signal::{self, *};

use crate::Flavor;

/// `is_at_walltime` says that the job has used all the walltime that it asked for. Maui and Moab then
/// delete it, often before the mom does.
pub fn of_status(status: i32, flavor: Flavor, is_at_walltime: bool) -> Ending {
    match (status, flavor, signal(status)) {
        (0, ..) => Ending::Finished,
        (-10, Flavor::Torque, _) | (-27 | -26, Flavor::OpenPbs, _) => Ending::OutOfMemory,
        (-12 | -11, Flavor::Torque, _) | (-29 | -28, Flavor::OpenPbs, _) => Ending::OutOfTime,
        (-3, ..)
        | (-14 | -13, Flavor::Torque, _)
        | (-20 | -18 | -16 | -15 | -14 | -12 | -11, Flavor::OpenPbs, _) => Ending::Requeued,
        (-19, Flavor::OpenPbs, _) => Ending::Deleted,
        (-25 | -24, Flavor::OpenPbs, _) => Ending::Killed,
        (.., Some(SIGSEGV | SIGBUS | SIGILL | SIGFPE | SIGABRT | SIGTRAP | SIGSYS)) => {
            Ending::Crashed
        }
        (.., Some(SIGXCPU)) => Ending::OutOfTime,
        (.., Some(SIGTERM | SIGKILL)) if is_at_walltime => Ending::OutOfTime,
        // This is what qdel sends to the script first.
        (257.., _, Some(SIGTERM)) => Ending::Deleted,
        (257.., ..) | (.., Some(SIGTERM | SIGKILL)) => Ending::Killed,
        _ => Ending::Failed,
    }
}

/// The ending of a job that the server is known to have deleted. Its script can have caught the
/// signal, and then have exited with any status.
pub fn of_deleted_job(by_status: Option<Ending>) -> Ending {
    let has_met_a_limit =
        |ending: &Ending| matches!(ending, Ending::OutOfTime | Ending::OutOfMemory);
    by_status.filter(has_met_a_limit).unwrap_or(Ending::Deleted)
}

/// Whether a job has used all its walltime. Both times are as PBS spells them, or empty.
pub fn is_at_walltime(used: &str, asked: &str) -> bool {
    let times = crate::parse_duration(used).zip(crate::parse_duration(asked));
    times.is_some_and(|(used, asked)| used >= asked)
}

/// The ending as people say it, such as `crashed (SIGSEGV)`.
pub fn in_words(ending: Ending, status: Option<i32>) -> String {
    let words = match ending {
        Ending::Finished => "finished",
        Ending::Failed => "failed",
        Ending::Crashed => "crashed",
        Ending::Killed => "killed",
        Ending::Deleted => "deleted",
        Ending::OutOfTime => "out of time",
        Ending::OutOfMemory => "out of memory",
        Ending::Requeued => "requeued",
    };
    match (ending, status, status.and_then(signal)) {
        (Ending::Crashed | Ending::Killed, _, Some(signal)) => format!("{words} ({signal})"),
        _ => words.to_owned(),
    }
}

fn signal(status: i32) -> Option<Signal> {
    Signal::try_from(status % 128).ok().filter(|_| status > 128)
}

/// What a host puts into OpenPBS's `diag_messages`, and into Torque's comment.
pub const KILLED_FOR_MEMORY: &str = "killed for memory";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_is_read_as_its_own_mom_means_it() {
        for (status, is_at_walltime, torque, openpbs) in [
            (0, true, "finished", "finished"),
            (7, true, "failed", "failed"),
            (130, false, "failed", "failed"),
            (255, false, "failed", "failed"),
            (139, false, "crashed (SIGSEGV)", "crashed (SIGSEGV)"),
            (262, false, "crashed (SIGABRT)", "crashed (SIGABRT)"),
            (137, false, "killed (SIGKILL)", "killed (SIGKILL)"),
            (271, false, "deleted", "deleted"),
            (271, true, "out of time", "out of time"),
            (-10, false, "out of memory", "failed"),
            (-11, false, "out of time", "requeued"),
            (-29, false, "failed", "out of time"),
        ] {
            let words = [Flavor::Torque, Flavor::OpenPbs]
                .map(|flavor| in_words(of_status(status, flavor, is_at_walltime), Some(status)));
            assert_eq!(words, [torque, openpbs], "{status}");
        }
    }
}
