//! Runs each call of cpusetctl in a thread, but lets only the thread that has the baton run. The
//! model decides who gets the baton next, so the same seed always gives the same order.

use std::{
    cell::OnceCell,
    panic::resume_unwind,
    sync::mpsc::{Receiver, Sender, channel},
    thread::{self, JoinHandle},
};

use super::linux;

/// One end of the line between the model and a call.
struct Baton {
    give: Sender<()>,
    take: Receiver<()>,
}

thread_local! {
    static CALLS_END: OnceCell<Baton> = const { OnceCell::new() };
}

/// The panic with which a killed call unwinds. That only lets go of the node's lock, as the kernel
/// does for a process that is killed.
struct Killed;

/// Ends a call's step, and waits for its next turn. Outside a call this does nothing.
pub fn hand_on() {
    CALLS_END.with(|baton| {
        if let Some(baton) = baton.get()
            && (baton.give.send(()).is_err() || baton.take.recv().is_err())
        {
            resume_unwind(Box::new(Killed));
        }
    });
}

pub struct Thread<T> {
    baton: Baton,
    handle: JoinHandle<T>,
}

impl<T: Send + 'static> Thread<T> {
    /// `work` begins at the first `step`, and shares the caller's fake kernel.
    pub fn new(work: impl FnOnce() -> T + Send + 'static) -> Self {
        let ((give, calls_take), (calls_give, take)) = (channel(), channel());
        let kernel = linux::shared_kernel();
        let handle = thread::spawn(move || {
            linux::use_kernel(kernel);
            calls_take.recv().expect("each call takes a first step");
            let baton = Baton {
                give: calls_give,
                take: calls_take,
            };
            CALLS_END.with(|end| _ = end.set(baton));
            work()
        });
        let baton = Baton { give, take };
        Self { baton, handle }
    }

    /// Lets the call run until it hands the baton on. Returns false if the call has ended instead.
    pub fn step(&self) -> bool {
        self.baton.give.send(()).is_ok() && self.baton.take.recv().is_ok()
    }

    /// Returns the call's result. A call that hasn't ended yet is killed, and gives `None`.
    pub fn finish(self) -> Option<T> {
        drop(self.baton);
        match self.handle.join() {
            Ok(result) => Some(result),
            Err(panic) if panic.is::<Killed>() => None,
            Err(panic) => resume_unwind(panic),
        }
    }
}
