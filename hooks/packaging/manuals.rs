//! Writes the man pages and the shell completions from the definition of the command line.
//!
//! `make install` runs this on the build machine, as `manuals /usr/share`. It is not installed.

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result};
use clap_complete::Shell;
use clap_mangen::{
    Man,
    roff::{Roff, bold, roman},
};
use cpusetctl::public_program;

/// Each line is `COMMAND LINE | what it is for`.
const EXAMPLES: &str = include_str!("../node/examples.txt");
const SOURCE: &str = concat!("cpusetctl ", env!("CARGO_PKG_VERSION"));
const SETTINGS: &str = include_str!("../node/cpusetctl.toml");
const EXIT_STATUSES: [(&str, &str); 4] = [
    ("0", "Fine."),
    (
        "1",
        "Findings: from audit, doctor, health, reconcile, usage --limit and setup --check.",
    ),
    ("2", "A bad call or bad input."),
    ("3", "The node or the server failed."),
];
const FILES: [(&str, &str); 4] = [
    (
        "/etc/cpusetctl.toml",
        "The settings; see cpusetctl.toml(5).",
    ),
    (
        "/run/cpusetctl",
        "What is kept about this node's jobs until the next boot.",
    ),
    (
        "/var/log/cpusetctl/history.jsonl",
        "A line for each run that has ended.",
    ),
    (
        "/usr/share/doc/cpusetctl",
        "The manual; after make install, under its PREFIX.",
    ),
];

fn main() -> Result<()> {
    let share = env::args_os().nth(1).map(PathBuf::from);
    let share = share.context("name the directory to write to, such as /usr/share")?;
    let write = |directory: &str, name: &str, content: &[u8]| {
        fs::create_dir_all(share.join(directory))?;
        fs::write(share.join(directory).join(name), content)
    };
    let mut program = public_program()
        .disable_help_subcommand(true)
        .after_help(None);
    program.build();
    for command in program.get_subcommands().chain([&program]) {
        let (page, mut text) = (Man::new(command.clone()).source(SOURCE), Vec::new());
        page.render_title(&mut text)?;
        page.render_name_section(&mut text)?;
        text.extend(synopsis(command).to_roff().as_bytes());
        page.render_options_section(&mut text)?;
        if command.has_subcommands() {
            page.render_subcommands_section(&mut text)?;
        }
        text.extend(closing_sections(command.get_name()).to_roff().as_bytes());
        write("man/man1", &page.get_filename(), &text)?;
    }
    write(
        "man/man5",
        "cpusetctl.toml.5",
        settings_page().to_roff().as_bytes(),
    )?;
    for (shell, directory, name) in [
        (Shell::Bash, "bash-completion/completions", "cpusetctl"),
        (Shell::Zsh, "zsh/site-functions", "_cpusetctl"),
        (Shell::Fish, "fish/vendor_completions.d", "cpusetctl.fish"),
    ] {
        let mut text = Vec::new();
        clap_complete::generate(shell, &mut public_program(), "cpusetctl", &mut text);
        write(directory, name, &text)?;
    }
    Ok(())
}

/// The usage line of `--help`. The synopsis that clap_mangen writes leaves out the values of options,
/// and doesn't show which arguments can be repeated.
fn synopsis(command: &clap::Command) -> Roff {
    let usage = command.clone().render_usage().to_string();
    let mut roff = Roff::new();
    roff.control("SH", ["SYNOPSIS"])
        .text([bold(usage.trim_start_matches("Usage: "))]);
    roff
}

/// The command lines that the page of `command` shows, each with what it is for.
fn examples(command: &str) -> impl Iterator<Item = (&'static str, &'static str)> {
    let wanted = match command {
        "cpusetctl" => vec!["setup", "doctor", "show"],
        _ => vec![command],
    };
    let all = EXAMPLES.lines().filter_map(|line| line.split_once(" | "));
    all.filter(move |(line, _)| wanted.contains(&line.split(' ').nth(1).unwrap_or("")))
}

fn closing_sections(command: &str) -> Roff {
    let statuses: &[_] = match command {
        "enter" => &[
            ("2", "The job is not yours, or is not running here."),
            ("254", "COMMAND was not started for another reason."),
            ("any other", "That of COMMAND."),
        ],
        "bind" => &[
            (
                "2",
                "Bad flags, or launchers' variables that are incomplete or disagree.",
            ),
            ("126", "COMMAND can't be run."),
            ("127", "COMMAND isn't found."),
            ("any other", "That of COMMAND."),
        ],
        "adopt" => &[("0", "The login goes on."), ("1", "It is refused.")],
        "show" => &[
            ("0", "Every job was found, in whatever state."),
            ("2", "A bad call, or a job that nobody knows."),
            ("3", "The server had to be asked, and didn't tell."),
        ],
        _ => &EXIT_STATUSES,
    };
    let mut roff = Roff::new();
    list(&mut roff, "EXAMPLES", examples(command));
    list(&mut roff, "EXIT STATUS", statuses.iter().copied());
    list(&mut roff, "FILES", FILES);
    roff.control("SH", ["SEE ALSO"])
        .text([roman("cpusetctl(1), cpusetctl.toml(5)")]);
    roff
}

/// The page cpusetctl.toml(5). Its text is the comments of the settings file that the packages install.
fn settings_page() -> Roff {
    let mut roff = Roff::new();
    roff.control("TH", ["cpusetctl.toml", "5"])
        .control("SH", ["NAME"])
        .text([roman("cpusetctl.toml - the settings of cpusetctl")])
        .control("SH", ["DESCRIPTION"])
        .text([roman(
            "A TOML file of root's, which may be absent. Each call reads it anew, and a running job keeps what it \
             started with. Check it with cpusetctl-config(1). Each key is shown with its default, \
             unless it is called an example.",
        )]);
    for paragraph in SETTINGS.split("\n\n").skip(1) {
        let (comments, keys): (Vec<_>, Vec<_>) =
            paragraph.lines().partition(|line| line.starts_with("# "));
        roff.control("PP", []);
        for key in keys {
            roff.text([bold(key.trim_start_matches('#'))])
                .control("br", []);
        }
        roff.control("RS", []);
        for line in comments {
            roff.text([roman(line.trim_start_matches("# "))]);
        }
        roff.control("RE", []);
    }
    list(&mut roff, "EXAMPLES", examples("config"));
    list(&mut roff, "FILES", FILES);
    roff
}

/// Adds a section of terms, each with its meaning indented below it.
fn list<'a>(roff: &mut Roff, title: &str, items: impl IntoIterator<Item = (&'a str, &'a str)>) {
    roff.control("SH", [title]);
    for (term, meaning) in items {
        roff.control("TP", [])
            .text([bold(term)])
            .text([roman(meaning)]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_that_it_accepts() {
        for command in public_program().get_subcommands() {
            assert_ne!(examples(command.get_name()).count(), 0, "{command}");
            for (line, _) in examples(command.get_name()) {
                public_program()
                    .try_get_matches_from(line.split(' '))
                    .unwrap();
            }
        }
    }

    #[test]
    fn a_synopsis_has_the_values_and_what_can_be_repeated() {
        let mut program = public_program();
        program.build();
        let text = synopsis(program.find_subcommand("create").unwrap()).to_roff();
        assert!(
            text.contains("cpusetctl create") && text.contains("user <"),
            "{text}"
        );
        let text = synopsis(program.find_subcommand("show").unwrap()).to_roff();
        assert!(text.contains("[JOBID]..."), "{text}");
    }

    #[test]
    fn the_page_of_the_settings_has_every_key() {
        let page = settings_page().to_roff();
        for key in cpusetctl_settings::KEYS {
            assert!(page.contains(&format!("{key} = ")), "{key}");
        }
    }
}
