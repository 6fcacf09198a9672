//! Loads, attaches and lists BPF device programs. On cgroup v2, such a program decides which
//! devices the processes of a cgroup may open.

// No crate does this without a C library or a compiled object file.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

use nix::libc;
use rustix::process::{Resource, Rlimit, setrlimit};

const PROG_LOAD: u32 = 5;
const PROG_ATTACH: u32 = 8;
const PROG_DETACH: u32 = 9;
const PROG_GET_FD_BY_ID: u32 = 13;
const OBJ_GET_INFO_BY_FD: u32 = 15;
const PROG_QUERY: u32 = 16;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
/// Lets child cgroups attach programs of their own, as container runtimes do. A device can then be
/// opened only if every program allows it.
const ALLOW_MULTI: u32 = 2;
/// The kernel attaches at most this many programs to one cgroup.
const MAX_PROGRAMS: usize = 64;
/// The bytes of `struct bpf_prog_info` that hold the program's name.
const NAME: std::ops::Range<usize> = 64..80;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    value: u32,
}

impl Instruction {
    pub fn new(code: u8, target: u8, source: u8, offset: i16, value: u32) -> Self {
        let (low, high) = if cfg!(target_endian = "little") {
            (target, source)
        } else {
            (source, target)
        };
        Self {
            code,
            registers: high << 4 | low,
            offset,
            value,
        }
    }
}

pub struct Program(OwnedFd);

impl Program {
    /// Loads a device program into the kernel. `name` has at most 15 letters, digits and
    /// underscores.
    pub fn load(name: &str, instructions: &[Instruction]) -> io::Result<Self> {
        let mut request = Request::of(&[PROG_TYPE_CGROUP_DEVICE, instructions.len() as u32]);
        request.put_pointer(8, instructions.as_ptr());
        request.put_pointer(16, c"MIT".as_ptr());
        request.put(48, name.as_bytes());
        // The kernel's verifier gives up with EAGAIN whenever a signal is pending.
        for _ in 0..4 {
            match request.open(PROG_LOAD) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                done => return done,
            }
        }
        request.open(PROG_LOAD)
    }

    /// The device programs that are attached to a cgroup, without those that it inherits. `cgroup`
    /// is the cgroup's open directory.
    pub fn attached_to(cgroup: &File) -> io::Result<Vec<Self>> {
        let mut ids = [0u32; MAX_PROGRAMS];
        let mut request = Request::of(&[cgroup.as_raw_fd() as u32, ATTACH_CGROUP_DEVICE]);
        request.put_pointer(16, ids.as_mut_ptr());
        request.put(24, &(MAX_PROGRAMS as u32).to_ne_bytes());
        request.send(PROG_QUERY)?;
        let found = ids.into_iter().take_while(|&id| id != 0);
        found
            .map(|id| Request::of(&[id]).open(PROG_GET_FD_BY_ID))
            .collect()
    }

    pub fn name(&self) -> io::Result<String> {
        let mut facts = [0u8; NAME.end];
        let mut request = Request::of(&[self.0.as_raw_fd() as u32, NAME.end as u32]);
        request.put_pointer(8, facts.as_mut_ptr());
        request.send(OBJ_GET_INFO_BY_FD)?;
        Ok(String::from_utf8_lossy(&facts[NAME])
            .trim_end_matches('\0')
            .to_owned())
    }

    /// Attaches the program. It stays in force after we exit, until the cgroup is removed.
    pub fn attach(&self, cgroup: &File) -> io::Result<()> {
        self.change(PROG_ATTACH, cgroup, ALLOW_MULTI)
    }

    pub fn detach(&self, cgroup: &File) -> io::Result<()> {
        self.change(PROG_DETACH, cgroup, 0)
    }

    fn change(&self, command: u32, cgroup: &File, flags: u32) -> io::Result<()> {
        let [cgroup, program] = [cgroup.as_raw_fd(), self.0.as_raw_fd()].map(|fd| fd as u32);
        Request::of(&[cgroup, program, ATTACH_CGROUP_DEVICE, flags])
            .send(command)
            .map(drop)
    }
}

/// Lifts this process's limit on locked memory. Before Linux 5.11, all of root's BPF programs
/// together count against that limit.
pub fn lift_memory_limit() {
    let unlimited = Rlimit {
        current: None,
        maximum: None,
    };
    // If this fails, the old limit stays, and that is usually enough.
    let _ = setrlimit(Resource::Memlock, unlimited);
}

/// The argument of bpf(2), `union bpf_attr`. Fields are set by their offsets in `linux/bpf.h`. The
/// kernel requires all other bytes to be zero.
struct Request([u8; 128]);

impl Request {
    /// A request that starts with these 32-bit fields.
    fn of(words: &[u32]) -> Self {
        let mut request = Self([0; 128]);
        for (index, word) in words.iter().enumerate() {
            request.put(4 * index, &word.to_ne_bytes());
        }
        request
    }

    fn put(&mut self, offset: usize, bytes: &[u8]) {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Stores a pointer in the field at `offset`.
    fn put_pointer<T>(&mut self, offset: usize, to: *const T) {
        self.put(offset, &(to as u64).to_ne_bytes());
    }

    fn send(&mut self, command: u32) -> io::Result<i32> {
        // SAFETY: each caller keeps alive the buffers that the request points to, and has put their
        // lengths into the request.
        match unsafe { libc::syscall(libc::SYS_bpf, command, self.0.as_mut_ptr(), self.0.len()) } {
            -1 => Err(io::Error::last_os_error()),
            result => Ok(result as i32),
        }
    }

    /// Sends a command that returns a program's file descriptor.
    fn open(&mut self, command: u32) -> io::Result<Program> {
        // SAFETY: these commands return a new descriptor.
        self.send(command)
            .map(|fd| Program(unsafe { OwnedFd::from_raw_fd(fd) }))
    }
}
