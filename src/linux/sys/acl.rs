//! Uses a POSIX ACL to let one user read a file. Root still owns the file, so the user can't change
//! it.

use std::{fs::File, io};

use rustix::fs::{XattrFlags, fsetxattr};

pub const READ: u16 = 4;
pub const READ_AND_SEARCH: u16 = 5;

/// Replaces the file's permissions. The user `uid` gets `rights`, the owner gets `rights` and may
/// also write, and nobody else gets anything. `linux/posix_acl_xattr.h` defines the attribute's
/// layout.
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
    Ok(fsetxattr(
        file,
        "system.posix_acl_access",
        &acl,
        XattrFlags::empty(),
    )?)
}
