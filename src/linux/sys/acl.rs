//! Lets one user read a file that stays root's, so that the user can't change it.

use std::{fs::File, io, os::fd::AsRawFd};

use nix::{errno::Errno, libc};

pub const READ: u16 = 4;
pub const READ_AND_SEARCH: u16 = 5;

/// Replaces the file's permissions: its owner can write too, `uid` gets `rights`, and nobody else
/// gets any. The layout of the attribute is that of `linux/posix_acl_xattr.h`.
#[allow(unsafe_code)]
pub fn open_to_one_user(file: &File, uid: u32, rights: u16) -> io::Result<()> {
    const VERSION: u32 = 2;
    const WRITE: u16 = 2;
    let [owner, user, group, mask, others]: [u16; 5] = [0x01, 0x02, 0x04, 0x10, 0x20];
    let mut acl = Vec::from(VERSION.to_le_bytes());
    for (tag, rights, id) in [
        (owner, rights | WRITE, u32::MAX),
        (user, rights, uid),
        (group, 0, u32::MAX),
        (mask, rights, u32::MAX),
        (others, 0, u32::MAX),
    ] {
        acl.extend([tag.to_le_bytes(), rights.to_le_bytes()].concat());
        acl.extend(id.to_le_bytes());
    }
    let name = c"system.posix_acl_access";
    // SAFETY: the kernel only reads the name, and `acl` up to its length.
    let result = unsafe {
        libc::fsetxattr(
            file.as_raw_fd(),
            name.as_ptr(),
            acl.as_ptr().cast(),
            acl.len(),
            0,
        )
    };
    Ok(Errno::result(result).map(drop)?)
}
