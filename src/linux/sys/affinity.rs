//! Since Linux 6.2 a process keeps its own affinity when it enters a cpuset, so the job of a
//! pinned mom would get only the CPUs that both have. The starter shares this file.

use nix::{errno::Errno, libc};

/// Room for the 8,192 CPUs that Linux can be built for; a `cpu_set_t` ends at 1,024.
pub type Mask = [u64; 128];

/// Lets a thread (0 for the caller) use all of its cpuset.
pub fn reset(thread: i32) -> nix::Result<()> {
    set(thread, &[u64::MAX; 128])
}

#[allow(unsafe_code)]
pub fn set(thread: i32, mask: &Mask) -> nix::Result<()> {
    // SAFETY: the kernel reads at most the given size from the array.
    let result = unsafe {
        libc::syscall(
            libc::SYS_sched_setaffinity,
            thread,
            size_of_val(mask),
            mask.as_ptr(),
        )
    };
    Errno::result(result).map(drop)
}
