//! Tests that span the folders.

mod fuzz;
mod structure;
