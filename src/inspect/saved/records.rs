//! Turns a saved record's attributes into a job or a node. This adds what the readers of live
//! answers don't need: the forms that only people ask for, and repairs of what pasting has done.

use anyhow::{Context, Result};
use cpusetctl_pbs::{
    Attributes, ExecHost, Flavor, Job, JobId, ServerNode,
    comment::{self, Entry},
    job_items,
};

use super::Kind;

/// The attributes of OpenPBS's summary of nodes, `pbsnodes -S`. "f/t" stands for free and total.
const OF_SUMMARY: [&str; 3] = ["State", "ncpus f/t", "ngpus f/t"];

/// Whether a reader should keep the attribute of that name.
pub fn wants(kind: Kind, attribute: &str) -> bool {
    kind.wants(attribute) || kind == Kind::Node && OF_SUMMARY.contains(&attribute)
}

/// Whether the record comes from `pbsnodes -S` without `-j`, which tells nothing about jobs.
pub fn is_summary_without_jobs(node: &Attributes) -> bool {
    node.has("State") && !node.has("ncpus f/t")
}

pub fn node(attributes: Attributes) -> Result<ServerNode> {
    if attributes.has("State") {
        let (attributes, has_unnamed_jobs) = from_summary(&attributes)?;
        let node = ServerNode::from_attributes(attributes, Flavor::OpenPbs)?;
        return Ok(ServerNode {
            has_unnamed_jobs,
            ..node
        });
    }
    // grep may have left only the list of jobs. OpenPBS writes `1.head/0` there, and Torque
    // writes `0/1.head`.
    let before_slash = attributes.get("jobs").split('/').next().unwrap_or("");
    let flavor = match ServerNode::is_of_openpbs(&attributes) || before_slash.contains('.') {
        true => Flavor::OpenPbs,
        false => Flavor::Torque,
    };
    ServerNode::from_attributes(attributes, flavor)
}

/// Rewrites a record of `pbsnodes -Sj` with the attributes of plain `pbsnodes`. Also returns whether
/// a job was left out because its id is garbled. That client joins the ids in the same buffer that
/// it reads them from, which can garble any id but the first.
fn from_summary(summary: &Attributes) -> Result<(Attributes, bool)> {
    let given = |name| {
        Some(summary.get(name))
            .filter(|&text| text != "--")
            .unwrap_or("")
    };
    let ids = job_items(given("jobs"));
    let (sound, garbled): (Vec<_>, Vec<_>) = ids.partition(|id| id.parse::<JobId>().is_ok());
    let mut attributes: Attributes = [
        ("name", given("name")),
        ("state", given("State")),
        ("jobs", &sound.join(",")),
    ]
    .into_iter()
    .collect();
    for resource in ["ncpus", "ngpus"] {
        let text = summary.get(&format!("{resource} f/t"));
        let numbers = text
            .split_once('/')
            .and_then(|(free, all)| free.parse::<i32>().ok().zip(all.parse::<i32>().ok()));
        let (free, all) = numbers.filter(|(free, all)| free <= all).with_context(|| {
            format!(
                "{resource} of {:.80} is cut short: add -L to pbsnodes",
                summary.get("name")
            )
        })?;
        attributes.insert(&format!("resources_available.{resource}"), &all.to_string())?;
        attributes.insert(
            &format!("resources_assigned.{resource}"),
            &all.abs_diff(free).to_string(),
        )?;
    }
    Ok((attributes, !garbled.is_empty()))
}

/// Reads the job's layout again, if its comment was too damaged for `Job::from_attributes`.
pub fn with_mended_layout(mut job: Job) -> Job {
    if let Some(comment) = job.comment.as_deref().filter(|_| job.published.is_empty()) {
        job.published = layout_in(comment, &job.exec_host);
    }
    job
}

/// The layout in a job's comment, wherever the comment has its blanks. Folding and pasting the
/// output of `qstat -f` adds some blanks and loses others. The list is empty if there is no layout.
pub fn layout_in(comment: &str, hosts: &ExecHost) -> Vec<Entry> {
    let ours = comment.split('|').next().unwrap_or("");
    let Some(rest) = ours.trim_start().strip_prefix("cpuset") else {
        return Vec::new();
    };
    let packed: String = rest.split_whitespace().collect();
    // A host's name can contain "memset" too, but the keyword comes right after a CPU's number.
    let follows_number =
        |&(at, _): &(usize, &str)| packed[..at].ends_with(|last: char| last.is_ascii_digit());
    let mended = match packed.match_indices("memset").find(follows_number) {
        Some((at, word)) => format!(
            "cpuset {} memset {}",
            &packed[..at],
            &packed[at + word.len()..]
        ),
        None => format!("cpuset {packed}"),
    };
    comment::read(&mended, hosts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layout_is_read_with_blanks_lost_or_added() {
        let hosts = "tg036/0+tg037/0".parse().unwrap();
        for whole in [
            "cpuset tg036:8-15+tg037:0-3,6 memset tg036:1+tg037:0 | ops",
            "cpuset #1:8-15+#2:0-3,6 memset #1-2:1",
        ] {
            let layout = comment::read(whole, &hosts);
            assert_eq!(layout.len(), 2);
            for pasted in [whole.replace(' ', ""), whole.replace('+', " + ")] {
                assert_eq!(layout_in(&pasted, &hosts), layout, "{pasted}");
            }
        }
    }

    #[test]
    fn a_bare_list_of_jobs_tells_openpbs_from_torque() {
        for (jobs, flavor) in [
            ("1.s/0, 1.s/1, 2.s/2, 1.s/3", Flavor::OpenPbs),
            ("0-1,3/1.s,2/2.s", Flavor::Torque),
        ] {
            let node = node([("name", "n"), ("jobs", jobs)].into_iter().collect()).unwrap();
            let jobs: Vec<_> = node
                .jobs
                .iter()
                .map(|(id, slots)| format!("{id} {slots}"))
                .collect();
            assert_eq!(jobs, ["1.s 0-1,3", "2.s 2"]);
            assert_eq!(node.flavor, flavor);
        }
    }
}
