//! The server's answers, for tests here and in the crates above.

use cpusetctl_node::testing::{HOST, id, set};
use cpusetctl_pbs::{Answer, Job, ServerNode, test_job};

/// `slots` are on this node, unless they name their host.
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

/// What `pbsnodes` says of a node that runs those jobs.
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
