//! Made-up answers of a server, for the tests of this crate and of the root package.

use cpusetctl_node::testing::{HOST, id, set};
use cpusetctl_pbs::{Answer, Job, ServerNode, test_job};

/// A job as `qstat` would describe it. `slots` is either `0-1` for this node, or a whole
/// `exec_host`.
pub fn described(number: u32, state: &str, slots: &str, comment: &str) -> Job {
    let exec_host = if slots.is_empty() || slots.contains('/') {
        slots.to_owned()
    } else {
        format!("{HOST}/{slots}")
    };
    Job {
        id: id(number),
        ..test_job(&[
            ("job_state", state),
            ("exec_host", &exec_host),
            ("comment", comment),
        ])
    }
}

pub fn found(number: u32, state: &str, slots: &str) -> Answer<Job> {
    Answer::Found(described(number, state, slots, ""))
}

/// What `pbsnodes` would say about a node that runs the jobs with these numbers.
pub fn listing(numbers: &[u32]) -> ServerNode {
    let jobs = numbers
        .iter()
        .map(|&number| (id(number), set("0")))
        .collect();
    ServerNode {
        name: HOST.into(),
        jobs,
        ..ServerNode::default()
    }
}
