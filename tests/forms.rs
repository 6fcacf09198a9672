//! `usage` and `audit` on each form that the clients print, and on what OpenPBS's vnodes make of a job.

mod common;

use common::{Ran, pbsnodes, qstat_f, run_with};

const OPENPBS: &str =
    "--------------- -------- -------- ---------- ------ --- --- ------ ----- - -----\n";

fn usage(flags: &[&str], input: &str) -> Ran {
    run_with(
        "",
        &[&["usage", "--json", "-"], flags].concat(),
        input.as_bytes(),
    )
}

/// Requested, granted and held of each row, with `+` for a lower bound.
#[track_caller]
fn figures(input: &str) -> String {
    let ran = usage(&[], input);
    assert_eq!(ran.status, 0, "{input}{}", ran.stderr);
    let rows = ran.rows(
        "rows",
        &["requested", "granted", "held", "held_is_at_least"],
    );
    rows.join(", ").replace(" false", "").replace(" true", "+")
}

/// With two vnodes of 8 CPUs, whose names are `names`.
fn host(names: [&str; 2], sharing: &str) -> String {
    let record = |(name, cpus)| {
        pbsnodes(
            name,
            &format!("Mom=h state=free +host=h +ncpus={cpus} sharing={sharing}"),
        )
    };
    [("h", 0), (names[0], 8), (names[1], 8)]
        .map(record)
        .concat()
}

fn job(exec_host: &str, exec_vnode: &str, place: &str) -> String {
    qstat_f(
        "1.s",
        &format!(
            "euser=ann job_state=R exec_host={exec_host} exec_vnode={exec_vnode} Resource_List.place={place}"
        ),
    )
}

#[test]
fn a_job_holds_what_place_and_sharing_say_whatever_its_vnodes_are_called_or_however_often_pasted() {
    for (place, sharing, held) in [
        ("free", "default_shared", 2),
        ("excl", "default_shared", 8),
        ("exclhost", "default_shared", 16),
        ("free", "default_excl", 8),
        ("shared", "default_excl", 2),
        ("excl", "default_exclhost", 8),
        ("shared", "force_exclhost", 16),
        ("exclhost", "ignore_excl", 2),
    ] {
        for names in [["h[0]", "h[1]"], ["left", "right"]] {
            let (job, vnodes) = (
                job("h/0*2", &format!("({}:ncpus=2)", names[0]), place),
                host(names, sharing),
            );
            let sum = pbsnodes(
                "h",
                &format!("Mom=h state=free +host=h +vnode=<various> +ncpus=16 sharing={sharing}"),
            );
            for nodes in [
                vnodes.clone(),
                vnodes.repeat(2),
                sum.clone() + &vnodes,
                vnodes + &sum,
            ] {
                assert_eq!(
                    figures(&(job.clone() + &nodes)),
                    format!("2 2 {held}"),
                    "{place} {nodes}"
                );
            }
        }
    }
}

#[test]
fn a_chunk_that_spans_vnodes_counts_whole_and_a_size_that_is_missing_is_a_bound() {
    let spanning = |place| job("h/0*0", "(h[0]:ncpus=8+h[1]:ncpus=2)", place);
    let sum = pbsnodes("h", "Mom=h state=free +host=h +ncpus=16");
    let one_vnode = pbsnodes("h[0]", "Mom=h state=free +host=h +ncpus=8");
    for (input, expected) in [
        (
            spanning("exclhost") + &host(["h[0]", "h[1]"], ""),
            "10 10 16",
        ),
        (spanning("exclhost") + &sum + &one_vnode, "10 10 16"),
        (spanning("excl") + &sum, "10 10 10+"),
        (spanning("exclhost"), "10 10 10+"),
        (
            format!("{OPENPBS}1.s ann q n 7 1 16 -- 24:00 R 03:20\n   h/0*0\n"),
            "16 16 16",
        ),
    ] {
        assert_eq!(figures(&input), expected, "{input}");
    }
}

#[test]
fn pbsnodes_alone_tells_as_much_as_it_can() {
    let json = |node: &str| format!("{{\"pbs_server\":\"s\",\"nodes\":{{\"n\":{{{node}}}}}}}");
    let amounts =
        r#""Mom":"n","resources_available":{"ncpus":32},"resources_assigned":{"ncpus":8}"#;
    for (input, expected) in [
        (
            pbsnodes("h", "Mom=h state=<various> jobs=1.s/0,1.s/1,1.s/0 +ncpus=8"),
            "3 3 3",
        ),
        (
            pbsnodes("h[0]", "Mom=h state=job-exclusive jobs=1.s/0 +ncpus=8")
                + &pbsnodes("h[1]", "Mom=h state=free +ncpus=8"),
            "1 1 8",
        ),
        (json(&format!(r#"{amounts},"jobs":["1.s"]"#)), "8 8 8"),
        (
            json(&format!(r#"{amounts},"jobs":["1.s","2.s"]"#)),
            "2 2 2+",
        ),
        (
            json(r#""State":"free","ncpus f/t":"24/32","ngpus f/t":"0/0","jobs":["1.s"]"#),
            "8 8 8",
        ),
        (
            "n free 1 1 0 9gb/9gb 24/32 0/0 0/0 1\nm free 0 0 0 9gb/9gb 8/8 0/0 0/0 --\n".into(),
            "8 8 8",
        ),
        (
            "n free 1 1 0 9gb/9gb 1/4 0/0 0/0 1\nn[0] free 0 0 0 9gb/9gb 4/4 0/0 0/0 --\n".into(),
            "3 3 3",
        ),
        (
            "n free 0 0 0 9gb/9gb 8/8 0/0 0/0 --\nn[0] free 1 1 0 9gb/9gb 1/4 0/0 0/0 1\n".into(),
            "3 3 3",
        ),
        (
            "n free 1 1 0 9gb/9gb 1/4 0/0 0/0 1\nn[0] free 1 1 0 9gb/9gb 1/4 0/0 0/0 1\n".into(),
            "3 3 3",
        ),
        (
            "vnode=n|state=job-exclusive|njobs=1|ncpus(f/t)=24/32|ngpus(f/t)=0/0|jobs=1.s\n".into(),
            "8 8 32",
        ),
        (
            "Name=n,Mom=n,state=free,jobs=1.s/0,1.s/1,resources_available.ncpus=4\n".into(),
            "2 2 2",
        ),
    ] {
        assert_eq!(figures(&input), expected, "{input}");
    }
    usage(&[], "n free 1 1 0 9gb/9gb 1000/10 0/0 0/0 1\n").assert_refused(2, &["-L"]);
}

#[test]
fn each_table_is_read_and_a_figure_that_is_cut_or_missing_is_a_lower_bound() {
    for (rows, expected) in [
        (format!("{OPENPBS}1.s ann q a b 7 2 64 -- 12:00 R 03:10    Job run at 8:00 on (n:ncpus=32)\n"), "64 64 64"),
        (format!("{OPENPBS}1.s ann q n 7 1 2 -- 12:00 R 03:10 n/0*2    Job run\n"), "2 2 2"),
        (format!("{OPENPBS}1.s ann q n 7 1 32 -- 12:00 R --\n2.s bob q n -- 4 128 -- 06:00 Q Tu 14\n3.s bob q n -- 1 1 -- -- Q >5yrs\n"), "32 32 32"),
        (format!("{OPENPBS}1.s ann q n 7 16 10* -- 12:00 R 03:10    Job run\n"), "1000 1000 1000+"),
        (format!("{OPENPBS}1.s ann q n 7 1 -- -- 12:00 R 03:10\n"), "0 0 0"),
        ("1.s ann q n 7 12 -- -- 08:00 R 02:30\n".into(), "12 12 12+"),
        ("1.s ann q 2 8 -- 08:00:00 R 02:30:00 -- -- --\n".into(), "8 8 8"),
        ("1.s a name ann 00:00:01 R q\n2.s n bob 0 Q q\n".into(), "1 1 1+"),
        ("1.s n ann 0 R q\n".to_owned() + &pbsnodes("n", "state=free np=8 jobs=0-2/1.s"), "3 3 3"),
        ("Job Id: 1.s|Job_Name=a\\|exec_host=m/0|euser=ann|job_state=R|exec_host=n/0*4|exec_vnode=(n:ncpus=4)\n".into(), "4 4 4"),
    ] {
        assert_eq!(figures(&rows), expected, "{rows}");
    }
    let cut = format!("{OPENPBS}1.s ann q n 7 16 10* -- 12:00 R 03:10\n");
    assert_eq!(usage(&["--limit", "500"], &cut).status, 1);
    usage(&["--limit", "5000"], &cut).assert_refused(2, &["cut short", "qstat -f"]);
    usage(&[], "123456789012[1* ann q n 7 1 1 -- -- R --\n")
        .assert_refused(2, &["cut short", "-w"]);
}

#[test]
fn an_idle_server_is_no_error_and_a_form_without_jobs_is_refused_by_name() {
    let heading = "{\n\"timestamp\":1,\n\"pbs_server\":\"s\"";
    for idle in [format!("{heading}\n}}\n"), "<Data></Data>\n".into()] {
        assert_eq!(figures(&idle), "");
        assert_eq!(run_with("", &["audit", "-"], idle.as_bytes()).status, 0);
    }
    for (input, words) in [
        (
            format!("{heading},\n\"Queue\":{{\n}}\n}}\n"),
            "qstat -q, -Q and -B",
        ),
        (
            "Queue: batch\n    total_jobs = 1\n".into(),
            "qstat -q, -Q and -B",
        ),
        ("Server   Max   Tot\n".into(), "qstat -q, -Q and -B"),
        ("vnode state OS hardware host\n".into(), "pbsnodes -S"),
        ("vnode=n|state=free|OS=--|ncpus=4\n".into(), "pbsnodes -S"),
        (format!("{heading},\n\"Jobs\":{{\n"), "cut short"),
    ] {
        usage(&[], &input).assert_refused(2, &[words]);
    }
}

#[test]
fn a_job_runs_from_its_s_record_to_its_end_in_whichever_order_the_logs_come() {
    let record = |kind, id, start| {
        format!(
            "03/02/2024 08:00:05;{kind};{id}.s;user=ann start={start} exec_host=n/0-{id} Resource_List.nodes=1:ppn={}\n",
            id + 1
        )
    };
    let (monday, tuesday) = (
        [record("S", 1, 10), record("S", 2, 10), record("S", 4, 10)].concat(),
        [record("E", 2, 10), record("R", 4, 10), record("S", 4, 20)].concat(),
    );
    assert_eq!(figures(&(monday.clone() + &tuesday)), "7 7 7");
    assert_eq!(figures(&(tuesday + &monday)), "7 7 7");
    assert_eq!(figures(&record("E", 1, 10)), "");
}

#[test]
fn requests_are_counted_with_the_servers_defaults() {
    let requested = |attributes: &str| {
        figures(&qstat_f(
            "1.s",
            &format!("job_state=R {}", attributes.replace('+', "Resource_List.")),
        ))
    };
    assert_eq!(
        requested("exec_host=n/0*32 exec_vnode=(n:ncpus=32) +select=1 +ncpus=32"),
        "32 32 32"
    );
    assert_eq!(requested("exec_host=n/0 +nodes=1 +ncpus=8"), "8 1 1");
    assert_eq!(
        requested("exec_host=n/0 +nodes=1 +ncpus=8 submit_args=-lnodes=1"),
        "1 1 1"
    );
}

#[test]
fn torques_task_usage_is_the_kernels_side_however_many_tasks_there_are() {
    let task = |number| {
        let name = format!("req_information.task_usage.0.task.{number}");
        format!(" {name}.cpu_list={} {name}.host=n", 2 * number + 1)
    };
    for (tasks, last) in [(2, "1,3"), (700, "1399")] {
        let job = qstat_f(
            "1.s",
            &format!(
                "job_state=R exec_host=n/8-9{}",
                (0..tasks).map(task).collect::<String>()
            ),
        );
        let found = run_with("", &["audit", "--json", "-"], job.as_bytes())
            .rows("findings", &["kind", "server", "kernel"]);
        assert!(
            found[0].starts_with("mismatch 8-9 1,3") && found[0].ends_with(last),
            "{found:?}"
        );
    }
}

#[test]
fn an_array_whose_members_are_not_listed_is_a_lower_bound() {
    let row = |id: &str, state: &str| format!("{id}.s ann q a -- 1 8 -- 24:00 {state} --\n");
    let parent = OPENPBS.to_owned() + &row("14[]", "B");
    assert_eq!(figures(&parent), "8 8 8+");
    assert_eq!(usage(&["--limit", "20"], &parent).status, 2);
    let members = row("14[1]", "R") + &row("14[2]", "R") + &row("14[3]", "Q");
    assert_eq!(figures(&(parent + &members)), "16 16 16");
    assert_eq!(figures(&row("14[]", "Q")), "");
}
