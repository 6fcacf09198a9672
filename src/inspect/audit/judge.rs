//! The verdict on one job on one host.

use cpusetctl_linux::sets::{Cpus, MAX_NUMBER};
use cpusetctl_pbs::{Detail, Flavor, JobState, ServerNode, Shown, report::Report};
use smallvec::smallvec;

use super::{
    Audit, Cpuset, Finding, JobRecord, Kind, Scope, cpusets::Versions, job_record::OnHost,
    sides::NodeReport,
};

/// For this many seconds after its start, a job may still be in its prologue.
const START_SECONDS: u64 = 60;

const UNDER_WAY: &str = "its start or its end is under way";
const FROM_TORQUE: &str = "The kernel's side is Torque's cpuset_string or task_usage. On a node that runs cpusetctl that is stale: add pbsnodes, which has its report.";

/// What is known about one job on one of its hosts.
pub struct JobOnHost<'a> {
    pub job: &'a JobRecord,
    pub job_number: usize,
    pub host: &'a OnHost,
    pub host_number: usize,
    /// The CPUs that the server shows for the job on this host.
    pub shown: Shown,
    /// The host's record in `pbsnodes`.
    pub node: Option<&'a ServerNode>,
    /// The report that the host has sent.
    pub sent: Option<&'a NodeReport<'a>>,
}

impl JobOnHost<'_> {
    pub fn trusted_report(&self) -> Option<&Report> {
        self.sent?.report.as_ref().ok().copied()
    }

    /// Decides what the kernel's side is, or returns the reason why it is unknown. `found` is what
    /// the reports and listings say about this job on this host.
    pub fn kernel_side(
        &self,
        found: Option<&Versions>,
        scope: &Scope,
        audit: &mut Audit,
    ) -> Result<Versions, &'static str> {
        let started_after = |report: &Report| self.job.start_time >= Some(report.time);
        if !scope.is_one_node() && self.trusted_report().is_some_and(started_after) {
            return Err("it started after its node's last report");
        }
        if let Some(found) = found {
            return Ok(found.clone());
        }
        match (self.sent, &self.host.part.torque_cpuset) {
            (Some(sent), _) if sent.report.is_err() => {
                Err("its node's report is cut short or stale")
            }
            // The report lacks the job, so the job is unconfined.
            (Some(sent), _) if self.should_be_in(sent, scope) => Ok(smallvec![Cpuset::default()]),
            (Some(_), _) => Err(UNDER_WAY),
            (None, Some(_)) if self.job.is_published => Err(
                "its layout is published, so cpuset_string is stale; add pbsnodes for the node's report",
            ),
            (None, Some(cpus)) => {
                audit.note(FROM_TORQUE);
                Ok(smallvec![Cpuset {
                    cpus: cpus.clone(),
                    ..Cpuset::default()
                }])
            }
            (None, None) => Err("the kernel's side is missing"),
        }
    }

    /// Whether the job was past its start and before its end when the host made that report.
    fn should_be_in(&self, sent: &NodeReport, scope: &Scope) -> bool {
        let (job, is_fresh) = (self.job, scope.is_one_node());
        let is_under_way = !matches!(
            job.state,
            JobState::Running | JobState::Suspended | JobState::Unstated
        );
        // A mom can be done with a job that the server still shows as running.
        let mom_had_it = is_fresh || sent.moms_jobs.iter().any(|id| id.matches(&job.id));
        // The server records a start time only once the mom has taken the job.
        let is_being_sent = matches!(scope, Scope::Cluster { .. })
            && job.detail == Detail::Full
            && job.start_time.is_none()
            && !job.has_session;
        // A session proves that the prologue has ended, but not that it had ended by the time of
        // the report. So the session counts only against a fresh report.
        let may_be_in_prologue = self.is_young() && (!is_fresh || !job.has_session);
        mom_had_it && !is_under_way && !is_being_sent && !may_be_in_prologue
    }

    /// Whether the job's prologues may still have been running when this host made its report.
    fn is_young(&self) -> bool {
        let (Some(report), Some(start)) = (self.trusted_report(), self.job.start_time) else {
            return false;
        };
        start.saturating_add(START_SECONDS) > report.time
    }

    /// Whether this is an OpenPBS job that has asked for no CPUs here. Such a job may run on any
    /// other job's CPUs. `pbsnodes` lists it with one CPU, so without `qstat` the only sign is that
    /// the node's report gives it the whole node.
    pub fn holds_no_cpus(&self, cpusets: &[Cpuset]) -> bool {
        let has_whole_node = cpusets.iter().any(|cpuset| cpuset.flags.exclusive);
        let is_only_listed = self.job.detail == Detail::NodeList;
        self.job.flavor == Flavor::OpenPbs
            && (self.host.part.count == 0
                || is_only_listed && self.host.part.count == 1 && has_whole_node)
    }

    /// Whether the job's comment may just be late. On Torque, a job's other hosts (its sisters) are
    /// ready before the first host's prologue publishes the layout. Until then the comment has no
    /// layout, or has the layout of an earlier run.
    fn awaits_layout(&self, cpuset: &Cpuset) -> bool {
        let is_outdated = match &self.shown {
            Shown::Published { cpus, mems } => {
                *cpus != cpuset.cpus || mems.as_ref().is_some_and(|mems| *mems != cpuset.mems)
            }
            _ => cpuset.flags.published,
        };
        is_outdated
            && self.job.flavor == Flavor::Torque
            && self.host.part.is_sister
            && !self.job.has_session
            && self.is_young()
    }

    /// Compares the GPUs that the job can open with those that the server shows. That is possible
    /// only for a job from which the other GPUs are hidden.
    pub fn judge_gpus(&self, cpuset: &Cpuset) -> Option<Finding> {
        let job = self.job;
        // A record without a state has been through grep, and may have lost its GPUs too.
        let is_whole = job.detail == Detail::Full && job.state != JobState::Unstated;
        let open = cpuset
            .gpus
            .as_deref()
            .filter(|_| is_whole && !cpuset.flags.not_ready)?;
        let shown = self.host.part.gpus.clone().filter(|shown| shown != open)?;
        Some(Finding {
            gpus: Some((shown, open.clone())),
            ..Finding::new(Kind::Gpus, &job.id, &self.host.name, None, None)
        })
    }

    /// Compares the job's CPUs and memory nodes. `Ok(None)` means that the two sides agree. An
    /// error is the reason why they can't be compared.
    pub fn judge(&self, cpuset: &Cpuset) -> Result<Option<Finding>, &'static str> {
        let (job, flags) = (self.job, cpuset.flags);
        let finding = |kind, server: Option<&Cpus>| {
            Finding::new(kind, &job.id, &self.host.name, server, Some(&cpuset.cpus))
        };
        let mismatch_with =
            |server: &Cpus| (*server != cpuset.cpus).then(|| finding(Kind::Mismatch, Some(server)));
        match &self.shown {
            _ if flags.not_ready || self.awaits_layout(cpuset) => Err(UNDER_WAY),
            shown if cpuset.cpus.is_empty() => Ok(Some(finding(Kind::Unconfined, shown.cpus()))),
            Shown::Published { cpus, mems } => {
                let mems = mems
                    .clone()
                    .filter(|mems| !cpuset.mems.is_empty() && *mems != cpuset.mems)
                    .map(|mems| (mems, cpuset.mems.clone()));
                Ok(if mems.is_some() {
                    Some(Finding {
                        mems,
                        ..finding(Kind::Mismatch, Some(cpus))
                    })
                } else {
                    mismatch_with(cpus)
                })
            }
            _ if job.layout_is_cut => {
                Err("its layout is cut short, or doesn't fit its exec_host: use all of qstat -f")
            }
            _ if !job.shows_comment && (flags.published || flags.exclusive) => Err(
                "its layout is published or it is exclusive, which only qstat -f shows, to its owner or an operator",
            ),
            // On OpenPBS, the first host's layout reaches the server with the job's session.
            // Another host's layout comes later, when that host is next polled.
            _ if flags.published
                && job.flavor == Flavor::OpenPbs
                && (self.host.part.is_sister || !job.has_session) =>
            {
                Err(UNDER_WAY)
            }
            shown if flags.published => Ok(Some(finding(Kind::Unpublished, shown.cpus()))),
            Shown::Literal(cpus) => Ok(mismatch_with(cpus)),
            Shown::WholeNode => match (self.trusted_report(), self.node.and_then(|node| node.np)) {
                (Some(report), _) => Ok(mismatch_with(&report.cpus)),
                (_, Some(np)) if cpuset.cpus.len() >= np => Ok(None),
                (_, Some(np)) => Ok(mismatch_with(
                    &(0..np.min(MAX_NUMBER as usize) as u32).collect(),
                )),
                (_, None) => {
                    Err("it is exclusive, and the size of its node is unknown: add pbsnodes")
                }
            },
            Shown::Nothing if job.flavor == Flavor::OpenPbs => {
                Err("OpenPBS shows no CPUs for it: qstat -f has them once cpusetctl is set up")
            }
            Shown::Nothing => {
                Err("the input shows its hosts without their slots: use qstat -f, or add pbsnodes")
            }
        }
    }
}
