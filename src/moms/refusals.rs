//! Keeps the starts that this node has refused, for its report. `show` on another host finds a
//! refusal's cause there, since the server and the schedulers write over a job's comment.
//!
//! Every user can read a node's report, and a cause can quote the job's request or name its owner.
//! So the whole cause is kept only where users may see each other's jobs anyway.

use std::time::Duration;

use cpusetctl_linux::{
    problem::{self, NodeFault},
    sys::process,
    text,
};
use cpusetctl_node::{
    health::INVALID_SETTINGS,
    store::{Cache, Store},
};
use cpusetctl_pbs::{JobId, Server, access, report::Refusal};
use cpusetctl_settings::Settings;

/// A job that is held on a Friday is still explained on the Monday.
const KEPT_FOR_SECONDS: u64 = 4 * 24 * 3600;
/// These two limits keep the report small, since it is sent with each of the mom's updates.
const MOST_JOBS: usize = 16;
const LONGEST_CAUSE: usize = 200;
const PATIENCE: Duration = Duration::from_secs(2);

/// The refusals of the last days, the latest first.
pub fn recent(store: &Store) -> Vec<Refusal> {
    let mut kept: Vec<Refusal> = store.recall(Cache::Refusals).unwrap_or_default();
    let now = process::now();
    kept.retain(|refusal| now.saturating_sub(refusal.time) < KEPT_FOR_SECONDS);
    kept
}

/// Notes that a start has failed with `error`. Returns the recent refusals with this one, even if
/// the store can't be written.
pub fn note(
    settings: &Settings,
    server: &Server,
    (job, run): (&JobId, Option<u32>),
    error: &anyhow::Error,
) -> Vec<Refusal> {
    let may_answer = !matches!(
        NodeFault::of(error),
        Some(NodeFault::Clients | NodeFault::Server)
    );
    let shows_all_jobs = || {
        let attributes = server.within(PATIENCE).attributes();
        attributes.is_ok_and(|attributes| access::shows_all_jobs(&attributes))
    };
    let cause = match settings.show_other_users || may_answer && shows_all_jobs() {
        true => whole_cause(job, error),
        false => kind_of_cause(error).to_owned(),
    };
    let store = Store::of_this_node();
    let new = Refusal {
        job: job.clone(),
        run,
        time: process::now(),
        cause,
    };
    let refusals = with(new, recent(&store));
    store.remember(Cache::Refusals, &refusals);
    refusals
}

fn with(new: Refusal, mut refusals: Vec<Refusal>) -> Vec<Refusal> {
    refusals.retain(|old| old.job != new.job);
    refusals.insert(0, new);
    refusals.truncate(MOST_JOBS);
    refusals
}

fn whole_cause(job: &JobId, error: &anyhow::Error) -> String {
    let cause = text::cause(error);
    let cause = cause.trim_start_matches(&format!("job {job}: "));
    text::cut(cause, LONGEST_CAUSE)
}

/// Says which kind of cause it was, in words that have nothing of the job's.
fn kind_of_cause(error: &anyhow::Error) -> &'static str {
    match NodeFault::of(error) {
        _ if problem::json_kind(error) == "settings" => INVALID_SETTINGS,
        Some(NodeFault::Placement) => {
            "the node has no room for the CPUs or GPUs that the server has granted"
        }
        Some(NodeFault::Offer) => "the server offers more memory or GPUs there than the node has",
        Some(NodeFault::Name) => "the server has another name for the node",
        Some(NodeFault::Permission) => "the server doesn't let the node publish a job's CPUs",
        Some(NodeFault::Clients | NodeFault::Server) => "the node can't ask the server",
        Some(NodeFault::SecondMom) => "another mom has jobs on the node",
        Some(NodeFault::NotThisNode) => {
            "the node is well, so the cause concerns only this job, such as more memory than the node has, GPUs that the server hides from the node, or another of its hosts; the node's syslog has it"
        }
        None => "the node couldn't prepare the job, and its syslog tells why",
    }
}

#[cfg(test)]
mod tests {
    use cpusetctl_linux::problem::{ErrorKind, Subject};

    use super::*;

    #[test]
    fn each_job_has_its_latest_refusal_and_only_the_latest_jobs_are_kept() {
        let refusal = |(number, time): (u64, u64)| Refusal {
            job: format!("{number}.s").parse().unwrap(),
            run: None,
            time,
            cause: "why".to_owned(),
        };
        let numbers = (1..=40).chain([30, 30]);
        let all = numbers.zip(1..).map(refusal);
        let kept = all.fold(Vec::new(), |kept, new| with(new, kept));
        assert_eq!(kept[..2], [(30, 42), (40, 40)].map(refusal));
        assert_eq!((kept.len(), kept[15].job.as_str()), (16, "25.s"));
    }

    #[test]
    fn only_the_whole_cause_has_the_jobs_request() {
        let error = || ErrorKind::Input.error("it asks for 900mb", "ask for less");
        let of_job = NodeFault::NotThisNode.mark(error()).context("job 1.s");
        let job = "1.s".parse().unwrap();
        assert_eq!(whole_cause(&job, &of_job), "it asks for 900mb");
        assert!(kind_of_cause(&of_job).starts_with("the node is well"));
        let of_settings = Subject::Settings.mark(error());
        assert_eq!(kind_of_cause(&of_settings), INVALID_SETTINGS);
    }
}
