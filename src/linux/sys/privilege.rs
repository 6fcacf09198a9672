//! Limits what cpusetctl does as root: it clears its environment, drops capabilities, and checks
//! that only root can change the files that it reads or runs. Every trust check of the main program
//! is here.

use std::{
    env, fs,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use caps::{CapSet, Capability, CapsHashSet};
use nix::{
    libc,
    sys::stat::{Mode, umask},
    unistd::{self, Gid, geteuid},
};

use crate::{
    problem::{ErrorKind, Subject},
    text::shell_word,
};

/// The capabilities that root keeps.
const NEEDED: [Capability; 7] = [
    // To make cgroups in the root of a hierarchy, which has mode 0555.
    Capability::CAP_DAC_OVERRIDE,
    // To kill users' processes when their job ends.
    Capability::CAP_KILL,
    // To set the affinity of users' processes.
    Capability::CAP_SYS_NICE,
    // To read pbs_mom's `/proc/PID/exe`, and to see all of `/proc` when it is mounted with
    // `hidepid`.
    Capability::CAP_SYS_PTRACE,
    // For momctl and pbs_iff, which prove that they run as root by binding to a low port.
    Capability::CAP_NET_BIND_SERVICE,
    // For a child process to act as a job's owner: see `become_user`.
    Capability::CAP_SETUID,
    Capability::CAP_SETGID,
];
/// The capabilities needed to set or read a cgroup's device rule, which hides GPUs. They are in
/// effect only inside [`with_device_capabilities`].
const FOR_DEVICES: [Capability; 2] = [Capability::CAP_SYS_ADMIN, Capability::CAP_NET_ADMIN];
/// What is done as a user is done with this group, and with none of the user's. Finding those could wait
/// for a name service.
const NO_GROUP: Gid = Gid::from_raw(65534);
const MAX_LINKS: usize = 40;

/// The environment variables that [`start_clean`] saves before it clears the environment.
#[derive(Debug, Default)]
pub struct Inherited {
    /// `PBS_NODENUM`: 0 on a job's first node.
    pub node_number: Option<String>,
    pub pam_user: Option<String>,
    pub pam_type: Option<String>,
    /// `PAM_RHOST`: the host that a login comes from.
    pub pam_rhost: Option<String>,
    /// `SUDO_USER`. It is only logged, and never trusted.
    pub sudo_user: Option<String>,
    /// Whether the calling OpenPBS hook keeps a task's environment out of the mom's log. The hook
    /// that release 1.0.1 stored on a server doesn't.
    pub hook_hides_environment: bool,
    /// Whether OpenPBS's hook can set a vnode's size and a task's address space.
    pub hook_sets_sizes: bool,
    /// Whether OpenPBS's hook sends the job's chunks on standard input, because they are too long
    /// for the command line.
    pub has_chunks_on_stdin: bool,
    /// Whether OpenPBS's mom has a checkpoint of the job.
    pub is_checkpointed: bool,
    /// The job's request. OpenPBS's hook passes this and the fields below as variables, and not as
    /// flags. The server sends the same hook to every node, and an older cpusetctl would refuse a
    /// flag that it doesn't know.
    pub select: Option<String>,
    pub exec_host: Option<String>,
    pub job_name: Option<String>,
    pub queue: Option<String>,
    pub group: Option<String>,
    pub pvmem: Option<String>,
    pub walltime: Option<String>,
    pub cput: Option<String>,
    pub mem: Option<String>,
    pub exit_status: Option<i32>,
}

/// Clears the environment and closes all inherited files, since pbs_mom leaks its pipes and sockets
/// into a hook. Every command that changes the node calls this first.
#[allow(unsafe_code)]
pub fn start_clean() -> Inherited {
    let variable = |name| env::var_os(name).map(|value| value.to_string_lossy().into_owned());
    let inherited = Inherited {
        node_number: variable("PBS_NODENUM"),
        pam_user: variable("PAM_USER"),
        pam_type: variable("PAM_TYPE"),
        pam_rhost: variable("PAM_RHOST"),
        sudo_user: variable("SUDO_USER"),
        select: variable("CPUSETCTL_SELECT"),
        exec_host: variable("CPUSETCTL_EXEC_HOST"),
        job_name: variable("CPUSETCTL_JOB_NAME"),
        queue: variable("CPUSETCTL_QUEUE"),
        group: variable("CPUSETCTL_GROUP"),
        pvmem: variable("CPUSETCTL_PVMEM"),
        hook_sets_sizes: variable("CPUSETCTL_HOOK_SETS_SIZES").is_some(),
        walltime: variable("CPUSETCTL_WALLTIME"),
        cput: variable("CPUSETCTL_CPUT"),
        mem: variable("CPUSETCTL_MEM"),
        exit_status: variable("CPUSETCTL_EXIT_STATUS").and_then(|status| status.parse().ok()),
        hook_hides_environment: variable("CPUSETCTL_HOOK_HIDES_ENVIRONMENT").is_some(),
        is_checkpointed: variable("CPUSETCTL_CHECKPOINTED").is_some(),
        has_chunks_on_stdin: variable("CPUSETCTL_CHUNKS_ON_STDIN").is_some(),
    };
    // `PBS_CONF_FILE` is kept, and `pbs/conf.rs` checks the file before using it. At a login the
    // variable is dropped, because the user may have set it.
    let pbs_conf = env::var_os("PBS_CONF_FILE").filter(|_| inherited.pam_type.is_none());
    // SAFETY: `main` calls this first, when there is only one thread and we have opened no file.
    unsafe {
        libc::clearenv();
        env::set_var("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        if let Some(path) = pbs_conf {
            env::set_var("PBS_CONF_FILE", path);
        }
        close_all_but_standard_streams();
    }
    inherited
}

/// Closes every file descriptor above 2. Kernels before 5.9 have no `close_range`, so there the
/// descriptors are closed one by one.
///
/// # Safety
///
/// Nothing may use or close any of those descriptors afterwards.
#[allow(unsafe_code)]
pub unsafe fn close_all_but_standard_streams() {
    // SAFETY: the caller promises not to use the descriptors again.
    unsafe {
        if libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) != 0 {
            let open = super::files::names(Path::new("/proc/self/fd")).unwrap_or_default();
            for descriptor in open
                .iter()
                .filter_map(|name| name.parse().ok())
                .filter(|&number| number > 2)
            {
                libc::close(descriptor);
            }
        }
    }
}

/// Sets the umask to 022. pbs_mom runs a prologue with umask 077, under which users could read
/// neither their tickets nor their cpusets. Every command calls this, because any command can be
/// the first to create the store.
pub fn let_users_read() {
    umask(Mode::from_bits_truncate(0o022));
}

/// Replaces the caller's `HWLOC_*` variables with our own. Such variables can make hwloc load a
/// plugin, or describe a different machine. Every command calls this.
#[allow(unsafe_code)]
pub fn reset_hwloc_variables() {
    let foreign: Vec<_> = env::vars_os()
        .map(|(name, _)| name)
        .filter(|name| name.as_encoded_bytes().starts_with(b"HWLOC_"))
        .collect();
    // SAFETY: `main` calls this first, when there is only one thread.
    unsafe {
        foreign.iter().for_each(|name| env::remove_var(name));
        env::set_var("HWLOC_PLUGINS_PATH", "");
        env::set_var("HWLOC_KEEP_NVIDIA_GPU_NUMA_NODES", "1");
        // hwloc's warnings about odd firmware would otherwise end up in the job's output.
        env::set_var("HWLOC_HIDE_ERRORS", "2");
    }
}

pub fn is_root() -> bool {
    geteuid().is_root()
}

pub fn require_root(command: &str) -> Result<()> {
    if is_root() {
        return Ok(());
    }
    Err(Subject::NeedsRoot.mark(ErrorKind::Input.error(
        format!("{command} changes the node, which needs root"),
        "run it as root",
    )))
}

/// Drops all capabilities but the `NEEDED` ones. With `may_hide_gpus`, the capabilities for devices
/// stay permitted but not in effect, until [`drop_device_capabilities`].
pub fn drop_capabilities(may_hide_gpus: bool) -> Result<()> {
    // Without this, root would get every capability back in each program that it starts.
    nix::sys::prctl::set_no_new_privs()?;
    let permitted = caps::read(None, CapSet::Permitted)?;
    let kept = &permitted & &CapsHashSet::from(NEEDED);
    // Take the capabilities for devices out of the bounding set, so that no program that we start
    // can get them. If that fails, they are not kept.
    let can_reserve = |&capability: &Capability| {
        may_hide_gpus
            && permitted.contains(&capability)
            && caps::drop(None, CapSet::Bounding, capability).is_ok()
    };
    let in_reserve: CapsHashSet = FOR_DEVICES.into_iter().filter(can_reserve).collect();
    if !in_reserve.is_empty() {
        super::bpf::lift_memory_limit();
    }
    // The effective set shrinks first, because it may never be larger than the permitted set.
    caps::set(None, CapSet::Effective, &kept)
        .and_then(|()| caps::set(None, CapSet::Permitted, &(&kept | &in_reserve)))
        .and_then(|()| caps::clear(None, CapSet::Inheritable))
        .context("can't drop capabilities")
}

/// Runs `work` with this user's rights on files, as a file server does. Unlike after `become_user`,
/// the user can't send this process a signal. The process loses root's groups for good.
pub fn with_users_files<T>(uid: u32, work: impl FnOnce() -> Result<T>) -> Result<T> {
    unistd::setgroups(&[]).context("can't drop root's groups")?;
    let (gid_before, uid_before) = (unistd::setfsgid(NO_GROUP), unistd::setfsuid(uid.into()));
    // The call reports no error, but a second call tells what the first has done.
    let has_worked = unistd::setfsuid(uid.into()).as_raw() == uid;
    let result = has_worked.then(work);
    unistd::setfsuid(uid_before);
    unistd::setfsgid(gid_before);
    result.with_context(|| format!("can't act as user {uid}"))?
}

/// Has `command` run as this user, and with none of root's groups.
pub fn run_as_user(command: &mut Command, uid: u32) {
    command.uid(uid).gid(NO_GROUP.as_raw());
}

/// Gives up root for good, and goes on with no more than this user's own rights. Only a child process
/// calls this.
pub fn become_user(uid: u32) -> Result<()> {
    unistd::setgroups(&[])
        .and_then(|()| unistd::setgid(NO_GROUP))
        .and_then(|()| unistd::setuid(uid.into()))
        .with_context(|| format!("can't act as user {uid}"))
}

/// Whether this process still has the capabilities that [`with_device_capabilities`] needs.
pub fn has_device_capabilities() -> bool {
    caps::read(None, CapSet::Permitted)
        .is_ok_and(|permitted| permitted.is_superset(&FOR_DEVICES.into()))
}

/// Runs `work` with the capabilities for devices in effect.
pub fn with_device_capabilities<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let usual = caps::read(None, CapSet::Effective)?;
    let raised = &usual | &CapsHashSet::from(FOR_DEVICES);
    caps::set(None, CapSet::Effective, &raised)
        .context("it takes the capabilities SYS_ADMIN and NET_ADMIN")?;
    let result = work();
    caps::set(None, CapSet::Effective, &usual)?;
    result
}

/// Drops the capabilities for devices. This process can't get them back.
pub fn drop_device_capabilities() -> Result<()> {
    let effective = caps::read(None, CapSet::Effective)?;
    if caps::read(None, CapSet::Permitted)? != effective {
        caps::set(None, CapSet::Permitted, &effective)?;
    }
    Ok(())
}

/// Checks a file that we are about to read or run. For root this is
/// [`check_only_root_can_change`]. Other users may use any file.
pub fn check_trusted(path: &Path) -> Result<()> {
    if is_root() {
        check_only_root_can_change(path)
    } else {
        Ok(())
    }
}

/// Checks a site's own prologue or epilogue. pbs_mom checks only the script that it runs itself,
/// which is now ours, so we have to check the site's script.
pub fn check_site_script(path: &Path) -> Result<()> {
    check_only_root_can_change(path)?;
    if path
        .metadata()
        .is_ok_and(|found| found.is_file() && found.mode() & 0o500 == 0o500)
    {
        return Ok(());
    }
    let cure = format!(
        "chmod u+rx {}, or remove it",
        shell_word(&path.to_string_lossy())
    );
    Err(ErrorKind::Input.error(
        format!("{} is no file that root can read and run", path.display()),
        cure,
    ))
}

/// Fails unless only root can change `path`, each directory above it, and whatever a symbolic link
/// on the way points to.
pub fn check_only_root_can_change(path: &Path) -> Result<()> {
    let mut pending = vec![std::path::absolute(path)?];
    let mut links = 0;
    while let Some(next) = pending.pop() {
        for step in next.ancestors() {
            let found = fs::symlink_metadata(step)
                .with_context(|| format!("can't examine {}", step.display()))?;
            // Two kinds of entry are safe although all may write to them. A symbolic link's mode
            // means nothing. In a sticky directory such as /tmp, users can't replace root's
            // entries.
            let is_safe_anyway =
                found.is_symlink() || found.is_dir() && found.mode() & libc::S_ISVTX != 0;
            if found.uid() != 0 || found.mode() & 0o022 != 0 && !is_safe_anyway {
                let word = shell_word(&step.to_string_lossy());
                let cause = format!(
                    "{} is not root's alone: others can change {}",
                    path.display(),
                    step.display()
                );
                return Err(ErrorKind::Input
                    .error(cause, format!("move it to a place that is root's alone; or, if it is unchanged and nobody else needs to write to {word}, then chown -h root {word} && chmod go-w {word}")));
            }
            if found.is_symlink() && links < MAX_LINKS {
                links += 1;
                pending.push(
                    step.parent()
                        .map_or_else(PathBuf::new, Path::to_owned)
                        .join(fs::read_link(step)?),
                );
            }
        }
    }
    Ok(())
}
