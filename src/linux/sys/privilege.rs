//! What root forgets, gives up and checks before it acts. Every trust check of the main program is
//! here.

use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use caps::{CapSet, Capability, CapsHashSet};
use nix::{
    libc,
    sys::stat::{Mode, umask},
    unistd::geteuid,
};

use crate::{
    problem::{ErrorKind, Subject},
    text::shell_word,
};

const NEEDED: [Capability; 5] = [
    // The root of a cgroup hierarchy has mode 0555.
    Capability::CAP_DAC_OVERRIDE,
    Capability::CAP_KILL,
    // The affinity of other users' processes.
    Capability::CAP_SYS_NICE,
    // `/proc/PID/exe` of pbs_mom, and all of `/proc` under `hidepid`.
    Capability::CAP_SYS_PTRACE,
    // momctl and pbs_iff prove that they are root by their port.
    Capability::CAP_NET_BIND_SERVICE,
];
/// To set and read a cgroup's rule on devices. They are in effect only during `on_devices`.
const FOR_DEVICES: [Capability; 2] = [Capability::CAP_SYS_ADMIN, Capability::CAP_NET_ADMIN];
const MAX_LINKS: usize = 40;

/// The little that a command which changes the node takes from its caller's environment.
#[derive(Debug, Default)]
pub struct Inherited {
    /// `PBS_NODENUM`: 0 on a job's first node.
    pub node_number: Option<String>,
    pub pam_user: Option<String>,
    pub pam_type: Option<String>,
    /// Where a login comes from.
    pub pam_rhost: Option<String>,
    /// Only for the log.
    pub sudo_user: Option<String>,
    /// OpenPBS's hook keeps a task's environment out of the mom's log. The hook that release 1.0.1
    /// stored on a server doesn't.
    pub hook_hides_environment: bool,
    /// The job's lists of chunks are too long for arguments, so OpenPBS's hook sends them as input.
    pub has_chunks_on_stdin: bool,
    /// OpenPBS's mom has a checkpoint of the job.
    pub is_checkpointed: bool,
    /// The job's request, hosts, name, queue and walltime. They are no flags, since the server sends the hook to
    /// nodes of earlier releases too.
    pub select: Option<String>,
    pub exec_host: Option<String>,
    pub job_name: Option<String>,
    pub queue: Option<String>,
    pub walltime: Option<String>,
}

/// For the commands that change the node. pbs_mom leaks its pipes and sockets into a hook.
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
        walltime: variable("CPUSETCTL_WALLTIME"),
        hook_hides_environment: variable("CPUSETCTL_HOOK_HIDES_ENVIRONMENT").is_some(),
        is_checkpointed: variable("CPUSETCTL_CHECKPOINTED").is_some(),
        has_chunks_on_stdin: variable("CPUSETCTL_CHUNKS_ON_STDIN").is_some(),
    };
    // `pbs/conf.rs` checks this file before it is used. At a login, the user can have set the variable.
    let pbs_conf = env::var_os("PBS_CONF_FILE").filter(|_| inherited.pam_type.is_none());
    // SAFETY: called first in `main`, with one thread and nothing of ours open.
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

/// # Safety
///
/// Nothing may use or close any of those descriptors afterwards.
#[allow(unsafe_code)]
pub unsafe fn close_all_but_standard_streams() {
    // SAFETY: the caller's promise.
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

/// For every command, since any can be the first to make the store. pbs_mom gives a prologue umask
/// 077, under which no user could read a ticket or a cpuset.
pub fn let_users_read() {
    umask(Mode::from_bits_truncate(0o022));
}

/// For every command. `HWLOC_*` variables can replace the topology or load code.
#[allow(unsafe_code)]
pub fn pin_hwloc() {
    let foreign: Vec<_> = env::vars_os()
        .map(|(name, _)| name)
        .filter(|name| name.as_encoded_bytes().starts_with(b"HWLOC_"))
        .collect();
    // SAFETY: called first in `main`, with one thread.
    unsafe {
        foreign.iter().for_each(|name| env::remove_var(name));
        env::set_var("HWLOC_PLUGINS_PATH", "");
        env::set_var("HWLOC_KEEP_NVIDIA_GPU_NUMA_NODES", "1");
        // Complaints about odd firmware would land in the job's output.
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

/// `may_hide_gpus` keeps those for devices in reserve, until `give_up_devices`.
pub fn drop_capabilities(may_hide_gpus: bool) -> Result<()> {
    // Without this, root would get every capability back in each program that it starts.
    nix::sys::prctl::set_no_new_privs()?;
    let permitted = caps::read(None, CapSet::Permitted)?;
    let kept = &permitted & &CapsHashSet::from(NEEDED);
    // No program that we start gets one that is out of the bounding set.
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

pub fn may_touch_devices() -> bool {
    caps::read(None, CapSet::Permitted)
        .is_ok_and(|permitted| permitted.is_superset(&FOR_DEVICES.into()))
}

/// Does `work` with the capabilities for devices.
pub fn on_devices<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let usual = caps::read(None, CapSet::Effective)?;
    let raised = &usual | &CapsHashSet::from(FOR_DEVICES);
    caps::set(None, CapSet::Effective, &raised)
        .context("it takes the capabilities SYS_ADMIN and NET_ADMIN")?;
    let result = work();
    caps::set(None, CapSet::Effective, &usual)?;
    result
}

/// For good.
pub fn give_up_devices() -> Result<()> {
    let effective = caps::read(None, CapSet::Effective)?;
    if caps::read(None, CapSet::Permitted)? != effective {
        caps::set(None, CapSet::Permitted, &effective)?;
    }
    Ok(())
}

/// When root is to read or run `path`, no one else may be able to change it or the way to it.
pub fn check_trusted(path: &Path) -> Result<()> {
    if is_root() {
        check_roots_alone(path)
    } else {
        Ok(())
    }
}

/// For a site's script, which pbs_mom no longer checks once ours calls it.
pub fn check_sites_script(path: &Path) -> Result<()> {
    check_roots_alone(path)?;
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

pub fn check_roots_alone(path: &Path) -> Result<()> {
    let mut pending = vec![std::path::absolute(path)?];
    let mut links = 0;
    while let Some(next) = pending.pop() {
        for step in next.ancestors() {
            let found = fs::symlink_metadata(step)
                .with_context(|| format!("can't examine {}", step.display()))?;
            // In a sticky directory such as /tmp, only its owner can replace an entry.
            let shielded =
                found.is_symlink() || found.is_dir() && found.mode() & libc::S_ISVTX != 0;
            if found.uid() != 0 || found.mode() & 0o022 != 0 && !shielded {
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
