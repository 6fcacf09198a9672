//! `bind` outside a job, and `plan --ranks`. The guests' tests run `bind` in jobs.

mod common;

use std::process::Command;

use common::{Ran, TWO_BY_EIGHT, run};

/// Runs a shell script in which `bind` is the program's command, and returns its output.
fn shell(script: &str) -> String {
    let script = script.replace("bind", "\"$0\" bind");
    let ran = Command::new("sh")
        .args(["-c", &script, env!("CARGO_BIN_EXE_cpusetctl")])
        .env_clear()
        .env("PATH", "/usr/bin:/bin")
        .output()
        .unwrap();
    String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).into_owned()
}

#[test]
fn the_command_gets_its_arguments_and_gives_its_exit_status() {
    let said = shell(r#"bind printf '[%s]' '' 'a b' --smt --config -- "$(printf '\377')" --help"#);
    assert_eq!(said, "[][a b][--smt][--config][--][\u{fffd}][--help]");
    assert_eq!(shell("bind -- sh -c 'exit 7'; echo $?"), "7\n");
    assert!(shell("bind sh -c 'kill $$'; echo $?").starts_with("143\n"));
    assert!(shell("bind ./none; echo $?").starts_with("127\ncpusetctl: can't run ./none"));
    let directory = temp_dir::TempDir::new().unwrap();
    let make = format!(
        "cd {}; printf '#!/bin/sh\\r\\n' >s; chmod +x s",
        directory.path().display()
    );
    assert!(shell(&format!("{make}; bind ./s")).contains("its #! line"));
    assert!(shell("bind /etc/passwd; echo $?").starts_with("126\n"));
}

#[test]
fn the_command_keeps_the_callers_pid_signals_umask_and_variables() {
    let show = "grep -E '^(SigIgn|SigBlk|Umask)' /proc/self/status";
    for before in ["umask 077", "trap '' PIPE INT"] {
        let plain = shell(&format!("{before}; {show}"));
        assert_eq!(shell(&format!("{before}; bind {show}")), plain);
        assert_eq!(plain.lines().count(), 3);
    }
    assert_eq!(
        shell("exec bind sh -c \"test \\$\\$ = $$ && echo same\""),
        "same\n"
    );
    let variables = shell("HWLOC_SYNTHETIC=pu:1 bind env | grep HWLOC");
    assert_eq!(variables, "HWLOC_SYNTHETIC=pu:1\n");
}

#[test]
fn outside_a_job_the_users_own_taskset_is_what_is_divided() {
    let last = "cpu=$(grep Cpus_allowed_list /proc/self/status | grep -o '[0-9]*$')";
    let inside = "sh -c 'echo $OMP_NUM_THREADS; grep Cpus_allowed_list /proc/self/status'";
    let said = shell(&format!(
        "{last}; echo $cpu; taskset -c $cpu bind --report {inside}"
    ));
    let cpu = said.lines().next().unwrap();
    assert!(
        said.contains(&format!("\n1\nCpus_allowed_list:\t{cpu}\n")),
        "{said}"
    );
    assert!(said.contains(&format!(": cpus {cpu} mems ")), "{said}");
}

#[test]
fn bad_input_starts_no_command() {
    for (line, cure) in [
        ("bind --rank 1", "--of N"),
        ("bind --rank 2 --of 2", "--of N"),
        ("bind --threads 9000", "give --threads"),
        (
            "MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2 PALS_LOCAL_RANKID=1 bind",
            "unset",
        ),
    ] {
        let said = shell(&format!("{line} echo started; echo $?"));
        assert!(
            said.starts_with("2\ncpusetctl: ") && said.contains(cure),
            "{said}"
        );
    }
}

fn plan_two_ranks(arguments: &[&str]) -> Ran {
    run(&[
        &["plan", "--topology", TWO_BY_EIGHT, "--ranks", "2"],
        arguments,
    ]
    .concat())
}

#[test]
fn plan_shows_the_shares_and_gpus_of_each_job() {
    let json = plan_two_ranks(&["--gpu-nodes", "0-1", "--json", "n/0-3", "n/4-12"]).json();
    assert_eq!(
        json["jobs"][1]["ranks"],
        serde_json::json!([
            {"rank": 0, "cpus": "4-7", "mems": "0", "gpus": "0"},
            {"rank": 1, "cpus": "8-11", "mems": "1", "gpus": "1"},
        ])
    );
    let drawn = plan_two_ranks(&["--gpu-nodes", "0-1", "n/4-12"]).stdout;
    assert!(
        drawn.contains("NUMA 0  ----AAAA") && drawn.contains("NUMA 1  BBBB.---"),
        "{drawn}"
    );
    run(&["plan", "--ranks", "0", "n/0"]).assert_refused(2, &["--ranks"]);
}

#[test]
fn ranks_that_leave_cores_idle_sit_beside_the_gpus_and_plan_tells_of_those_cores() {
    let drawn = plan_two_ranks(&["--threads", "4", "--gpu-nodes", "1,1", "n/0-15"]).stdout;
    for line in [
        "8-11   1     0\n",
        "12-15  1     1\n",
        "8 of its 16 cores stay idle. With --threads 8",
    ] {
        assert!(drawn.contains(line), "{drawn}");
    }
}
