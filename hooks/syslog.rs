//! Sends one line to syslog. `cpusetctl`, the starter and the setuid helper all compile this file.
//! The helper has no standard library, so this file uses only `core`, `alloc` and `libc`.
//!
//! The C library's `syslog` waits for ever if the log daemon has stopped reading, and would then
//! hang every job's start. `send` drops the line instead.

extern crate alloc;

use alloc::format;
use core::{ffi::c_int, mem::zeroed};

/// How long a line waits for room in the log daemon's queue, which a burst of jobs can fill.
const LONGEST_WAIT: libc::timeval = libc::timeval {
    tv_sec: 0,
    tv_usec: 200_000,
};

/// `severity` is a constant such as `libc::LOG_ERR`. The caller has to keep control characters out
/// of `message`. Failures are ignored, since a node without a log still has to run jobs.
#[allow(unsafe_code)]
pub fn send(severity: c_int, message: &str) {
    // SAFETY: zeros are a valid address, and the path leaves a NUL at its end. Each pointer is passed
    // with the size of what it points to. Nothing else uses the socket.
    unsafe {
        let (priority, pid) = (libc::LOG_DAEMON | severity, libc::getpid());
        let line = format!("<{priority}>cpusetctl[{pid}]: {message}");

        let mut address: libc::sockaddr_un = zeroed();
        address.sun_family = libc::AF_UNIX as _;
        for (place, byte) in address.sun_path.iter_mut().zip(b"/dev/log") {
            *place = *byte as _;
        }

        let socket = libc::socket(libc::AF_UNIX, libc::SOCK_DGRAM | libc::SOCK_CLOEXEC, 0);
        if socket < 0 {
            return;
        }
        let wait = LONGEST_WAIT;
        let has_time_limit = libc::setsockopt(
            socket,
            libc::SOL_SOCKET,
            libc::SO_SNDTIMEO,
            (&raw const wait).cast(),
            size_of_val(&wait) as _,
        ) == 0;
        if has_time_limit {
            libc::sendto(
                socket,
                line.as_ptr().cast(),
                line.len(),
                0,
                (&raw const address).cast(),
                size_of_val(&address) as _,
            );
        }
        libc::close(socket);
    }
}
