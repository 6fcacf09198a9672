//! Moves jobs that were made by hand out of the way of the server's jobs. The server doesn't know
//! such a job, and so grants its CPUs to others. The job is then moved to free CPUs. It is never
//! killed for this.

use anyhow::Result;
use cpusetctl_linux::{sets::Cpus, text};

use super::{
    plan::{self, Neighbour, Plan, Snapshot},
    request::{JobRequest, Purpose},
};
use crate::{JobId, cgroup::Limits, gate::Gate, sys::syslog};

/// Calls `plan::plan_start`, first with the CPUs of the jobs that were made by hand counted as
/// taken. If the new job doesn't fit, this plans again with those CPUs counted as free.
pub fn plan_start(
    snapshot: &mut Snapshot,
    request: &JobRequest,
    purpose: &Purpose,
) -> Result<Plan> {
    let ids: Vec<_> = (snapshot.neighbours.iter())
        .filter(|other| gives_way(other, snapshot, purpose))
        .map(|other| other.job.id.clone())
        .collect();
    if ids.is_empty() {
        return plan::plan_start(snapshot, request, purpose);
    }
    let gives_way = |other: &Neighbour| ids.contains(&other.job.id);
    for other in snapshot
        .neighbours
        .iter_mut()
        .filter(|other| gives_way(other))
    {
        // Two jobs share a CPU if the server has granted them the same slot. The server never
        // granted this job's slots, so that rule must not apply to it.
        other.holder.layout.units.clear();
    }
    plan::plan_start(snapshot, request, purpose).or_else(|_| {
        let by_hand = Vec::from_iter(snapshot.neighbours.extract_if(.., |other| gives_way(other)));
        let plan = plan::plan_start(snapshot, request, purpose);
        snapshot.neighbours.extend(by_hand);
        plan
    })
}

/// Chooses new CPUs for each job that was made by hand and has CPUs which the new job has `taken`.
///
/// Such a job keeps its other CPUs. The lost CPUs are replaced by the highest free ones, since
/// servers grant the lowest first. A job that would be left with no CPU stays where it is, and
/// so shares its CPUs with the new job.
pub fn moves(snapshot: &Snapshot, purpose: &Purpose, taken: &Cpus) -> Vec<(JobId, Cpus)> {
    let (by_hand, mut others): (Vec<_>, Vec<_>) =
        (snapshot.neighbours.iter()).partition(|other| gives_way(other, snapshot, purpose));
    // An exclusive job's cpuset has every CPU. But if the server sends another job here all the same,
    // as when it has suspended the first, that job is placed. A moved job is treated alike.
    others.retain(|other| !other.holder.exclusive);
    let cpus_of =
        |jobs: &[&Neighbour]| Cpus::union_of(jobs.iter().map(|other| &other.holder.layout.cpus));
    let held = cpus_of(&others).union(taken);
    let units = snapshot.map.usable_units(&snapshot.machine);
    let for_jobs = Cpus::union_of(units.map(|(_, unit)| unit));
    let mut free = Vec::from_iter(for_jobs.without(&held).without(&cpus_of(&by_hand)).iter());
    let mut moves = Vec::new();
    for other in by_hand {
        let own = &other.holder.layout.cpus;
        let lost = own.intersection(&held).len();
        let gained = free.split_off(free.len().saturating_sub(lost));
        let cpus = own.without(&held).union(&gained.into_iter().collect());
        if lost > 0 && !cpus.is_empty() {
            moves.push((other.job.id.clone(), cpus));
        }
    }
    moves
}

/// Whether this neighbour was made by hand and has to give way. It gives way only to the server's
/// jobs, and not to another job that an admin makes.
fn gives_way(other: &Neighbour, snapshot: &Snapshot, purpose: &Purpose) -> bool {
    let moms_jobs = snapshot.moms_jobs.as_ref();
    !purpose.is_by_hand()
        && other.job.is_made_by_hand()
        && moms_jobs.is_some_and(|jobs| !jobs.include(&other.job.id))
}

/// Carries out the moves. A failure is only logged, since the server's job has to start anyway.
pub fn make_way(gate: &Gate, moves: Vec<(JobId, Cpus)>, starting: &JobId) {
    for (id, cpus) in moves {
        match move_to(gate, &id, &cpus) {
            Ok(()) => syslog::warning(&format!(
                "job {id}: moved to cpus {cpus}, since it was made by hand and job {starting} needs its CPUs"
            )),
            Err(error) => syslog::error(&text::message(&error.context(format!("job {id}")))),
        }
    }
}

/// Changes only the job's CPUs. A change of its memory nodes could block while one of its processes
/// waits for a disk.
fn move_to(gate: &Gate, id: &JobId, cpus: &Cpus) -> Result<()> {
    let locked = gate.read_locked(id)?;
    let Some(mut record) = locked.job.record.clone() else {
        return Ok(());
    };
    record.placement.layout.cpus = cpus.clone();
    record.placement.layout.units.clear();
    // The record comes first. If this call is killed, `reconcile` can then finish the move.
    locked.write_record(&record)?;
    let limits = Limits {
        memory: None,
        ..record.limits()
    };
    locked.apply(&record, &limits)
}
