//! Compares what the server shows with what the kernel enforces, and counts who holds which CPUs.
//!
//! Start with `compare`, which gives the verdicts of `audit`, `show` and `reconcile` alike. The
//! code here does no I/O and reads no text: the caller hands it jobs, nodes and reports as values.

mod compare;
mod cpusets;
mod finding;
pub mod fleet;
mod held;
mod hosts;
mod job_record;
mod judge;
mod outcome;
mod overlap;
pub mod room;
mod roster;
mod sides;
pub mod usage;

pub use compare::compare;
pub use cpusets::Cpuset;
pub use finding::{Finding, Kind, LimitOrigin};
pub use hosts::{UnusableNode, unusable_nodes};
pub use job_record::{JobRecord, JobRecords};
pub use outcome::{Audit, Sighting, UncheckedNode};
pub use sides::{KernelSide, ListedCpuset, Scope, ServerSide};
