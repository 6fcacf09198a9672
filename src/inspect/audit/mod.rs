//! Compares the server's view with the kernel's, and counts who holds what. Pure.

mod compare;
mod finding;
mod held;
mod hosts;
mod kernel;
mod overlap;
pub mod room;
mod roster;
pub mod usage;

pub use compare::{Audit, Scope, UncheckedNode, audit, audit_telling};
pub use finding::{Finding, Kind, LimitOrigin};
pub use kernel::Claim;
