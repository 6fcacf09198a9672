//! Finds our three programs, and checks that pbs_mom can use them where they are installed.

use std::{
    env,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use cpusetctl_linux::{problem::ErrorKind, sys::privilege, text::shell_word};
use nix::sys::statvfs::{FsFlags, statvfs};

const STARTER: &str = "cpusetctl-starter";
const HELPER: &str = "cpusetctl-join";

pub struct Programs {
    /// `cpusetctl` itself.
    pub main: PathBuf,
    /// The program through which Torque starts each task, as the job's user.
    pub starter: PathBuf,
    /// The setuid program that moves a task into its job's cgroups.
    pub helper: PathBuf,
}

impl Programs {
    /// `make install` puts the starter and the helper in `libexec/cpusetctl`. `cargo install` puts
    /// them beside `cpusetctl`.
    pub fn find() -> Result<Self> {
        let main = env::current_exe().context("can't find this program")?;
        let bin = main.parent().unwrap_or(Path::new("/"));
        let libexec = bin.with_file_name("libexec").join("cpusetctl");
        let directory = if !libexec.join(STARTER).exists() && bin.join(STARTER).exists() {
            bin
        } else {
            &libexec
        };
        Ok(Self {
            starter: directory.join(STARTER),
            helper: directory.join(HELPER),
            main,
        })
    }

    /// Checks that users can run the starter and the helper, that only root can change any of the
    /// programs, and that the helper's setuid bit takes effect.
    pub fn check(&self) -> Result<()> {
        for program in [&self.starter, &self.helper] {
            if !program.is_file() {
                return Err(ErrorKind::Node.error(
                    format!("{} is missing", program.display()),
                    "install all of cpusetctl, with its package or make install",
                ));
            }
            // The starter runs as the job's user, who has to be able to reach both programs.
            let is_closed =
                |step: &&Path| step.metadata().is_ok_and(|found| found.mode() & 0o001 == 0);
            if let Some(closed) = program.ancestors().find(is_closed) {
                let cure = if closed == program {
                    format!("chmod a+rx {}", quoted(closed))
                } else {
                    self.install_commands()
                };
                return Err(ErrorKind::Node.error(
                    format!(
                        "users can't run {}, since {} is closed to them",
                        program.display(),
                        closed.display()
                    ),
                    cure,
                ));
            }
        }
        for program in [&self.main, &self.starter, &self.helper] {
            privilege::check_only_root_can_change(program)?;
        }
        let helper = quoted(&self.helper);
        if self.helper.metadata()?.mode() & 0o4000 == 0 {
            return Err(ErrorKind::Node.error(
                format!("{helper} is not setuid root, so tasks can't enter their cpusets"),
                format!("chmod 4755 {helper}"),
            ));
        }
        if statvfs(&self.helper)?.flags().contains(FsFlags::ST_NOSUID) {
            let cure =
                "remount that file system with suid, or install cpusetctl on one that allows it";
            return Err(ErrorKind::Node.error(
                format!("{helper} is on a nosuid mount, so tasks can't enter their cpusets"),
                cure,
            ));
        }
        Ok(())
    }

    /// The commands that copy the programs to `/usr/local`, for programs in a closed directory such
    /// as `/root/.cargo/bin`.
    fn install_commands(&self) -> String {
        format!(
            "install -m 755 {} /usr/local/bin/ && install -D -m 755 -t {LIBEXEC} {} && install -m 4755 {} {LIBEXEC} && /usr/local/bin/cpusetctl setup # and remove this copy: cargo uninstall cpusetctl",
            quoted(&self.main),
            quoted(&self.starter),
            quoted(&self.helper),
            LIBEXEC = "/usr/local/libexec/cpusetctl",
        )
    }
}

/// Quotes a path so that a shell reads it as one word.
pub fn quoted(path: &Path) -> String {
    shell_word(&path.to_string_lossy())
}
