//! Sets the CPUs that a thread may run on. The starter compiles this file too.
//!
//! Since Linux 6.2, a process keeps its own affinity when it enters a cpuset. A job inherits its
//! affinity from pbs_mom. If the mom is pinned and the affinity isn't reset, the job gets only the
//! CPUs that are both in the mom's affinity and in the cpuset.

use nix::{errno::Errno, libc};

/// One bit for each of the 8,192 CPUs that Linux can be built for. The masks of libc, nix and
/// rustix end at 1,024 CPUs, which is why this file makes the system call itself.
pub type Mask = [u64; 128];

/// Lets a thread run on every CPU of its cpuset. Thread 0 is the caller.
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

/// A process inherits its parent's memory policy too. If the mom is bound to one NUMA node, the job
/// would be as well.
#[allow(unsafe_code)]
pub fn reset_memory_policy() {
    // SAFETY: the default policy takes no node mask. The call fails only on a kernel without NUMA.
    unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_DEFAULT, 0usize, 0usize) };
}
