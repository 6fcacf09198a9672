//! The model's calls of cpusetctl. Each step holds the lock once, and is decided by the real plans.

use std::time::Duration;

use super::{
    node::{Node, number_of},
    server::{Server, State},
};
use crate::{
    audit::{Finding, Kind},
    lifecycle::{
        Basis, LocalJob, Phase, RunId, holding,
        reap::plan::{Suspect, jobs_to_reap},
        reconcile::{
            inspect::Inspection,
            plan::{self as repairs, Examined, Planned, Repair, Stage},
        },
        report::reported,
        start::{Reason, StartRequest, plan::*},
        stop::plan::{Cleanup, EndNotice, Step, is_of_earlier_run},
        testing::*,
    },
    pbs::report::Report,
    store::Record,
    sys::process::tick_of,
};

const GRACE: Duration = Duration::from_secs(600);

#[allow(clippy::large_enum_variant)]
pub enum Call {
    /// A prologue, before it has looked at the node or while it kills an earlier run.
    Prologue(StartRequest),
    /// It has asked the server, and is about to end the dead.
    Reaping(StartRequest, Vec<LocalJob>),
    /// It has placed the job, and is about to publish that and issue the ticket.
    Admitting(StartRequest, Record),
    /// The mom has forked for an epilogue, which has yet to look at the node.
    Epilogue(u32, EndNotice),
    Stopping(LocalJob, Cleanup, &'static str),
    Repairing(Planned),
}

impl Call {
    /// It is killed. A job whose prologue that is never gets a ticket, and so never runs.
    pub fn abandon(self, server: &mut Server) {
        if let Self::Prologue(request) | Self::Reaping(request, _) | Self::Admitting(request, _) =
            self
        {
            server.job(number(&request)).state = State::Finished;
        }
    }
}

fn number(request: &StartRequest) -> u32 {
    request.id.sequence().parse().unwrap()
}

impl Node {
    fn request(&self, server: &Server, number: u32, reason: Reason) -> StartRequest {
        let job = &server.jobs[&number];
        let mut request = request(number, &job.slots.to_string(), self.policy, reason);
        if !self.habits.grants_slots {
            request.grant.request.slots = (0..job.slots.len() as u32).collect();
            request.grant.basis = Basis::Count { run_count: job.run };
        }
        request
    }

    pub fn prologue(&self, server: &Server, number: u32) -> Call {
        Call::Prologue(self.request(server, number, Reason::NewRun { leader: None }))
    }

    pub fn epilogue(&self, number: u32, run: u32) -> Call {
        let by_time = self.habits.grants_slots;
        let notice = EndNotice {
            session: None,
            sent: by_time.then(|| tick_of(self.now)),
            run_count: (!by_time).then_some(run),
        };
        Call::Epilogue(number, notice)
    }

    /// Returns what the call has left to do.
    pub fn step(&mut self, server: &mut Server, call: Call) -> Option<Call> {
        match call {
            Call::Prologue(request) => self.begin(server, request),
            Call::Reaping(request, mut dead) => {
                let Some(job) = dead.last() else {
                    return self.place_new_run(server, request, true);
                };
                if !self.goes_on(server, job, Cleanup::Everything, "reaped") {
                    dead.pop();
                }
                Some(Call::Reaping(request, dead))
            }
            Call::Admitting(request, placed) => {
                let number = number(&request);
                let job = self.get(number);
                if job.run != RunId::Recorded(placed.run_started()) || !may_admit(&placed, &job) {
                    return self.refuse(server, &request);
                }
                server.job(number).state = State::Running;
                self.admit(server, number, &placed, "started");
                None
            }
            Call::Epilogue(number, notice) => {
                let job = self.get(number);
                if is_of_earlier_run(notice, job.record.as_ref()?, None) {
                    self.outcomes.push("spared");
                    return None;
                }
                Some(Call::Stopping(job, Cleanup::KeepMomsCgroup, "ended"))
            }
            Call::Stopping(job, cleanup, outcome) => self
                .goes_on(server, &job, cleanup, outcome)
                .then_some(Call::Stopping(job, cleanup, outcome)),
            Call::Repairing(planned) => self.repair(server, planned),
        }
    }

    fn goes_on(
        &mut self,
        server: &Server,
        job: &LocalJob,
        cleanup: Cleanup,
        outcome: &'static str,
    ) -> bool {
        let step = self.stop_round(server, job, cleanup);
        self.outcomes
            .extend((step == Some(Step::Finish)).then_some(outcome));
        matches!(step, Some(Step::Repeat | Step::MarkEnding))
    }

    fn begin(&mut self, server: &mut Server, request: StartRequest) -> Option<Call> {
        let number = number(&request);
        let earlier = self.get(number);
        // A mom that grants no slots leaves no trace of an observed job, and so nothing to decide.
        let observes = self.observes && self.habits.grants_slots;
        if plan_for_existing(&request, &earlier, true).unwrap() == Existing::KillFirst {
            match self.stop_round(
                server,
                &earlier,
                if observes {
                    Cleanup::Everything
                } else {
                    Cleanup::ProcessesOnly
                },
            ) {
                Some(Step::Finish) => {}
                Some(Step::MarkStuck) => return self.refuse(server, &request),
                _ => return Some(Call::Prologue(request)),
            }
        }
        if !observes {
            return self.place_new_run(server, request, false);
        }
        let job = described(number, "R", &request.grant.request.slots.to_string(), "");
        let record = holding::rebuilt_record(
            &job,
            &job.exec_host.0[0],
            Default::default(),
            &slot_map(),
            self.now,
        );
        (self.entry(number).record, self.entry(number).has_ticket) = (Some(record), true);
        (server.job(number).state, server.job(number).published) = (State::Running, None);
        None
    }

    fn place_new_run(
        &mut self,
        server: &mut Server,
        request: StartRequest,
        has_reaped: bool,
    ) -> Option<Call> {
        match self.place(server, &request, has_reaped) {
            Some(Plan::Place(placement)) => Some(Call::Admitting(request, placement.record)),
            Some(Plan::Reap(suspects)) => {
                Some(Call::Reaping(request, self.dead_among(server, suspects)))
            }
            Some(Plan::Abandon) => panic!("a new run is never abandoned"),
            None => self.refuse(server, &request),
        }
    }

    fn refuse(&mut self, server: &mut Server, request: &StartRequest) -> Option<Call> {
        server.job(number(request)).state = State::Queued;
        self.outcomes.push("refused");
        None
    }

    /// `None` is a refusal.
    fn place(&mut self, server: &Server, request: &StartRequest, has_reaped: bool) -> Option<Plan> {
        let (number, others) = (
            number(request),
            self.all()
                .into_iter()
                .filter(|other| !request.ignores(&other.id)),
        );
        let snapshot = Snapshot {
            machine: MACHINE.clone(),
            other_memory: Default::default(),
            map: slot_map(),
            job: self.get(number),
            limits: self.limits(number).cloned().unwrap_or_default(),
            cgroup: cgroup_path(&request.id),
            made_by_mom: false,
            offer: None,
            capacity: 0,
            neighbours: others
                .map(|job| Neighbour {
                    holder: self.holder(&job),
                    job,
                })
                .collect(),
            moms_jobs: Some(server.moms_jobs()),
            mom_home: "/mom".into(),
            has_reaped,
            now: self.now,
            time: 0,
            oom_kills: None,
            gpus: None,
        };
        let plan = plan_start(&snapshot, request).ok()?;
        if let Plan::Place(placement) = &plan {
            let entry = self.entry(number);
            (entry.record, entry.cgroup) = (
                Some(placement.record.clone()),
                Some(placement.record.limits()),
            );
            entry.missing_since = None;
        }
        Some(plan)
    }

    fn dead_among(&mut self, server: &Server, suspects: Vec<Suspect>) -> Vec<LocalJob> {
        let mut cases = Vec::new();
        for Suspect {
            job, is_missing, ..
        } in suspects
        {
            let (now, since) = (self.now, &mut self.entry(number_of(&job)).missing_since);
            let missing_for =
                is_missing.then(|| Duration::from_nanos(now - *since.get_or_insert(now)));
            cases.push(self.case(server, job, missing_for));
        }
        jobs_to_reap(&cases, GRACE)
            .into_iter()
            .map(|(job, _)| job.clone())
            .collect()
    }

    /// Publishes the layout, and lets the job's processes in.
    fn admit(&mut self, server: &mut Server, number: u32, placed: &Record, outcome: &'static str) {
        let job = server.job(number);
        job.published = placed.published.then(|| placed.layout.cpus.clone());
        (self.entry(number).has_ticket, self.entry(number).processes) = (true, Some(job.run));
        self.outcomes.push(outcome);
    }

    pub fn note_suspension(&mut self, server: &mut Server, number: u32, state: State) {
        if !self.habits.reports_suspension {
            return;
        }
        if state == State::Suspended {
            self.entry(number).record.as_mut().unwrap().suspended = true;
            return;
        }
        let request = self.request(
            server,
            number,
            Reason::Resume {
                run: self.get(number).run,
            },
        );
        match self.place(server, &request, true) {
            Some(Plan::Place(placement)) => {
                self.admit(server, number, &placement.record, "resumed")
            }
            _ => server.job(number).state = State::Suspended,
        }
    }

    /// Each repair becomes a call of its own, since anything can happen before its turn.
    pub fn plan_reconcile(&self, server: &Server) -> Vec<Call> {
        let (Some(listing), jobs) = (server.pbsnodes(), self.all()) else {
            return Vec::new();
        };
        let limits = |job: &LocalJob| self.limits(number_of(job)).cloned().unwrap_or_default();
        let answers = jobs
            .iter()
            .filter_map(|job| Some((job.id.clone(), server.qstat(number_of(job))?)))
            .collect();
        let report = Report {
            time: 0,
            cpus: set("0-7"),
            jobs: jobs.iter().map(|job| reported(job, limits(job))).collect(),
        };
        let mut inspection = Inspection::comparing(jobs.clone(), answers, listing, report);
        for job in jobs.iter().filter(|job| job.phase() == Phase::Starting) {
            if self.processes_of(number_of(job)) == Some(server.jobs[&number_of(job)].run) {
                inspection.audit.findings.push(Finding::new(
                    Kind::Unready,
                    &job.id,
                    HOST,
                    None,
                    None,
                ));
            }
        }
        let examine = |job: LocalJob| Examined {
            limits: limits(&job),
            case: self.case(server, job, None),
            has_only_moms_fork: false,
            moms_copy: None,
        };
        let snapshot = repairs::Snapshot {
            jobs: jobs.into_iter().map(examine).collect(),
            inspection,
            online_cpus: set("0-7"),
            ticketless: Vec::new(),
            fenced: Vec::new(),
            policy: self.policy,
            habits: self.habits,
        };
        let planned = [Stage::Kernel, Stage::Store, Stage::Moves]
            .map(|stage| repairs::plan_repairs(stage, &snapshot));
        planned.into_iter().flatten().map(Call::Repairing).collect()
    }

    fn repair(
        &mut self,
        server: &mut Server,
        Planned {
            job: seen, repair, ..
        }: Planned,
    ) -> Option<Call> {
        let (number, now) = (number_of(&seen), self.get(number_of(&seen)));
        match repair {
            Repair::Reap(_) => return Some(Call::Stopping(seen, Cleanup::Everything, "reaped")),
            Repair::RenewTicket if now.run == seen.run && now.phase() == Phase::Starting => {
                self.entry(number).has_ticket = true;
                self.outcomes.push("renewed");
            }
            Repair::RenewTicket => {}
            Repair::Move { job, .. } => {
                // Moves are applied in any order here, so none may count on another's following it.
                let reason = Reason::Relocate {
                    run: seen.run,
                    awaiting_move: Vec::new(),
                };
                let mut request = self.request(server, number, reason);
                if self.habits.grants_slots {
                    request.grant.request.slots = job.exec_host.0[0].slots.clone();
                }
                let is_current = server.jobs[&number].state != State::Starting
                    && server.jobs[&number].is_on_the_node();
                let plan = self.place(server, &request, true)?;
                assert!(
                    now.run != RunId::Absent || self.get(number).run == RunId::Absent,
                    "a move brings back no job that has gone"
                );
                match plan {
                    Plan::Place(placement) if is_current => {
                        self.admit(server, number, &placement.record, "moved")
                    }
                    Plan::Abandon => self.outcomes.push("abandoned"),
                    _ => {}
                }
            }
            other => panic!("nothing in the model calls for {other:?}"),
        }
        None
    }
}
