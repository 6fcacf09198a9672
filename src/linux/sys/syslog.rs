//! The hooks' log. A sister's output goes nowhere, and the accounting log has no layout.

use std::{os::unix::net::UnixDatagram, time::Duration};

use crate::text::printable;

const DAEMON: u8 = 3 << 3;
/// libc's `syslog` would wait for ever on a log daemon that has stopped reading.
const PATIENCE: Duration = Duration::from_millis(200);

pub fn error(message: &str) {
    send(3, message);
}

pub fn warning(message: &str) {
    send(4, message);
}

pub fn info(message: &str) {
    send(6, message);
}

/// A node without a log still runs jobs.
fn send(severity: u8, message: &str) {
    let message = printable(&message.replace("\n  ", "; "));
    let line = format!(
        "<{}>cpusetctl[{}]: {message}",
        DAEMON | severity,
        std::process::id()
    );
    let _ = UnixDatagram::unbound().and_then(|socket| {
        socket.set_write_timeout(Some(PATIENCE))?;
        socket.send_to(line.as_bytes(), "/dev/log")
    });
}
