//! Starts, moves, ends and reaps the jobs on one node. This is the code that runs as root before
//! and after every job. It is the same for Torque and for OpenPBS.
//!
//! # A job's life
//!
//! There is no daemon. The mom calls cpusetctl at a job's start and at its end, and each call reads
//! the node afresh. Many calls can run at once, and any call can be killed at any point.
//!
//! 1. **Start.** The prologue calls `Node::start`. That chooses the job's CPUs, writes the job's
//!    record, makes its cgroup, and has the server show the layout. Last it issues the job's
//!    ticket.
//! 2. **Tasks.** Each task joins the job's cgroup before it runs, and is refused if the job has no
//!    ticket. Under Torque our job starter (`hooks/starter.rs`) sees to that, and under OpenPBS the
//!    launch hook. The ticket is needed because Torque runs the job even if its prologue was killed.
//! 3. **End.** The epilogue calls `Stop::end`. That withdraws the ticket, kills the job's
//!    processes, reports what they used, removes the cgroup, and last removes the record.
//! 4. **Reaping.** If no epilogue comes, a later call asks the server about the job. Given proof
//!    that the job is over, that call ends the job in the same way.
//!
//! # The order in which to read
//!
//! 1. `node.rs`, `job.rs` and `store/record.rs`: the node, a job on it, and what is stored about a
//!    job.
//! 2. `gate.rs`: the lock, and the changes that can be made to a job.
//! 3. `start/mod.rs`, then `place.rs`, `read.rs` and `plan.rs` beside it: a start.
//! 4. `stop/mod.rs`, then `round.rs`, `kill.rs` and `plan.rs` beside it: an end.
//! 5. `reap/mod.rs` and `reap/plan.rs`: reaping.
//! 6. `health/mod.rs`: how a node that can't start jobs says so.
//!
//! The other files serve one step each, and can be read when that step is reached. Every `plan.rs`
//! only decides: it reads no file and changes nothing. Files named `tests.rs` or `testing.rs`, and
//! `model/`, are for tests. Other crates do most system calls (`cpusetctl-linux`), choose CPUs
//! (`cpusetctl-place`), parse the settings (`cpusetctl-settings`) and talk to PBS (behind the
//! traits in `mom.rs` and `server.rs`).
//!
//! # The words of PBS
//!
//! - **server**: pbs_server, which grants jobs their nodes. Its **clients** are programs such as
//!   `qstat` and `pbsnodes`.
//! - **mom**: pbs_mom, the daemon that runs the jobs on a node. Its **home** is its directory, such
//!   as `/var/spool/torque`.
//! - **sister**: any node of a job other than the first. The job's script runs only on the first
//!   node.
//! - **prologue**, **epilogue**: the mom's calls to us before and after a job, on each of the job's
//!   nodes. Under OpenPBS they are events of a **hook**.
//! - **task**: a process that the mom starts for a job: the job's script, or for example an MPI
//!   rank.
//! - **slot**: Torque numbers a node's places from 0 to `np` - 1, and grants a job some of these
//!   numbers. In `exec_host`, `n1/2-3` means slots 2 and 3 of node n1. OpenPBS grants only a count
//!   of CPUs.
//! - **vnode**: a part of a host that OpenPBS schedules by itself.
//!
//! # Our own words
//!
//! - **run**: one attempt to run a job. A job that is requeued keeps its id and begins a new run.
//! - **leader**: the mom's child process that becomes the job's script.
//! - **grant**: what the server has given a job on this node. The job's **share** is the part of
//!   its memory request that falls on this node.
//! - **unit**: the CPUs that one slot stands for: one hardware thread, or a whole core. The **slot
//!   map** lists each slot's unit.
//! - **layout**: the CPUs and memory (NUMA) nodes that we give a job. To **publish** a layout is to
//!   have the server show it: in the job's comment on Torque, and in its resources on OpenPBS.
//! - **relocation**: placing a run that is already here anew, as on a resume or a resize.
//! - **parent**: the cpuset that contains all jobs' cpusets.
//! - **store**: our files in `/run/cpusetctl`.
//! - **record**: a job's file in the store. It has what the kernel can't hold, such as the job's
//!   owner and slots.
//! - **facts**: the store's file about the node as a whole, `node.json`.
//! - **ticket**: a symbolic link in the store that lets a job's tasks start. Its target is a short
//!   text, which names the cgroup that they join.
//! - **gate**: the node's lock, while a call holds it.
//! - **neighbour**: another job on the node. A **holder** describes the CPUs and memory that a
//!   neighbour keeps from new jobs.
//! - **fence**: with `mems = "local"`, a job may use only some memory nodes. Those nodes are its
//!   fence.
//! - **made by hand**: made by an admin with `cpusetctl create`, and not by the mom.
//! - **unconfined**: running without a cgroup of ours. Jobs that began before `cpusetctl setup` are
//!   unconfined, and so are all jobs in **observe mode**, where we only log what we would do.
//! - **stray**: a job's process that cgroup v1 has moved into the parent, because all of the job's
//!   CPUs went offline.
//! - **kill for memory**: a kill by the kernel's OOM killer.
//! - **missing**: said of a job that is on this node, but that the mom has no file for.
//! - **suspect**: a job that may be dead, so that the server is asked about it.
//! - **stuck**: a job that has ended, but whose cgroup we couldn't empty or remove in time. Usually
//!   its processes survive SIGKILL, for example on a hung mount.
//! - **scope**: on cgroup v2 under systemd, the systemd unit that contains the parent.
//! - **history**: the log in `/var/log/cpusetctl`, with a line for each run that has ended.
//! - **reconcile**: the command `cpusetctl reconcile`, which compares the node with the server and
//!   repairs the differences. It is built on this crate.
//!
//! An error made by `ErrorKind::error` has two texts: the cause, and then the cure. In the cause,
//! "it" is the job, whose id the caller puts in front. `NodeFault::mark` adds to an error what the
//! health check needs to know.

#![forbid(unsafe_code)]

// The crate reaches cgroups, processes, the clock and the hardware through these three modules.
// (One exception: `health/mod.rs` reads the date itself.)
// Its unit tests get fakes instead, so that `model/` can run the real code without root.
#[cfg(not(test))]
use cpusetctl_linux::{cgroup, machine, sys};
#[cfg(test)]
use model::linux::{cgroup, machine, sys};

pub mod controllers;
pub mod gate;
pub mod gpus;
mod grant;
pub mod health;
pub mod history;
pub mod holding;
mod job;
mod job_id;
pub mod memory;
#[cfg(test)]
mod model;
mod mom;
mod mom_home;
mod node;
pub mod ownership;
pub mod parent;
pub mod privacy;
pub mod reap;
mod server;
pub mod start;
pub mod stop;
pub mod store;
pub mod strays;
pub mod testing;

pub use self::{
    grant::{Basis, Grant, GrantedGpus, SHOW_ALL_JOBS, Share, UnknownShare},
    job::{LocalJob, Phase, RunId},
    job_id::JobId,
    mom::{Mom, MomBehaviour},
    mom_home::{MomHome, MomsJobs},
    node::Node,
    server::{Answer, JobOnServer, JobState, NodeListing, Part, ServerView, Whereabouts},
};
