//! Keeps two runs of one job apart. A job that is requeued keeps its id, and can come back to this
//! node before its earlier run has been cleaned up. The moms' hooks call these functions.

use anyhow::Result;

use super::{Cleanup, EndNotice, Stop, plan};
use crate::{JobId, LocalJob, Node, ownership, sys::Deadline};

/// Whether an epilogue has come so late that `job` is already the next run. The epilogue must then
/// leave the job alone.
pub fn must_spare(notice: EndNotice, job: &LocalJob) -> bool {
    job.record.as_ref().is_some_and(|record| {
        let living_leader = record.run.leader.filter(|leader| leader.is_alive());
        plan::is_of_earlier_run(notice, record, living_leader.map(|leader| leader.pid))
    })
}

/// Ends the job's earlier run, in observe mode. In the other modes `Node::start` does that.
pub fn end_earlier_run(node: &Node, id: &JobId, deadline: Deadline) -> Result<()> {
    let earlier = node.get(id)?;
    ownership::check_sole_mom(node, [&earlier])?;
    if earlier.record.is_some() {
        Stop::new(node).end(&earlier, Cleanup::KeepMomsCgroup, deadline)?;
    }
    Ok(())
}

/// Removes a ticket that the job's earlier run has left. Torque's prologue does this early. If the
/// prologue is killed later on, Torque runs the job anyway, and the old ticket would let the new
/// run's tasks start.
pub fn withdraw_earlier_ticket(node: &Node, id: &JobId) -> Result<()> {
    if node.store.ticket(id).is_some() {
        ownership::check_sole_mom(node, [&node.get(id)?])?;
        node.store.withdraw_ticket(id)?;
    }
    Ok(())
}
