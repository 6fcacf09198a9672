//! Runs the built program. None of these tests needs root, or changes anything outside its own
//! directory.

// Each test file uses its own part of this.
#![allow(dead_code)]

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde_json::Value;

pub const TWO_BY_EIGHT: &str = "pack:2 [numa(memory=32GB)] l3:1 core:8 pu:1";

pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|_| panic!("no JSON:\n{}{}", self.stdout, self.stderr))
    }

    /// The named fields of each object in a list, joined by blanks.
    #[track_caller]
    pub fn rows(&self, list: &str, fields: &[&str]) -> Vec<String> {
        let text = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
        let row = |row: &Value| {
            fields
                .iter()
                .map(|field| text(&row[field]))
                .collect::<Vec<_>>()
                .join(" ")
        };
        self.json()[list]
            .as_array()
            .unwrap()
            .iter()
            .map(row)
            .collect()
    }

    #[track_caller]
    pub fn assert_refused(&self, status: i32, words: &[&str]) {
        assert_eq!(self.status, status, "{}{}", self.stdout, self.stderr);
        for word in words {
            assert!(
                self.stderr.contains(word),
                "no {word:?} in: {}",
                self.stderr
            );
        }
    }
}

pub fn run(arguments: &[&str]) -> Ran {
    run_with("", arguments, b"")
}

pub fn run_with(settings: &str, arguments: &[&str], input: &[u8]) -> Ran {
    let directory = temp_dir::TempDir::new().unwrap();
    let config = directory.path().join("settings.toml");
    fs::write(&config, settings).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_cpusetctl"));
    // The hwloc variable has to be ignored.
    command
        .arg("--config")
        .arg(config)
        .args(arguments)
        .env("HWLOC_SYNTHETIC", "core:1 pu:1");
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // A command that refuses its input stops reading it.
    let _ = child.stdin.take().unwrap().write_all(input);
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran {
        status: output.status.code().expect("a signal"),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

/// A directory of the corpus of real machines and scheduler output, for tests that are run with
/// `--ignored`.
pub fn corpus(part: &str) -> PathBuf {
    Path::new(&std::env::var_os("CPUSETCTL_CORPUS").expect("CPUSETCTL_CORPUS is not set"))
        .join(part)
}

pub fn capture(name: &str) -> String {
    fs::read_to_string(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/captures")
            .join(name),
    )
    .unwrap()
}

/// One job of `qstat -f`. Attributes are `name=value`, with blanks between them and `_` for a blank
/// in a comment.
pub fn qstat_f(id: &str, attributes: &str) -> String {
    let line = |(name, value): (&str, &str)| {
        format!(
            "    {name} = {}\n",
            if name == "comment" {
                value.replace('_', " ")
            } else {
                value.to_owned()
            }
        )
    };
    format!(
        "Job Id: {id}\n{}\n",
        attributes
            .split_whitespace()
            .filter_map(|pair| pair.split_once('='))
            .map(line)
            .collect::<String>()
    )
}

/// One record of `pbsnodes`. In a name, `+` and `-` stand for OpenPBS's two long prefixes.
pub fn pbsnodes(name: &str, attributes: &str) -> String {
    let line = |pair: &str| {
        let pair = pair
            .replace('+', "resources_available.")
            .replacen('=', " = ", 1);
        match pair.strip_prefix('-') {
            Some(rest) => format!("     resources_assigned.{rest}\n"),
            None => format!("     {pair}\n"),
        }
    };
    format!(
        "{name}\n{}\n",
        attributes.split(' ').map(line).collect::<String>()
    )
}
