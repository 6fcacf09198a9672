//! The helper's entry point and its system calls. All decisions are made in `main.rs`.

use alloc::{ffi::CString, format, string::String, vec::Vec};
use core::{
    ffi::{CStr, c_char, c_int},
    mem::zeroed,
    ptr::null_mut,
};

use super::Result;

pub const CAP_SYS_NICE: u32 = 1 << 23;
const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
const PAGE: usize = 4096;

#[unsafe(no_mangle)]
extern "C" fn main(count: c_int, words: *const *const c_char) -> c_int {
    // SAFETY: the C library passes `count` strings that last as long as the process.
    let word = |index| {
        unsafe { CStr::from_ptr(*words.add(index)) }
            .to_str()
            .unwrap_or("")
    };
    let arguments: Vec<_> = (1..count as usize).map(word).collect();
    let Err(message) = super::join(&arguments) else {
        return 0;
    };
    die_in_a_second();
    let _ = File(libc::STDERR_FILENO).write(&format!("cpusetctl-join: {message}\n"));
    1
}

/// Has the kernel kill the helper in a second. Standard error belongs to the caller, and can be a full
/// pipe. Writing to it would then leave a process that waits for ever, and that only root can kill.
fn die_in_a_second() {
    // SAFETY: zeros are a valid signal set, and no handler is installed.
    unsafe {
        let mut alarm = zeroed();
        libc::sigaddset(&mut alarm, libc::SIGALRM);
        libc::signal(libc::SIGALRM, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, &alarm, null_mut());
        libc::alarm(1);
    }
}

/// Drops what the helper has inherited from its caller, except for the standard streams.
///
/// Kernels before 5.9 lack close_range, so the descriptors stay open there. That does no harm, since
/// the helper neither uses them nor starts another program.
pub fn drop_environment_and_descriptors() {
    // SAFETY: the helper has one thread, and has opened nothing yet.
    unsafe {
        libc::clearenv();
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
    }
}

pub fn real_uid() -> libc::uid_t {
    // SAFETY: the call has no arguments.
    unsafe { libc::getuid() }
}

pub fn parent() -> libc::pid_t {
    // SAFETY: the call has no arguments.
    unsafe { libc::getppid() }
}

pub fn block_signals() -> Result<()> {
    // SAFETY: zeros are a valid signal set.
    let result = unsafe {
        let mut all = zeroed();
        libc::sigfillset(&mut all);
        libc::sigprocmask(libc::SIG_BLOCK, &all, null_mut())
    };
    checked(result as isize).map(drop)
}

pub fn become_root() -> Result<()> {
    // SAFETY: the call takes no pointer.
    checked(unsafe { libc::setresuid(0, 0, 0) } as isize).map(drop)
}

/// Drops every capability that is not in `mask`, for good.
pub fn keep_only_capabilities(mask: u32) -> Result<()> {
    let mut header = [CAPABILITY_VERSION_3, 0];
    // The kernel takes the effective, permitted and inheritable sets of capabilities 0 to 31, and then
    // the same three sets of the capabilities from 32 on.
    let sets = [mask, mask, 0, 0, 0, 0];
    // SAFETY: both arrays have the layout of the kernel's structures.
    checked(unsafe { libc::syscall(libc::SYS_capset, &raw mut header, &raw const sets) } as isize)
        .map(drop)
}

/// If `path` is a symbolic link, this describes the link and not its target.
pub fn owner_and_mode(path: &str) -> Result<(libc::uid_t, libc::mode_t)> {
    // SAFETY: zeros are a valid `stat`, and the path ends with a NUL.
    unsafe {
        let mut found: libc::stat = zeroed();
        checked(libc::lstat(c_path(path)?.as_ptr(), &mut found) as isize)?;
        Ok((found.st_uid, found.st_mode))
    }
}

/// One call reads the whole target, since Linux allows no target as long as `PAGE`.
pub fn read_link(path: &str) -> Result<String> {
    let (path, mut target) = (c_path(path)?, [0u8; PAGE]);
    // SAFETY: the kernel writes at most `PAGE` bytes.
    let length =
        checked(unsafe { libc::readlink(path.as_ptr(), target.as_mut_ptr().cast(), PAGE) })?;
    Ok(String::from_utf8_lossy(&target[..length]).into_owned())
}

pub fn read(path: &str) -> Result<String> {
    let file = File::open(path, libc::O_RDONLY)?;
    let (mut bytes, mut page) = (Vec::new(), [0u8; PAGE]);
    loop {
        // SAFETY: the kernel writes at most `PAGE` bytes.
        match checked(unsafe { libc::read(file.0, page.as_mut_ptr().cast(), PAGE) })? {
            0 => return Ok(String::from_utf8_lossy(&bytes).into_owned()),
            length => bytes.extend_from_slice(&page[..length]),
        }
    }
}

pub struct File(c_int);

impl File {
    /// Opens a file that exists, and never creates one.
    pub fn for_writing(path: &str) -> Result<Self> {
        Self::open(path, libc::O_WRONLY)
    }

    fn open(path: &str, flags: c_int) -> Result<Self> {
        let path = c_path(path)?;
        // SAFETY: the path ends with a NUL.
        let descriptor = checked(unsafe { libc::open(path.as_ptr(), flags) } as isize)?;
        Ok(Self(descriptor as c_int))
    }

    /// Writes `text` in one system call. A cgroup's control file takes all of it or nothing.
    pub fn write(&self, text: &str) -> Result<()> {
        // SAFETY: the kernel reads at most the text's length.
        checked(unsafe { libc::write(self.0, text.as_ptr().cast(), text.len()) }).map(drop)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: nothing else uses the descriptor.
        unsafe { libc::close(self.0) };
    }
}

fn c_path(path: &str) -> Result<CString> {
    CString::new(path).map_err(|_| "a path holds a NUL".into())
}

/// Turns a system call's negative result into the text of `errno`.
fn checked(result: isize) -> Result<usize> {
    // SAFETY: errno is always there, and strerror returns a string for any number.
    let cause = || unsafe { CStr::from_ptr(libc::strerror(*libc::__errno_location())) };
    usize::try_from(result).map_err(|_| cause().to_string_lossy().into_owned())
}

/// What the standard library would otherwise provide: the C libraries, a heap and a panic handler.
#[cfg(panic = "abort")]
mod runtime {
    use core::alloc::{GlobalAlloc, Layout};

    #[cfg_attr(
        not(target_feature = "crt-static"),
        link(name = "c"),
        link(name = "gcc_s")
    )]
    #[cfg_attr(
        target_feature = "crt-static",
        link(name = "c", kind = "static", modifiers = "-bundle"),
        link(name = "gcc_eh", kind = "static", modifiers = "-bundle"),
        link(name = "gcc", kind = "static", modifiers = "-bundle"),
        // libc is named again because the linker reads each archive only once, and on ARM libgcc's
        // atomic operations call back into libc.
        link(name = "c", kind = "static", modifiers = "-bundle")
    )]
    unsafe extern "C" {}

    #[global_allocator]
    static HEAP: Heap = Heap;

    struct Heap;

    // SAFETY: memalign honours the size and the alignment, or returns null.
    unsafe impl GlobalAlloc for Heap {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            unsafe { libc::memalign(layout.align(), layout.size()).cast() }
        }

        unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
            unsafe { libc::free(block.cast()) }
        }
    }

    /// The precompiled `alloc` crate refers to this symbol. It is never called, since nothing unwinds.
    #[unsafe(no_mangle)]
    extern "C" fn rust_eh_personality() {}

    #[panic_handler]
    fn panic(_: &core::panic::PanicInfo) -> ! {
        // SAFETY: the call has no arguments.
        unsafe { libc::abort() }
    }
}
