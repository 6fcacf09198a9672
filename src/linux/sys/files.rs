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

/// Turns "no such file" into `None`, and adds the operation and the path to any other error. ENODEV
/// counts as "no such file", because the kernel returns it when a cgroup is removed during a read.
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

/// Reads a text file, or returns `None` if it is missing. Invalid UTF-8 becomes U+FFFD.
pub fn read(path: &Path) -> Result<Option<String>> {
    // `fs::read` would first ask for the file's size. The kernel's files report no size, so it
    // would then read them in many small steps. `take` avoids that.
    let mut bytes = Vec::with_capacity(USUAL_SIZE);
    let read = File::open(path).and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes));
    Ok(optional(read, "read", path)?.map(|_| String::from_utf8_lossy(&bytes).into_owned()))
}

/// Reads a file in `/proc` and parses it with the `procfs` crate. The crate's own readers fail on
/// invalid UTF-8, which any user can put into a process's name, so the text goes through [`read`].
pub fn read_procfs<T: FromRead>(path: &Path) -> Result<Option<T>> {
    let parsed = read(path)?.map(|text| T::from_read(text.as_bytes()));
    parsed
        .transpose()
        .with_context(|| format!("can't read {}", path.display()))
}

/// The names in a directory. A missing directory counts as empty.
pub fn names(directory: &Path) -> Result<Vec<String>> {
    let names = fs::read_dir(directory).and_then(|entries| {
        entries
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    });
    Ok(optional(names, "list", directory)?.unwrap_or_default())
}

/// Removes a file. A missing file is not an error.
pub fn remove(path: &Path) -> Result<()> {
    optional(fs::remove_file(path), "remove", path).map(drop)
}

/// Makes a directory unless it exists. Returns whether the directory is new.
pub fn make_directory(path: &Path) -> Result<bool> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
        other => other
            .map(|()| true)
            .with_context(|| format!("can't create {}", path.display())),
    }
}

/// Replaces a file atomically, so that readers see either the old file or the whole new file.
/// `make` creates the new file under a temporary name, and must fail if that name already exists.
pub fn replace_with(path: &Path, make: impl Fn(&Path) -> io::Result<()>) -> Result<()> {
    let draft = draft_of(path);
    let made = match make(&draft) {
        // An earlier call was killed, and left its temporary file behind.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            fs::remove_file(&draft).and_then(|()| make(&draft))
        }
        made => made,
    };
    made.and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
        .with_context(|| format!("can't write {}", path.display()))
}

/// Creates a new file, and fails if the name already exists.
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

/// Whether a function of this module failed for lack of permission.
pub fn is_denied(error: &anyhow::Error) -> bool {
    let cause = error.downcast_ref::<io::Error>();
    cause.is_some_and(|cause| cause.kind() == ErrorKind::PermissionDenied)
}

/// The temporary name that [`replace_with`] uses: `.NAME.new`, in the same directory.
pub fn draft_of(path: &Path) -> PathBuf {
    let mut name = OsString::from(".");
    name.push(path.file_name().unwrap_or_default());
    name.push(".new");
    path.with_file_name(name)
}
