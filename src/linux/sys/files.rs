//! File operations whose errors name the operation and the path.

use std::{
    ffi::OsString,
    fs::{self, File, OpenOptions},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nix::libc::ENODEV;
use procfs::FromRead;

const USUAL_SIZE: usize = 1024;

/// `None` for what isn't there. A cgroup that is removed while it is being read gives ENODEV.
pub fn optional<T>(result: io::Result<T>, operation: &str, path: &Path) -> Result<Option<T>> {
    match result {
        Err(error)
            if error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(ENODEV) =>
        {
            Ok(None)
        }
        other => other
            .map(Some)
            .with_context(|| format!("can't {operation} {}", path.display())),
    }
}

pub fn read(path: &Path) -> Result<Option<String>> {
    // `fs::read` would ask for the size, which the kernel's files don't tell, and then read in
    // small steps.
    let mut bytes = Vec::with_capacity(USUAL_SIZE);
    let read = File::open(path).and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes));
    Ok(optional(read, "read", path)?.map(|_| String::from_utf8_lossy(&bytes).into_owned()))
}

pub fn read_procfs<T: FromRead>(path: &Path) -> Result<Option<T>> {
    let parsed = read(path)?.map(|text| T::from_read(text.as_bytes()));
    parsed
        .transpose()
        .with_context(|| format!("can't read {}", path.display()))
}

/// The names in a directory; none if it is missing.
pub fn names(directory: &Path) -> Result<Vec<String>> {
    let names = fs::read_dir(directory).and_then(|entries| {
        entries
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    });
    Ok(optional(names, "list", directory)?.unwrap_or_default())
}

pub fn remove(path: &Path) -> Result<()> {
    optional(fs::remove_file(path), "remove", path).map(drop)
}

/// Returns whether the directory had to be made.
pub fn make_directory(path: &Path) -> Result<bool> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
        other => other
            .map(|()| true)
            .with_context(|| format!("can't create {}", path.display())),
    }
}

/// Has `make` build the new file under another name, so that readers see the old one or the new.
/// `make` must refuse a name that is taken.
pub fn replace_with(path: &Path, make: impl Fn(&Path) -> io::Result<()>) -> Result<()> {
    let draft = draft_of(path);
    let made = match make(&draft) {
        // A killed call has left it behind.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            fs::remove_file(&draft).and_then(|()| make(&draft))
        }
        made => made,
    };
    made.and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
        .with_context(|| format!("can't write {}", path.display()))
}

/// Refuses a name that is taken.
pub fn create(path: &Path, mode: u32) -> io::Result<File> {
    OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(mode)
        .open(path)
}

pub fn replace(path: &Path, content: &[u8]) -> Result<()> {
    replace_with(path, |draft| create(draft, 0o644)?.write_all(content))
}

/// Whether that is why one of these operations has failed.
pub fn is_denied(error: &anyhow::Error) -> bool {
    let cause = error.downcast_ref::<io::Error>();
    cause.is_some_and(|cause| cause.kind() == ErrorKind::PermissionDenied)
}

pub fn draft_of(path: &Path) -> PathBuf {
    let mut name = OsString::from(".");
    name.push(path.file_name().unwrap_or_default());
    name.push(".new");
    path.with_file_name(name)
}
