//! The promises of `docs/promises.md`, as checks on the server, the store and the fake kernel.

use cpusetctl_linux::sets::{Cpus, Gpus};
use itertools::Itertools;

use super::{
    calls::{Call, Host},
    linux::with_kernel,
    server::{Job, State},
};
use crate::{LocalJob, Node, Phase, RunId, testing::id};

/// These hold after every step, even while a call is halfway through its changes.
pub fn check(host: &Host) {
    let (node, jobs) = (host.node(), host.mom.server().jobs.clone());
    let (mut all_cpus, mut all_gpus) = (Vec::new(), Vec::new());
    for (&number, job) in &jobs {
        let local = node.get(&id(number)).unwrap();
        check_is_whole(&local);
        if job.state.is_with_the_mom() || job.state == State::MadeByHand {
            check_is_not_killed(job, &local);
        }
        if matches!(job.state, State::Queued | State::Starting | State::Finished) {
            continue;
        }
        check_is_contained(job, &local);
        all_gpus.push((number, checked_gpus(&node, job, &local)));
        if job.state == State::Running {
            check_memory_limit(job, &local);
            assert_eq!(local.phase(), Phase::Running, "job {number} is running");
        }
        if job.state == State::Running && !job.awaits_move {
            all_cpus.push((number, checked_cpus(job, &local)));
        }
    }
    for [(one, its), (other, others)] in all_cpus.iter().array_combinations() {
        assert!(
            !its.intersects(others),
            "jobs {one} and {other} share no CPU"
        );
    }
    for [(one, its), (other, others)] in all_gpus.iter().array_combinations() {
        assert!(
            !its.intersects(others),
            "jobs {one} and {other} share no GPU"
        );
    }
}

/// All or nothing: a killed call can leave a record without a cgroup, but then no task may start.
fn check_is_whole(local: &LocalJob) {
    let id = &local.id;
    assert!(
        local.cgroup.is_none() || local.record.is_some(),
        "job {id} has no cgroup without a record"
    );
    assert!(
        local.ticket.is_none() || local.cgroup.is_some(),
        "job {id} has no ticket without a cgroup"
    );
    assert!(
        local.ticket.is_none() || !local.phase().is_over(),
        "job {id} starts no task once its end has begun"
    );
    // Only a relocation of a job without a record makes a late record, and the model loses no records.
    assert!(
        !local
            .record
            .as_ref()
            .is_some_and(|it| it.run.was_already_running),
        "job {id} is not brought back by a move once it has gone"
    );
}

/// Nothing is killed on a doubt.
fn check_is_not_killed(job: &Job, local: &LocalJob) {
    let Some(process) = job.process else {
        return;
    };
    let found = with_kernel(|kernel| kernel.processes.get(&process.pid).cloned());
    assert!(
        found.is_some_and(|process| !process.was_sent_sigkill),
        "job {} is killed only once it is over",
        local.id
    );
}

fn check_is_contained(job: &Job, local: &LocalJob) {
    let (id, pids) = (&local.id, local.read_processes().unwrap());
    assert!(local.ticket.is_some(), "job {id} may start tasks");
    assert_eq!(
        pids,
        [job.process.unwrap().pid],
        "job {id} has its own process in its cgroup, and none of an earlier run"
    );
}

fn check_memory_limit(job: &Job, local: &LocalJob) {
    let limit = local.read_limits().unwrap().memory;
    assert_eq!(
        limit.map(|limit| limit.bytes),
        Some(job.memory).filter(|&bytes| bytes > 0),
        "job {} is limited to its request",
        local.id
    );
}

/// Agreement on CPUs. Returns the job's CPUs in the kernel.
fn checked_cpus(job: &Job, local: &LocalJob) -> Cpus {
    let (id, cpus) = (&local.id, local.read_limits().unwrap().cpus);
    let shown = job.published.clone().unwrap_or(job.slots.as_cpus());
    assert_eq!(cpus, shown, "job {id} runs where the server shows it");
    assert_eq!(
        cpus.len(),
        job.slots.len(),
        "job {id} has a CPU for each slot"
    );
    cpus
}

/// Agreement on GPUs. Returns the GPUs that the kernel lets the job open.
fn checked_gpus(node: &Node, job: &Job, local: &LocalJob) -> Gpus {
    let (id, open) = (&local.id, node.gpus_by_kernel(local.cgroup.as_ref()));
    let Some(open) = open.unwrap() else {
        panic!("job {id} has the other GPUs hidden from it");
    };
    assert_eq!(
        open.len(),
        job.gpus.len(),
        "job {id} has as many GPUs as granted"
    );
    if node.mom.behaviour().grants_slots {
        assert_eq!(
            open, job.gpus,
            "job {id} has the GPUs that the server shows"
        );
    }
    open
}

/// All or nothing: a start that fails leaves nothing of its run. Only a held lock can keep the start
/// from taking its run back, and then the job has no ticket, and the log says so.
pub fn check_refused_start(host: &Host, call: &Call, last_log_line: Option<&str>) {
    let local = host.node().get(&id(call.number)).unwrap();
    if matches!(local.run, RunId::Recorded(began) if began > call.made) {
        let is_logged = last_log_line.is_some_and(|line| line.contains("can't take back"));
        assert!(
            is_logged && local.ticket.is_none(),
            "the failed start of job {} leaves nothing",
            local.id
        );
    }
}
