//! One node with its server, and the random events that happen to them.

use std::{sync::Arc, thread, time::Duration};

use anyhow::Result;
use cpusetctl_linux::sets::Set;
use cpusetctl_place::{MemoryNodes, Policy};
use fastrand::Rng;

use super::{
    JOB_BY_HAND, JOBS,
    baton::Thread,
    calls::{Call, Host, Kind},
    linux::{self, with_kernel},
    promises,
    server::{ALL_SLOTS, Job, State},
};
use crate::{
    Mom,
    sys::{
        Deadline,
        process::{self, Identity},
    },
    testing::{ALIGN, COUNTS, EXACT, SLOTS, id, set},
};

/// One tick of the kernel's clock, so that the node can tell which of two events came first.
const TIME_FOR_AN_EVENT: Duration = Duration::from_millis(10);
/// Longer than any time limit in the settings.
const LONG_TIME: Duration = Duration::from_secs(70);
/// A call that is held up in the middle misses at most this many events.
const LONGEST_DELAY: u32 = 100;
/// A call that waits for its job's next run gives up after this many events.
const WAIT_FOR_NEXT_RUN: u32 = 300;

/// Words in syslog or in a call's error, and the outcome that they show.
const TELLING_WORDS: [(&str, &str); 5] = [
    ("reaped, since", "reaped"),
    ("survive SIGKILL", "stuck"),
    ("ended or started anew", "overtaken"),
    ("since it was made by hand", "pushed aside"),
    ("lock for too long", "locked out"),
];

pub struct World {
    seed: u64,
    random: Rng,
    host: Arc<Host>,
    calls: Vec<UnderWay>,
    /// What has happened so far, for the report of a failure.
    diary: Vec<String>,
    pub outcomes: Vec<&'static str>,
}

struct UnderWay {
    call: Call,
    thread: Thread<Result<bool>>,
    /// How many more events the call misses.
    delay: u32,
    /// The call goes on as soon as its job is running again. A stale call can then do the most harm,
    /// and chance alone would seldom hold a call up for just that long.
    awaits_next_run: bool,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let deviating = Policy {
            may_deviate: true,
            ..EXACT
        };
        let kinds = [
            (SLOTS, EXACT),
            (COUNTS, ALIGN),
            (SLOTS, deviating),
            (COUNTS, ALIGN),
            (SLOTS, ALIGN),
        ];
        let (behaviour, mut policy) = kinds[seed as usize % kinds.len()];
        // A fence is sized from the real machine's free memory, which a test must not depend on.
        policy.mems = MemoryNodes::All;
        linux::use_kernel(Arc::default());
        Self {
            seed,
            random: Rng::with_seed(seed),
            host: Arc::new(Host::new(behaviour, policy)),
            calls: Vec::new(),
            diary: Vec::new(),
            outcomes: Vec::new(),
        }
    }

    pub fn next_event(&mut self) {
        with_kernel(|kernel| kernel.pass_time(TIME_FOR_AN_EVENT));
        for under_way in &mut self.calls {
            let job = self.host.mom.job(under_way.call.number);
            let runs_again = job.run > under_way.call.job.run && job.state == State::Running;
            under_way.delay = under_way.delay.saturating_sub(1);
            if under_way.awaits_next_run && (runs_again || under_way.delay == 0) {
                (under_way.awaits_next_run, under_way.delay) = (false, 0);
            }
        }
        let ready = (0..self.calls.len()).filter(|&index| self.calls[index].delay == 0);
        match self.random.choice(Vec::from_iter(ready)) {
            // A call has many steps. If steps were no likelier than new calls, the calls would pile up.
            Some(index) if self.random.u8(..6) > 0 => {
                let under_way = self.calls.swap_remove(index);
                self.step(under_way);
            }
            _ => self.outside_event(),
        }
        promises::check(&self.host);
    }

    fn outside_event(&mut self) {
        let number = self.random.u32(1..=JOBS);
        let waiting = self
            .calls
            .iter()
            .find(|under_way| under_way.awaits_next_run);
        if let Some(call) = waiting.map(|under_way| under_way.call.clone())
            && self.random.u8(..3) == 0
        {
            return match self.host.mom.job(call.number) {
                job if job.run == call.job.run && job.state.is_with_the_mom() => {
                    self.end_job(call.number)
                }
                _ => self.run_job(call.number),
            };
        }
        match self.random.u8(..100) {
            0..30 => self.run_job(number),
            30..42 => self.end_job(number),
            42..74 => self.suspend_or_resume(number),
            74..82 => self.move_job(number),
            82..86 => self.create_or_destroy(),
            86..88 => self.make_call(Kind::Sweep, number),
            88..90 => self.kill_a_call(),
            90..94 => self.host.mom.server().is_silent = self.random.u8(..8) == 0,
            94..96 => self.host.mom.server().refuses = self.random.u8(..3) == 0,
            96..99 => with_kernel(|kernel| kernel.free_hung_processes()),
            _ => with_kernel(|kernel| kernel.pass_time(LONG_TIME)),
        }
    }

    /// The mom waits for one prologue of a job before it runs the next.
    fn run_job(&mut self, number: u32) {
        let earlier = self.host.mom.job(number);
        if earlier.state.is_with_the_mom() || self.is_under_way(number, &[Kind::Prologue]) {
            return;
        }
        let (slot_count, gpu_count) = (self.random.usize(1..=3), self.random.usize(0..=2));
        let free_slots = self.host.mom.server().free_slots();
        let free_gpus = self.host.mom.server().free_gpus();
        let (Some(slots), Some(gpus)) = (
            self.pick(&free_slots, slot_count),
            self.pick(&free_gpus, gpu_count),
        ) else {
            return;
        };
        // Only Torque has a process by now, and only on the job's first node.
        let has_leader = self.host.mom.behaviour().grants_slots && self.random.u8(..4) > 0;
        let job = Job {
            run: earlier.run + 1,
            slots,
            gpus,
            memory: self.random.u64(0..4) << 30,
            process: has_leader.then(|| self.fork()),
            awaits_move: false,
            ..earlier
        };
        *self.host.mom.server().job(number) = job;
        self.host.mom.set_state(number, State::Starting);
        self.make_call(Kind::Prologue, number);
    }

    /// A job can end at any time, even while its prologue runs. It can leave its process behind, and
    /// its epilogue can be lost.
    fn end_job(&mut self, number: u32) {
        let job = self.host.mom.job(number);
        if !job.state.is_with_the_mom() {
            return;
        }
        let state = self
            .random
            .choice([State::Queued, State::Finished])
            .unwrap();
        self.host.mom.set_state(number, state);
        self.diary.push(format!("job {number} is now {state:?}"));
        if self.random.u8(..3) == 0 {
            exit(job.process);
        }
        if self.random.u8(..5) > 0 {
            self.make_call(Kind::Epilogue, number);
        }
    }

    fn suspend_or_resume(&mut self, number: u32) {
        if self.is_being_changed(number) {
            return;
        }
        let (job, behaviour) = (self.host.mom.job(number), self.host.mom.behaviour());
        let free = self.host.mom.server().free_slots();
        match job.state {
            State::Running => {
                self.host.mom.set_state(number, State::Suspended);
                self.diary.push(format!("job {number} is suspended"));
                if behaviour.reports_suspension {
                    self.make_call(Kind::Suspend, number);
                }
            }
            State::Suspended if behaviour.grants_slots && job.slots.is_subset(&free) => {
                self.host.mom.set_state(number, State::Running);
                self.diary.push(format!("job {number} runs again"));
            }
            State::Suspended if !behaviour.grants_slots => self.resize_and_resume(number, &job),
            _ => {}
        }
    }

    fn resize_and_resume(&mut self, number: u32, job: &Job) {
        let free = self.host.mom.server().free_slots();
        let count = self.random.usize(1..=job.slots.len());
        let Some(slots) = self.pick(&free, count) else {
            return;
        };
        self.host.mom.server().job(number).slots = slots;
        // A resize only releases vnodes, so the job's memory shrinks along with its CPUs.
        if job.memory > 0 {
            self.host.mom.server().job(number).memory = self.random.u64(1..=job.memory >> 30) << 30;
        }
        self.host.mom.set_state(number, State::Resuming);
        self.make_call(Kind::Resume, number);
    }

    /// The server comes to show other slots for a running job, and an admin has the job moved.
    fn move_job(&mut self, number: u32) {
        let job = self.host.mom.job(number);
        if job.state != State::Running || self.is_being_changed(number) {
            return;
        }
        let free = self.host.mom.server().free_slots().union(&job.slots);
        let slots = self.pick(&free, job.slots.len()).unwrap();
        *self.host.mom.server().job(number) = Job {
            slots,
            awaits_move: true,
            ..job
        };
        self.make_call(Kind::Repair, number);
    }

    /// The admin waits for each command. After a `destroy` that has failed, the admin repeats it.
    fn create_or_destroy(&mut self) {
        if self.is_under_way(JOB_BY_HAND, &[Kind::Create, Kind::Destroy]) {
            return;
        }
        let job = self.host.mom.job(JOB_BY_HAND);
        if job.state == State::MadeByHand && self.random.bool() {
            self.make_call(Kind::Create, JOB_BY_HAND);
        } else if job.process.is_some_and(Identity::is_alive) {
            self.host.mom.set_state(JOB_BY_HAND, State::Finished);
            self.make_call(Kind::Destroy, JOB_BY_HAND);
        } else {
            let slots = self.pick(&set(ALL_SLOTS), 2).unwrap();
            *self.host.mom.server().job(JOB_BY_HAND) = Job {
                slots,
                ..Job::default()
            };
            self.make_call(Kind::Create, JOB_BY_HAND);
        }
    }

    fn pick<K>(&mut self, from: &Set<K>, count: usize) -> Option<Set<K>> {
        let picked = self.random.choose_multiple(from.iter(), count);
        (picked.len() == count).then(|| picked.into_iter().collect())
    }

    fn fork(&mut self) -> Identity {
        let survives = self
            .random
            .choice([0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 2, u32::MAX])
            .unwrap();
        with_kernel(|kernel| kernel.fork(survives))
    }

    fn is_under_way(&self, number: u32, kinds: &[Kind]) -> bool {
        let mut calls = self.calls.iter().map(|under_way| &under_way.call);
        calls.any(|call| call.number == number && kinds.contains(&call.kind))
    }

    /// Whether a suspension, a resume or a move of the job's present run is under way.
    fn is_being_changed(&self, number: u32) -> bool {
        let run = self.host.mom.job(number).run;
        let mut calls = self.calls.iter().map(|under_way| &under_way.call);
        calls.any(|call| call.kind != Kind::Sweep && (call.number, call.job.run) == (number, run))
    }

    fn make_call(&mut self, kind: Kind, number: u32) {
        let call = Call {
            kind,
            number,
            job: self.host.mom.job(number),
            made: process::uptime(),
        };
        self.diary.push(format!("{call:?}"));
        let (copy, host) = (call.clone(), self.host.clone());
        let thread = Thread::new(move || copy.run(&host));
        self.step(UnderWay {
            call,
            thread,
            delay: 0,
            awaits_next_run: false,
        });
    }

    fn step(&mut self, mut under_way: UnderWay) {
        if !under_way.thread.step() {
            return self.finish(under_way);
        }
        self.note(&under_way.call, "takes a step");
        self.read_syslog();
        self.perhaps_hold_up(&mut under_way);
        self.calls.push(under_way);
    }

    fn perhaps_hold_up(&mut self, under_way: &mut UnderWay) {
        let Call { kind, number, .. } = under_way.call;
        let is_same_run = self.host.mom.job(number).run == under_way.call.job.run;
        let can_meet_next_run = is_same_run
            && matches!(
                kind,
                Kind::Epilogue | Kind::Suspend | Kind::Resume | Kind::Repair
            );
        // A call that is held up with the lock stops all other calls. So that has to be rare.
        match self.random.u8(..200) {
            0..30 if can_meet_next_run && !self.is_locked() => {
                (under_way.awaits_next_run, under_way.delay) = (true, WAIT_FOR_NEXT_RUN);
            }
            30..42 if !self.is_locked() => under_way.delay = self.random.u32(..LONGEST_DELAY),
            42 => under_way.delay = self.random.u32(..LONGEST_DELAY),
            _ => {}
        }
    }

    fn is_locked(&self) -> bool {
        let node = self.host.node();
        node.lock(Deadline::from_now(Duration::ZERO)).is_err()
    }

    fn kill_a_call(&mut self) {
        if let Some(index) = self.random.choice(0..self.calls.len()) {
            let under_way = self.calls.swap_remove(index);
            self.finish(under_way);
        }
    }

    /// Takes the result of a call that has ended, or kills a call that hasn't.
    fn finish(&mut self, UnderWay { call, thread, .. }: UnderWay) {
        let result = thread.finish();
        let log = self.read_syslog();
        let has_succeeded = matches!(result, Some(Ok(true)));
        match result {
            Some(Ok(has_acted)) => self.note_outcome(&call, has_acted),
            Some(Err(error)) => {
                self.note(&call, &format!("fails: {error:#}"));
                if call.kind == Kind::Prologue {
                    self.outcomes.push("refused");
                    promises::check_refused_start(&self.host, &call, log.last().map(|it| &**it));
                }
            }
            None => {
                self.note(&call, "is killed");
                self.outcomes.push("killed");
            }
        }
        self.react(&call, has_succeeded);
    }

    /// What the mom or the admin does once a call is over.
    fn react(&mut self, call: &Call, has_succeeded: bool) {
        let (host, number) = (self.host.clone(), call.number);
        let job = host.mom.job(number);
        match (call.kind, job.state, has_succeeded) {
            _ if job.run != call.job.run => {}
            (Kind::Prologue, State::Starting, true) => self.launch(number, State::Running),
            (Kind::Prologue, State::Starting, false) => {
                exit(job.process);
                host.mom.set_state(number, State::Queued);
            }
            (Kind::Resume, State::Resuming, true) => {
                host.mom.server().job(number).awaits_move = false;
                host.mom.set_state(number, State::Running);
            }
            (Kind::Resume, State::Resuming, false) => host.mom.set_state(number, State::Suspended),
            (Kind::Repair, _, true) => host.mom.server().job(number).awaits_move = false,
            (Kind::Create, State::Queued, true) => self.launch(number, State::MadeByHand),
            _ => {}
        }
    }

    /// Starts the job's task, unless the prologue has already been given the job's process.
    fn launch(&mut self, number: u32, state: State) {
        if self.host.mom.job(number).process.is_none() {
            let task = self.fork();
            let node = self.host.node();
            node.attach(&node.get(&id(number)).unwrap(), task).unwrap();
            self.host.mom.server().job(number).process = Some(task);
        }
        self.host.mom.set_state(number, state);
    }

    fn note_outcome(&mut self, call: &Call, has_acted: bool) {
        let has_both = call.job.memory > 0 && !call.job.gpus.is_empty();
        let outcome = match (call.kind, has_acted) {
            (Kind::Epilogue, false) => "spared",
            (_, false) => "abandoned",
            (Kind::Prologue, _) if has_both => "started with GPUs and a limit",
            (Kind::Prologue, _) => "started",
            (Kind::Epilogue | Kind::Destroy, _) => "ended",
            (Kind::Suspend, _) => "suspended",
            (Kind::Resume, _) => "resumed",
            (Kind::Repair, _) => "moved",
            (Kind::Create, _) => "created",
            (Kind::Sweep, _) => "swept",
        };
        self.note(call, outcome);
        self.outcomes.push(outcome);
    }

    fn note(
        &mut self,
        Call {
            kind, number, job, ..
        }: &Call,
        what: &str,
    ) {
        self.write_in_diary(format!(
            "  {kind:?} of job {number}, run {}: {what}",
            job.run
        ));
    }

    /// Returns the lines that are new since the last reading.
    fn read_syslog(&mut self) -> Vec<String> {
        let lines = with_kernel(|kernel| std::mem::take(&mut kernel.syslog));
        for line in &lines {
            self.write_in_diary(format!("    syslog: {line}"));
        }
        lines
    }

    fn write_in_diary(&mut self, line: String) {
        let telling = TELLING_WORDS
            .iter()
            .filter(|(words, _)| line.contains(words));
        self.outcomes.extend(telling.map(|(_, outcome)| outcome));
        self.diary.push(line);
    }
}

fn exit(process: Option<Identity>) {
    if let Some(process) = process {
        with_kernel(|kernel| kernel.processes.remove(&process.pid));
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if thread::panicking() {
            println!("{}\nMODEL_SEED={}", self.diary.join("\n"), self.seed);
        }
        // The calls share the temporary directory, which is removed once they are all gone.
        for under_way in self.calls.drain(..) {
            under_way.thread.finish();
        }
    }
}
