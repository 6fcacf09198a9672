//! What each event of OpenPBS's hook means. The hook itself decides nothing.

use anyhow::Result;

use super::{
    Node, Record, enter, health, memory, reap,
    start::{self, Caller, Order},
    state::{self, Lock},
    stop::{self, Goal},
};
use crate::{
    machine::Machine,
    pbs::{
        Answer, JobId, MomsJobs, ServerNode,
        exec_vnode::{self, Chunk},
        report::{Flags, Report, Reported},
        same_host,
    },
    placement::{Mode, Request},
    problem::{Blame, Lasting},
    sets::{Cpus, MAX_NUMBER, Mems},
    settings::NodeAccess,
    sys::{
        process::{self, Pid},
        syslog,
    },
    text,
    ticket::Ticket,
};

/// Its name and its `sharing`, as the server last told them.
const NATURAL_VNODE: &str = "vnode.json";

/// The job as the hook sees it.
pub struct Event {
    pub id: JobId,
    pub user: String,
    /// This node's name in `exec_vnode`.
    pub host: String,
    pub exec_vnode: String,
    pub place: String,
    /// `schedselect`; empty if the hook is of an earlier release.
    pub select: String,
    /// Counts the job's runs.
    pub run: u32,
}

/// OpenPBS has no core numbers: the slots only carry the count. A job with no CPUs on this host may
/// use all of them, and holds none.
pub fn request(
    chunks: &[&Chunk],
    place: &str,
    sharing: &str,
    machine: Option<&Machine>,
) -> Request {
    let count: usize = chunks.iter().map(|chunk| chunk.ncpus).sum();
    let numa_vnodes = chunks
        .iter()
        .filter(|chunk| chunk.ncpus > 0)
        .filter_map(|chunk| machine?.domains.get(chunk.index?));
    Request {
        slots: (0..count.clamp(1, MAX_NUMBER as usize) as u32).collect(),
        exclusive: count == 0
            || exec_vnode::takes_whole_host(
                place,
                sharing,
                chunks.iter().any(|chunk| chunk.index.is_some()),
            ),
        memory: chunks
            .iter()
            .fold(0, |sum: u64, chunk| sum.saturating_add(chunk.memory)),
        near: Mems::union_of(numa_vnodes.map(|domain| &domain.nodes)),
    }
}

/// The vnode that stands for the whole host. Its name is remembered, since finding it takes a listing of the cluster.
pub fn natural_vnode(node: &Node, host: &str) -> Result<Option<ServerNode>> {
    let server = node.server();
    let name =
        state::recall(NATURAL_VNODE).map_or(host.to_owned(), |(name, _): (String, String)| name);
    // One without CPUs is what OpenPBS makes of a hook's update under the wrong name.
    let is_natural = |vnode: &ServerNode| {
        same_host(&vnode.vnode, host) && !vnode.is_numa_vnode && vnode.np.is_some()
    };
    let natural = match server.vnode(&name)?.filter(is_natural) {
        None => server.vnodes()?.into_iter().find(is_natural),
        found => found,
    };
    let seen = natural
        .as_ref()
        .map_or((host, ""), |natural| (&natural.vnode, &natural.sharing));
    state::remember(NATURAL_VNODE, &seen);
    Ok(natural)
}

/// No event tells it. The last answer will do, unless it could give a job all CPUs on top of other jobs.
pub fn sharing(node: &Node, host: &str, asks_for_all: bool) -> String {
    let last = || state::recall(NATURAL_VNODE).map(|(_, sharing): (String, String)| sharing);
    if asks_for_all || last().is_none_or(|sharing| sharing.contains("excl")) {
        // Without an answer, the job's own word counts.
        let _ = natural_vnode(node, host);
    }
    last().unwrap_or_default()
}

fn order(node: &Node, event: &Event, caller: Caller) -> Result<Order> {
    let mut chunks = exec_vnode::parse(&event.exec_vnode)?;
    exec_vnode::add_unscheduled_memory(&mut chunks, &event.select);
    let here: Vec<_> = chunks
        .iter()
        .filter(|chunk| same_host(&chunk.host, &event.host))
        .collect();
    if here.is_empty() {
        let cause = format!(
            "this node is {}, but exec_vnode is {:.200}",
            event.host, event.exec_vnode
        );
        return Err(Lasting::Name.mark(Blame::Input.error(
            cause,
            "set node_name in the settings to the name of this node's vnodes",
        )));
    }
    let machine = here
        .iter()
        .any(|chunk| chunk.index.is_some())
        .then(state::machine)
        .transpose()?;
    let sharing = sharing(node, &event.host, event.place.contains("excl"));
    let mut request = request(&here, &event.place, &sharing, machine.as_ref());
    request.exclusive |= node.settings.node_access == NodeAccess::SingleJob;
    Ok(Order {
        id: event.id.clone(),
        user: event.user.clone(),
        uid: node.retry(|| node.uid_of(&event.user))?,
        host: event.host.clone(),
        request,
        caller,
        openpbs_run: Some(event.run),
    })
}

pub fn begin(node: &mut Node, event: &Event) -> Result<Option<Record>> {
    if node.settings.mode == Mode::Observe {
        if let Err(error) = stop::end_earlier_run(node, &event.id) {
            syslog::warning(&format!("job {}: {}", event.id, text::message(&error)));
        }
        syslog::info(&format!(
            "job {}: observed for {} on {}: not confined",
            event.id, event.user, event.exec_vnode
        ));
        return Ok(None);
    }
    let order = order(node, event, Caller::Mom { leader: None })
        .inspect_err(|error| health::note_failure(node, &event.id, error, None))?;
    let started = start::start(node, &order, |_, _| Ok(()));
    started
        .inspect_err(|error| health::note_failure(node, &event.id, error, Some(&order.request)))
        .map(Some)
}

/// After a resume or a resize. A job that began before `setup` stays as it is.
pub fn place_again(node: &mut Node, event: &Event) -> Result<Option<Record>> {
    if node.resident(&event.id)?.cpuset.is_none() {
        return Ok(None);
    }
    let order = order(
        node,
        event,
        Caller::Again {
            ignoring: Vec::new(),
        },
    )?;
    start::start(node, &order, |_, _| Ok(())).map(Some)
}

/// A begin that fails stops the job, so a job that we know nothing of began before `setup`, and passes.
pub fn attach(node: &Node, id: &JobId, pid: Pid, must_be_users: bool) -> Result<Option<Record>> {
    let resident = node.resident(id)?;
    let refuse = |cause: String| Err(Blame::Node.error(cause, "cpusetctl reconcile"));
    match (&resident.cpuset, &resident.record) {
        (None, None) => return Ok(None),
        _ if node.settings.mode == Mode::Observe
            && !(resident.is_ready() && resident.cpuset.is_some()) =>
        {
            return Ok(None);
        }
        (None, Some(_)) => return refuse("its cpuset is gone".to_owned()),
        _ if !resident.is_ready() => {
            return refuse("it has ended on this node, or its start didn't finish".to_owned());
        }
        _ if pid <= 1 || node.mom.is_daemon(pid) => {
            return refuse(format!("process {pid} is no task"));
        }
        // pbs_attach lets any user name any pid.
        _ if must_be_users
            && Ticket::read(id.as_str()).and_then(|ticket| ticket.uid)
                != process::real_uid(pid) =>
        {
            return Err(Blame::Input.error(
                format!("process {pid} is not its user's"),
                "attach only the user's own processes",
            ));
        }
        (Some(cpuset), _) => enter(id, cpuset, pid)?,
    }
    Ok(resident.record)
}

/// The server gives a suspended job's CPUs away.
pub fn suspend(node: &Node, id: &JobId) -> Result<()> {
    let lock = Lock::take(node.deadline)?;
    node.resident(id)?.record.map_or(Ok(()), |record| {
        lock.write_record(
            id,
            &Record {
                suspended: true,
                ..record
            },
        )
    })
}

/// For both end and abort, of which either, both or neither can come.
pub fn end(node: &Node, event: &Event) -> Result<()> {
    let resident = node.resident(&event.id)?;
    let is_later_run = resident
        .record
        .as_ref()
        .is_some_and(|record| record.openpbs_run > Some(event.run) && event.run > 0);
    if is_later_run {
        return Ok(());
    }
    memory::report_kills(node, &resident);
    stop::end(node, &resident, Goal::Gone)
}

/// The hook's list of jobs races with begin, so a job that it lacks is only a reason to ask the server.
pub fn clean_up(node: &Node, listed: &[JobId]) -> Result<()> {
    let residents = node.residents()?;
    if residents.is_empty() {
        return Ok(());
    }
    let stuck: Vec<_> = residents
        .iter()
        .map(|resident| resident.is_stuck())
        .collect();
    let listed = MomsJobs::listed(listed);
    let suspects = reap::suspects(
        node,
        &Lock::take(node.deadline)?,
        &residents,
        &stuck,
        Some(&listed),
        true,
    )?;
    reap::reap(node, suspects).map(drop)
}

/// Also names the jobs that run without a cpuset, since OpenPBS tells the head node nothing by which
/// it could know them from jobs that began after the report. One that has a session is past its begin.
pub fn report(node: &Node, listed: &[JobId]) -> Result<Report> {
    let placed = node.resident_ids()?;
    let others: Vec<_> = listed.iter().filter(|id| !placed.contains(id)).collect();
    let answers = node.server().answers(&others).unwrap_or_default();
    let mut report = node.report()?;
    for job in answers.values().filter_map(Answer::found) {
        if job.is_running()
            && job.session.is_some()
            && report.jobs.iter().all(|known| known.id != job.id)
        {
            let flags = Flags {
                unconfined: true,
                ..Flags::default()
            };
            report.jobs.push(Reported {
                id: job.id.clone(),
                cpus: Cpus::default(),
                mems: Mems::default(),
                flags,
            });
        }
    }
    Ok(report)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine;

    fn summary(exec_vnode: &str, place: &str) -> (usize, bool, u64, String) {
        let machine = machine::from_description("pack:2 numa:1(indexes=0,8) core:2 pu:1").unwrap();
        let chunks = exec_vnode::parse(exec_vnode).unwrap();
        let request = request(
            &chunks.iter().collect::<Vec<_>>(),
            place,
            "",
            Some(&machine),
        );
        (
            request.slots.len(),
            request.exclusive,
            request.memory,
            request.near.to_string(),
        )
    }

    #[test]
    fn amounts_add_up_over_chunks_and_a_numa_vnode_draws_the_job_to_its_node() {
        assert_eq!(
            summary("(n:ncpus=1:mem=1kb)+(n:ncpus=2:mem=2kb)", "free"),
            (3, false, 3072, String::new())
        );
        assert_eq!(
            summary("(n[1]:ncpus=2+n[0]:mem=1kb)", ""),
            (2, false, 1024, "8".to_owned())
        );
    }

    #[test]
    fn a_job_gets_the_whole_host_if_it_has_it_alone_or_has_no_cpus_there() {
        for (exec_vnode, place, whole) in [
            ("(n:ncpus=1)", "scatter:excl", true),
            ("(n[0]:ncpus=1)", "excl", false),
            ("(n[0]:ncpus=1)", "exclhost", true),
            ("(n:ncpus=0:mem=1kb)", "", true),
            ("(n:ncpus=1)", "group=excl", false),
        ] {
            assert_eq!(summary(exec_vnode, place).1, whole, "{exec_vnode} {place}");
        }
    }
}
