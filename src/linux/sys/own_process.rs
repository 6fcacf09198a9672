//! Changes where the calling process runs, and replaces it with another program. Only
//! `cpusetctl bind` uses this file, and as the job's user.

use std::{
    ffi::{CString, OsString},
    io,
    os::unix::ffi::OsStringExt,
    sync::atomic::{AtomicUsize, Ordering},
};

use nix::{errno::Errno, libc, unistd};

use super::affinity::{self, Mask};
use crate::sets::Cpus;

/// What our caller has set SIGPIPE to: the default, or ignored.
static CALLERS_SIGPIPE: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

/// Rust sets SIGPIPE to be ignored before `main` begins, and a later program would inherit that. The
/// C library calls this function earlier still.
#[allow(unsafe_code)]
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn note_sigpipe() {
        // SAFETY: this installs no handler, and `main` is about to ignore the signal anyway.
        let before = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        CALLERS_SIGPIPE.store(before, Ordering::Relaxed);
    }
    note_sigpipe
};

/// Lets the process use all the CPUs and memory nodes of its cpuset again.
pub fn unbind() -> nix::Result<()> {
    affinity::reset_memory_policy();
    affinity::reset(0)
}

/// The CPUs that the process may run on now.
#[allow(unsafe_code)]
pub fn cpus() -> nix::Result<Cpus> {
    let mut mask: Mask = [0; _];
    // SAFETY: the kernel writes at most the given size into the array.
    let bytes = Errno::result(unsafe {
        libc::syscall(
            libc::SYS_sched_getaffinity,
            0,
            size_of_val(&mask),
            mask.as_mut_ptr(),
        )
    })?;
    let is_set = |cpu: &u32| mask[*cpu as usize / 64] >> (cpu % 64) & 1 == 1;
    Ok((0..bytes as u32 * 8).filter(is_set).collect())
}

/// `cpus` have to be among those of [`cpus`].
pub fn bind_to(cpus: &Cpus) -> nix::Result<()> {
    let mut mask: Mask = [0; _];
    for cpu in cpus.iter() {
        mask[cpu as usize / 64] |= 1 << (cpu % 64);
    }
    affinity::set(0, &mask)
}

/// Becomes `command`, which is searched for in `PATH`. Returns only if that fails. The standard
/// library's `exec` wouldn't do, because it resets SIGPIPE and sorts the environment.
#[allow(unsafe_code)]
pub fn replace_with(command: &[OsString], variables: Vec<(OsString, OsString)>) -> io::Error {
    // What came from the kernel as an argument or a variable has no NUL in it.
    let for_c = |word: OsString| CString::new(word.into_vec()).unwrap_or_default();
    let words: Vec<_> = command.iter().cloned().map(for_c).collect();
    let assignment = |(mut name, value): (OsString, OsString)| {
        name.extend(["=".into(), value]);
        for_c(name)
    };
    let variables: Vec<_> = variables.into_iter().map(assignment).collect();
    // SAFETY: the value is `SIG_DFL` or `SIG_IGN`, since no handler outlives the start of a program.
    unsafe { libc::signal(libc::SIGPIPE, CALLERS_SIGPIPE.load(Ordering::Relaxed)) };
    let Err(errno) = unistd::execvpe(&words[0], &words, &variables);
    errno.into()
}
