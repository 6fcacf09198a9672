//! `cpusetctl manuals DIR`: man pages and shell completions, from the command line's definition.

use std::{fs, path::PathBuf};

use anyhow::Result;
use clap_complete::Shell;

use super::{Call, Outcome, commands::public_program};

#[derive(clap::Args)]
pub struct Args {
    /// Such as /usr/share
    share: PathBuf,
}

pub fn run(_: &Call, args: Args) -> Result<Outcome> {
    let pages = args.share.join("man/man1");
    fs::create_dir_all(&pages)?;
    clap_mangen::generate_to(public_program(), pages)?;
    for (shell, directory, name) in [
        (Shell::Bash, "bash-completion/completions", "cpusetctl"),
        (Shell::Zsh, "zsh/site-functions", "_cpusetctl"),
        (Shell::Fish, "fish/vendor_completions.d", "cpusetctl.fish"),
    ] {
        fs::create_dir_all(args.share.join(directory))?;
        let mut file = fs::File::create(args.share.join(directory).join(name))?;
        clap_complete::generate(shell, &mut public_program(), "cpusetctl", &mut file);
    }
    Ok(Outcome::Fine)
}
