//! Tests that span the crates.

mod fuzz;
