//! Each host's line of the history, as it travels to an OpenPBS server with the job. Pure.
//!
//! The lines are in `resources_used.host_usage`, a JSON object with a member for each host. A member
//! leaves out what the job itself tells, so it has no text of the user's.

use std::collections::BTreeMap;

use cpusetctl_node::history::Line;
use serde_json::{Map, Value, json};

use crate::comment;

pub const RESOURCE: &str = "host_usage";
const TOLD_BY_THE_JOB: [&str; 8] = [
    "id",
    "host",
    "user",
    "group",
    "name",
    "queue",
    "request",
    "other_hosts",
];

/// One host's value. The job's first node merges those of all hosts.
pub fn write(run: &Line) -> String {
    let mut fields = json!(run).as_object().cloned().unwrap_or_default();
    fields.retain(|name, value| {
        !(value.is_null() || *value == false || TOLD_BY_THE_JOB.contains(&name.as_str()))
    });
    json!({ run.host.as_str(): fields }).to_string()
}

/// The hosts' lines of the job that the server describes with `job`. A host whose line can't be read
/// is left out, and the server's figures then stand in.
pub fn read(text: &str, job: &Line) -> Vec<Line> {
    let by_host: BTreeMap<String, Map<String, Value>> =
        serde_json::from_str(&comment::plain_json(text)).unwrap_or_default();
    let line = |(host, mut fields): (String, Map<_, _>)| {
        fields.extend([("id".into(), json!(job.id)), ("host".into(), json!(host))]);
        Some(Line {
            user: job.user.clone(),
            group: job.group.clone(),
            name: job.name.clone(),
            queue: job.queue.clone(),
            request: job.request.clone(),
            ..serde_json::from_value(fields.into()).ok()?
        })
    };
    by_host.into_iter().filter_map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_comes_back_whole_and_travels_without_the_users_text() {
        let job = Line {
            id: "7.s".into(),
            name: Some("a 'b'".into()),
            ..Line::default()
        };
        let run = Line {
            host: "n1".into(),
            ended: 5,
            cpus: "0,2".parse().ok(),
            memory_stall_seconds: Some(4.25),
            walltime_is_checked: true,
            ..job.clone()
        };
        let text = write(&run);
        assert!(
            !text.contains(['\'', ' ']) && !text.contains("null"),
            "{text}"
        );
        assert_eq!(
            read(&format!("'{}'", text.replace('"', "\\\"")), &job),
            [run]
        );
        assert_eq!(read(&text[..text.len() - 2], &job), []);
    }
}
