//! `cpusetctl manuals DIR`: man pages and shell completions, from the command line's definition.

use std::{fs, path::PathBuf};

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, Outcome};

#[derive(clap::Args)]
pub struct Args {
    /// Such as /usr/share
    share: PathBuf,
}

pub fn run(args: Args) -> Result<Outcome> {
    let pages = args.share.join("man/man1");
    fs::create_dir_all(&pages)?;
    clap_mangen::generate_to(Cli::command(), pages)?;
    for (shell, directory, name) in [
        (Shell::Bash, "bash-completion/completions", "cpusetctl"),
        (Shell::Zsh, "zsh/site-functions", "_cpusetctl"),
        (Shell::Fish, "fish/vendor_completions.d", "cpusetctl.fish"),
    ] {
        fs::create_dir_all(args.share.join(directory))?;
        let mut file = fs::File::create(args.share.join(directory).join(name))?;
        clap_complete::generate(shell, &mut Cli::command(), "cpusetctl", &mut file);
    }
    Ok(Outcome::Fine)
}
