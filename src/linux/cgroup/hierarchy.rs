//! Finds the cgroup mount that has the cpuset controller, and makes the jobs' parent cpuset in it.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use anyhow::Result;
use cgroups_rs::fs::hierarchies::is_cgroup2_unified_mode;
use nix::sys::statfs::{CGROUP_SUPER_MAGIC, statfs};
use procfs::process::MountInfo;

use super::{
    Cgroup, Controller, CpusAndMems,
    directory::{SUBTREE_CONTROL, counter},
    scope,
};
use crate::{
    problem::ErrorKind,
    sys::{Deadline, files},
};

/// A file that only the root cgroup of a v1 hierarchy has.
pub(super) const ROOT_ONLY_FILE: &str = "release_agent";
pub(super) const V2_MOUNT: &str = "/sys/fs/cgroup";
/// The usual mounts of v1's cpusets, where sites' own tools look. If cpusets are also mounted
/// elsewhere, as by a container runtime, these mounts are preferred.
const V1_MOUNTS: [&str; 2] = ["/sys/fs/cgroup/cpuset", "/dev/cpuset"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V1,
    /// v1 mounted with `noprefix`, where `cpuset.cpus` is just `cpus`.
    Legacy,
    V2,
}

#[derive(Clone, Debug)]
pub struct Hierarchy {
    pub version: Version,
    pub mount: Arc<Path>,
    /// Whether this is v2 and systemd is running. systemd then owns every cgroup that it hasn't
    /// delegated, so the jobs live in a scope: see [`scope`].
    pub under_systemd: bool,
    /// On v1, the mount of each controller in `Controller::ALL`. Each is looked up on first use.
    other_mounts: Arc<[OnceLock<Option<Arc<Path>>>; Controller::ALL.len()]>,
}

impl Hierarchy {
    pub fn new(version: Version, mount: impl Into<PathBuf>) -> Self {
        Self {
            version,
            mount: mount.into().into(),
            under_systemd: false,
            other_mounts: Arc::default(),
        }
    }

    /// When a CPU goes offline, v1 takes it out of every cpuset for good. If a job has no CPU left, v1
    /// moves its processes to the parent cpuset. v2 undoes both when the CPU comes back.
    pub fn loses_offline_cpus(&self) -> bool {
        self.version != Version::V2
    }

    /// On v1 each controller is mounted by itself, so another program can manage one controller
    /// while we manage another. v2 has all of them in one tree.
    pub fn has_separate_controllers(&self) -> bool {
        self.version != Version::V2
    }

    pub fn find() -> Result<Self> {
        let usual_v2 = || {
            is_cgroup2_unified_mode()
                .then(|| Self::v2_at(Path::new(V2_MOUNT)))
                .flatten()
        };
        usual_v2().or_else(Self::usual_v1).or_else(Self::v1).or_else(Self::v2_elsewhere).ok_or_else(|| {
            ErrorKind::Node.error(
                "no mounted cgroup hierarchy has the cpuset controller",
                "if /sys/fs/cgroup is empty, mount -t cgroup2 none /sys/fs/cgroup, and if it has v1's hierarchies, \
                 mount -t cgroup -o cpuset none /sys/fs/cgroup/cpuset; and see that the kernel wasn't booted with cgroup_disable=cpuset",
            )
        })
    }

    /// Looks for v1's cpusets in their usual place, so that most nodes never read their mount
    /// table.
    fn usual_v1() -> Option<Self> {
        let mount = Path::new(V1_MOUNTS[0]);
        // Only the root cpuset has this file.
        let is_root = statfs(&mount.join("cpuset.memory_pressure_enabled"))
            .is_ok_and(|found| found.filesystem_type() == CGROUP_SUPER_MAGIC);
        is_root.then(|| Self::new(Version::V1, mount))
    }

    fn v1() -> Option<Self> {
        let rank = |mount: &Path| {
            V1_MOUNTS
                .iter()
                .position(|usual| mount == Path::new(usual))
                .unwrap_or(V1_MOUNTS.len())
        };
        let mount = v1_mounts()
            .filter(|mount| mount.super_options.contains_key("cpuset") && mount.root == "/")
            // Skip a mount that is hidden by another mount on top of it.
            .filter(|mount| mount.mount_point.join(ROOT_ONLY_FILE).exists())
            .min_by_key(|mount| rank(&mount.mount_point))?;
        let version = if mount.super_options.contains_key("noprefix") {
            Version::Legacy
        } else {
            Version::V1
        };
        Some(Self::new(version, &mount.mount_point))
    }

    fn v2_elsewhere() -> Option<Self> {
        cgroup_mounts()
            .filter(|mount| mount.fs_type == "cgroup2")
            .find_map(|mount| Self::v2_at(&mount.mount_point))
    }

    fn v2_at(mount: &Path) -> Option<Self> {
        let controllers = files::read(&mount.join("cgroup.controllers")).ok()??;
        controllers
            .split_whitespace()
            .any(|name| name == "cpuset")
            .then(|| Self {
                under_systemd: is_systemd_running(),
                ..Self::new(Version::V2, mount)
            })
    }

    /// The cpuset with this path, as in `/proc/PID/cgroup`. The cpuset need not exist.
    pub fn cpuset(&self, cgroup: impl AsRef<Path>) -> Cgroup {
        Cgroup {
            version: self.version,
            mount: self.mount.clone(),
            name: Path::new("/").join(cgroup).into(),
        }
    }

    /// The cgroup that has `controller`'s files for this cpuset. On v2 that is the cpuset itself.
    /// On v1 it is the same path in the controller's hierarchy, and need not exist. `None` if v1
    /// hasn't mounted the controller.
    pub fn controller_cgroup(&self, cpuset: &Cgroup, controller: Controller) -> Option<Cgroup> {
        if self.version == Version::V2 {
            return Some(cpuset.clone());
        }
        let mount = self.other_mounts[controller as usize].get_or_init(|| controller.v1_mount());
        Some(cpuset.in_mount(mount.clone()?))
    }

    /// Whether the jobs in `parent` can use this controller. On v2, call `prepare` first, because
    /// that enables the memory controller. The pids controller needs `enable_on_demand`.
    pub fn offers(&self, parent: &Cgroup, controller: Controller) -> Result<bool> {
        match self.version {
            Version::V2 if !matches!(controller, Controller::Memory | Controller::Pids) => Ok(true),
            Version::V2 => parent.lists(SUBTREE_CONTROL, controller.name()),
            _ => Ok(self.controller_cgroup(parent, controller).is_some()),
        }
    }

    /// Whether the node has a memory controller that can be used together with these cpusets.
    pub fn has_memory(&self) -> Result<bool> {
        self.has(Controller::Memory)
    }

    fn has(&self, controller: Controller) -> Result<bool> {
        let root = self.cpuset("/");
        match self.version {
            Version::V2 => root.lists("cgroup.controllers", controller.name()),
            _ => self.offers(&root, controller),
        }
    }

    /// Fails if the settings can't limit memory here, because the node lacks the controller.
    pub fn check_has_memory(&self) -> Result<()> {
        self.check_has(
            Controller::Memory,
            "memory",
            "switch limit_memory and reserved_memory off",
        )
    }

    /// Fails if `max_processes` can't be enforced here, because the node lacks the controller.
    pub fn check_has_pids(&self) -> Result<()> {
        self.check_has(Controller::Pids, "processes", "remove max_processes")
    }

    /// `limited` is what the controller limits, and `way_out` says how to do without it.
    fn check_has(&self, controller: Controller, limited: &str, way_out: &str) -> Result<()> {
        if self.has(controller)? {
            return Ok(());
        }
        let name = controller.name();
        let mount = match self.has_separate_controllers() {
            false => String::new(),
            true => format!("{}; and ", mount_cure(controller)),
        };
        Err(ErrorKind::Node.error(
            format!("the settings limit {limited}, but this node has no {name} controller beside its cpusets"),
            format!("{mount}see that the kernel wasn't booted with cgroup_disable={name}; or {way_out}"),
        ))
    }

    /// Fails if GPUs can't be hidden here, because v1 hasn't mounted the devices controller. v2
    /// always passes, since it uses a BPF program in place of that controller.
    pub fn check_has_devices(&self) -> Result<()> {
        if self.offers(&self.base(), Controller::Devices)? {
            return Ok(());
        }
        let mount = mount_cure(Controller::Devices);
        Err(ErrorKind::Node.error(
            "the settings hide GPUs, but this node has no devices controller beside its cpusets",
            format!("{mount}, or switch hide_gpus off"),
        ))
    }

    /// Under systemd, fails if our scope exists without the memory controller.
    pub fn check_scope_has_memory(&self) -> Result<()> {
        if self.under_systemd {
            scope::check_has_memory(&self.base())?;
        }
        Ok(())
    }

    /// The cgroups with the same path as `cpuset` in every v1 hierarchy, even in hierarchies that
    /// we don't use.
    pub fn in_every_v1_hierarchy(&self, cpuset: &Cgroup) -> Vec<Cgroup> {
        let mounts = v1_mounts().map(|mount| mount.mount_point.as_path());
        mounts.map(|mount| cpuset.in_mount(mount.into())).collect()
    }

    /// The highest cgroup that we may change: our scope under systemd, and otherwise the root.
    pub fn base(&self) -> Cgroup {
        self.cpuset(if self.under_systemd {
            scope::CGROUP
        } else {
            "/"
        })
    }

    /// The cpuset that contains all jobs' cpusets. It need not exist yet.
    pub fn parent(&self, name: &Path) -> Cgroup {
        self.base().child(name)
    }

    /// The cgroup for a process that is taken out of a job and has to keep running.
    pub fn cgroup_for_evicted(&self) -> Cgroup {
        if self.under_systemd {
            self.base().child(scope::KEEP_ALIVE_CGROUP)
        } else {
            self.base()
        }
    }

    /// Makes the jobs' parent cpuset, and returns the CPUs and memory nodes that it can give to
    /// jobs. The caller must hold the node's lock.
    pub fn prepare(&self, name: &Path, deadline: Deadline) -> Result<CpusAndMems> {
        let mut level = self.base();
        if self.under_systemd {
            scope::ensure(&level, deadline)?;
        }
        let mut given = CpusAndMems::default();
        for part in name {
            let above = level;
            level = above.child(part);
            enable_controllers(&above)?;
            level.make()?;
            given = level.effective()?;
            // On v1 a new cpuset has no CPUs, so it has to be filled. A cpuset that already has
            // CPUs is left alone, because the site may have narrowed it on purpose.
            if self.version != Version::V2 && given.is_unset() {
                given = above.left_for_child()?;
                level.set(&given)?;
            }
        }
        enable_controllers(&level)?;
        Ok(given)
    }

    /// On v2, enables the cpu or the pids controller for the jobs in the parent `name`, which has to
    /// exist. Returns whether they lacked the controller until now. This can wait for systemd.
    pub fn enable_on_demand(
        &self,
        controller: Controller,
        name: &Path,
        deadline: Deadline,
    ) -> Result<bool> {
        let (mut level, word) = (self.base(), controller.name());
        if self.version != Version::V2 || self.parent(name).lists(SUBTREE_CONTROL, word)? {
            return Ok(false);
        }
        if self.under_systemd {
            scope::ask_for(controller, &level, deadline)?;
        }
        for part in name {
            level.enable_for_children(word)?;
            level = level.child(part);
        }
        level.enable_for_children(word).map(|()| true)
    }

    /// How many cgroups have been removed, but are kept by the kernel because memory is still charged
    /// to them. v2 counts those below `parent`, and v1 all those of the memory hierarchy. `None` if
    /// the kernel doesn't tell.
    pub fn dying_cgroups(&self, parent: &Cgroup) -> Result<Option<u64>> {
        if self.version == Version::V2 {
            return Ok(counter(
                &parent.read("cgroup.stat")?,
                "nr_dying_descendants",
            ));
        }
        let Some(memory) = self.controller_cgroup(parent, Controller::Memory) else {
            return Ok(None);
        };
        // A line has a controller's name, its hierarchy's number, and its count of cgroups.
        let table = files::read(Path::new("/proc/cgroups"))?.unwrap_or_default();
        let line = table.lines().find_map(|line| line.strip_prefix("memory\t"));
        let all = line.and_then(|line| line.split('\t').nth(1)?.parse::<u64>().ok());
        let living = memory.root().tree()?.len() as u64;
        Ok(all.map(|all| all.saturating_sub(living)))
    }

    /// What `prepare` would return, but without changing anything. The sets are empty if that can't
    /// be known yet.
    pub fn available(&self, name: &Path) -> Result<CpusAndMems> {
        let parent = self.parent(name);
        let given = parent.effective()?;
        if given.is_unset() && self.version != Version::V2 {
            parent.above().left_for_child()
        } else {
            Ok(given)
        }
    }

    /// Whether the `sleep` that keeps our scope alive has died. systemd removes a scope as soon as
    /// it has no process, and the cpusets of idle jobs would go with it.
    pub fn has_lost_keep_alive_process(&self) -> Result<bool> {
        Ok(self.under_systemd
            && self.base().exists()
            && self.cgroup_for_evicted().own_processes()?.is_empty())
    }
}

fn mount_cure(controller: Controller) -> String {
    let name = controller.name();
    format!(
        "mount -t cgroup -o {name} none /sys/fs/cgroup/{name} (or on any empty directory with no blank in its path)"
    )
}

/// On v1, the mount of the hierarchy in which systemd keeps track of its units' processes. `None`
/// without systemd. The hybrid layout has both mounts, and systemd then goes by `unified`.
pub(super) fn systemds_mount() -> Option<Arc<Path>> {
    static MOUNT: OnceLock<Option<Arc<Path>>> = OnceLock::new();
    let find = || {
        let mounts = ["unified", "systemd"].map(|name| Path::new(V2_MOUNT).join(name));
        let is_mounted = |mount: &PathBuf| mount.join("cgroup.procs").exists();
        let mount = mounts.into_iter().find(is_mounted)?;
        is_systemd_running().then(|| mount.into())
    };
    MOUNT.get_or_init(find).clone()
}

fn is_systemd_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub(super) fn v1_mounts() -> impl Iterator<Item = &'static MountInfo> {
    cgroup_mounts().filter(|mount| mount.fs_type == "cgroup")
}

/// The cgroup mounts of both versions. The mount table is read only once, and its other lines
/// aren't parsed, because a node with containers or an automounter can have thousands of mounts.
fn cgroup_mounts() -> impl Iterator<Item = &'static MountInfo> {
    static MOUNTS: OnceLock<Vec<MountInfo>> = OnceLock::new();
    let read = || {
        let table = files::read(Path::new("/proc/self/mountinfo"));
        let table = table.ok().flatten().unwrap_or_default();
        let lines = table.lines().filter(|line| line.contains(" - cgroup"));
        lines
            .filter_map(|line| MountInfo::from_line(line).ok())
            .collect()
    };
    MOUNTS.get_or_init(read).iter()
}

/// On v2, enables the cpuset and memory controllers for the cgroup's children.
fn enable_controllers(cgroup: &Cgroup) -> Result<()> {
    cgroup.enable_for_children("cpuset")?;
    // Jobs can run without the memory controller. A start that needs it checks with `offers`.
    let _ = cgroup.enable_for_children(Controller::Memory.name());
    Ok(())
}

impl fmt::Display for Hierarchy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.version {
            Version::V1 => "cgroup v1",
            Version::Legacy => "legacy cpusets",
            Version::V2 if self.under_systemd => "cgroup v2 under systemd",
            Version::V2 => "cgroup v2",
        };
        write!(out, "{name} at {}", self.mount.display())
    }
}
