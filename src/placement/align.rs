//! Chooses among the free units.

use super::{Request, memory::Room};
use crate::{machine::Machine, sets::Cpus};

pub struct Wish<'a> {
    /// How many of the free units to choose; never more than there are.
    pub count: usize,
    /// CPUs that the job has anyway. Their NUMA nodes cost nothing more.
    pub settled: &'a Cpus,
    pub request: &'a Request,
    pub room: &'a Room,
}

pub struct Choice<'a> {
    pub units: Vec<&'a Cpus>,
    pub why: String,
}

pub fn choose<'a>(_machine: &Machine, free: &[&'a Cpus], wish: &Wish) -> Choice<'a> {
    Choice { units: free[..wish.count].to_vec(), why: "the lowest that are free".to_owned() }
}
