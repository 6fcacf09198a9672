//! The log of the commands that a mom calls. They need syslog because a mom throws away their output
//! on a job's other nodes, and because PBS's accounting log doesn't record a job's CPUs.

#[path = "../../../hooks/syslog.rs"]
mod socket;

use std::ffi::c_int;

use crate::text::printable;

pub fn error(message: &str) {
    send(libc::LOG_ERR, message);
}

pub fn warning(message: &str) {
    send(libc::LOG_WARNING, message);
}

pub fn info(message: &str) {
    send(libc::LOG_INFO, message);
}

/// An error has its cure on a second, indented line. In the log, both are on one line.
fn send(severity: c_int, message: &str) {
    socket::send(severity, &printable(&message.replace("\n  ", "; ")));
}
