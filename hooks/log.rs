//! The log of the starter and its helper. A task's standard error reaches only its user, and on a
//! sister often no one.

use std::os::unix::net::UnixDatagram;

pub fn error(job: &str, message: &str) {
    let line = format!(
        "<27>cpusetctl: job {:.240}: {message}",
        job.escape_debug().to_string()
    );
    let _ = UnixDatagram::unbound().and_then(|socket| {
        socket.set_nonblocking(true)?;
        socket.send_to(line.as_bytes(), "/dev/log")
    });
}
