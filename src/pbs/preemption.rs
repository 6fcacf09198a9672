//! Finds out whether an OpenPBS scheduler starts jobs in the memory of jobs that it has suspended.

use anyhow::Result;

use crate::Server;

impl Server {
    /// Whether the scheduler preempts by suspending, and then counts the suspended job's memory as
    /// free. That job's pages stay where they are unless they can be swapped out.
    pub fn lends_memory_of_suspended_jobs(&self) -> Result<bool> {
        let attributes = self.attributes()?;
        let released = attributes.get("restrict_res_to_release_on_suspend");
        let releases_memory =
            released.is_empty() || released.split(',').any(|it| it.trim() == "mem");
        let queues = self.run("qstat", &["-Q", "-f"])?.output;
        Ok(releases_memory && suspends(&self.qmgr("list sched", None)?, &queues))
    }
}

/// By default a scheduler suspends, but only for the jobs of an express queue. That is a queue whose
/// priority is at least `preempt_queue_prio`, and most sites have none.
fn suspends(schedulers: &str, queues: &str) -> bool {
    let highest = |text, name| {
        values(text, name)
            .filter_map(|it| it.parse::<i32>().ok())
            .max()
    };
    let has_express_queue =
        highest(queues, "Priority") >= highest(schedulers, "preempt_queue_prio").or(Some(150));
    let preempts = |level: &str| match level.trim_matches([' ', '"']) {
        "normal_jobs" => false,
        "express_queue" => has_express_queue,
        _ => true,
    };
    values(schedulers, "preempt_order").any(|order| order.contains('S'))
        && values(schedulers, "preempt_prio").any(|levels| levels.split(',').any(preempts))
}

fn values<'a>(listing: &'a str, name: &'a str) -> impl Iterator<Item = &'a str> {
    let pairs = listing.lines().filter_map(|line| line.split_once(" = "));
    pairs
        .filter(move |(key, _)| key.trim() == name)
        .map(|(_, value)| value.trim())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_scheduler_suspends_only_if_some_job_can_outrank_another() {
        for (order, levels, priority, expected) in [
            ("SCR", "express_queue, normal_jobs", 100, false),
            ("SCR", "express_queue, normal_jobs", 150, true),
            ("R", "express_queue, normal_jobs", 150, false),
            ("R 80 S", "normal_jobs, fairshare", 0, true),
        ] {
            let schedulers = format!(
                "Sched default\n    preempt_queue_prio = 150\n    preempt_prio = {levels}\n    preempt_order = {order}\n"
            );
            let queues =
                format!("Queue: a\n    Priority = {priority}\nQueue: b\n    Priority = -5\n");
            assert_eq!(
                super::suspends(&schedulers, &queues),
                expected,
                "{order} {levels} {priority}"
            );
        }
    }
}
