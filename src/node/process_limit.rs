//! `max_processes`: the limit on the number of a job's processes and threads. `controllers.rs` gives
//! a job the limit, and `gate.rs` writes it.

use anyhow::Result;
use cpusetctl_linux::{problem::ErrorKind, text};
use cpusetctl_settings::Settings;

use crate::{
    LocalJob, Node,
    cgroup::{Controller, ProcessLimit},
    history::Line,
    parent,
    sys::Deadline,
};

/// Whether the node or any queue has `max_processes`.
pub fn is_set_for_any_queue(settings: &Settings) -> bool {
    settings
        .of_each_queue()
        .any(|it| it.max_processes.is_some())
}

/// Makes the pids controller ready, if the new job is to have a limit. On v2 the first such job
/// enables it. The caller must not hold the lock, since systemd can be slow to answer.
pub(crate) fn prepare(node: &Node, deadline: Deadline) -> Result<()> {
    let (hierarchy, name) = (node.hierarchy()?, &node.settings.cgroup_parent);
    if node.settings.max_processes.is_none()
        || hierarchy.offers(&hierarchy.parent(name), Controller::Pids)?
    {
        return Ok(());
    }
    hierarchy.check_has_pids()?;
    parent::prepare(node, &node.lock(deadline)?, deadline)?;
    let enabled = hierarchy.enable_on_demand(Controller::Pids, name, deadline);
    enabled.map(drop).map_err(|error| {
        ErrorKind::Node.error(
            format!("the pids controller can't be enabled: {}", text::cause(&error)),
            "see that each cgroup above the jobs lists pids in cgroup.subtree_control, or remove max_processes",
        )
    })
}

impl LocalJob {
    /// `None` if we have given the job no limit on its processes.
    pub fn read_process_limit(&self) -> Result<Option<ProcessLimit>> {
        let run = self.record.as_ref().map(|record| &record.run);
        let is_ours = run.is_none_or(|run| run.controllers.contains(&Controller::Pids));
        let Some(cgroup) = self.cgroup.as_ref().filter(|_| is_ours) else {
            return Ok(None);
        };
        // The job's end lowers the kernel's limit to 0, and then only the record has the limit.
        Ok(cgroup.process_limit()?.and_then(|limit| {
            let max = match limit.max {
                0 => run?.max_processes?.into(),
                max => max,
            };
            Some(ProcessLimit { max, ..limit })
        }))
    }
}

/// The line for the owner of a job that has met its limit.
pub fn explain(run: &Line) -> Option<String> {
    let host = &run.host;
    let attempts = match run.refused_processes? {
        0 => return None,
        1 => "1 attempt to start another has".to_owned(),
        count => format!("{count} attempts to start another have"),
    };
    Some(format!(
        "it reached its limit of {} processes and threads on {host}, and {attempts} failed. \
         Start fewer at a time, or ask an admin to raise max_processes",
        run.max_processes?
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_job_that_was_refused_a_process_is_told() {
        let told = |refused_processes| {
            explain(&Line {
                host: "n1".into(),
                max_processes: Some(64),
                refused_processes,
                ..Line::default()
            })
        };
        assert_eq!([told(None), told(Some(0))], [None, None]);
        assert!(
            told(Some(1))
                .unwrap()
                .contains("64 processes and threads on n1, and 1 attempt to")
        );
        assert!(
            told(Some(9))
                .unwrap()
                .contains("9 attempts to start another have failed")
        );
    }

    #[test]
    fn a_queue_can_set_the_limit_or_lift_it() {
        let only_queue = Settings::parse("[queue.short]\nmax_processes = 64").unwrap();
        assert!(is_set_for_any_queue(&only_queue) && only_queue.max_processes.is_none());
        assert!(!is_set_for_any_queue(&Settings::default()));

        let lifted =
            Settings::parse("max_processes = 4_096\n[queue.big]\nmax_processes = 'none'").unwrap();
        let limits = ["big", "other"].map(|queue| lifted.for_queue(queue).max_processes);
        assert_eq!(limits, [None, Some(4096)]);
    }

    #[test]
    fn a_limit_that_no_job_could_live_with_or_the_kernel_would_refuse_is_invalid() {
        for value in ["0", "15", "-1", "4194305", "'100'", "true", "1.5"] {
            assert!(
                Settings::parse(&format!("max_processes = {value}")).is_err(),
                "{value}"
            );
        }
    }
}
