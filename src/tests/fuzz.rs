//! Damages real input at random, and feeds it to every parser of ours. None may panic or hang, and
//! whatever one accepts has to be usable. `FUZZ_ROUNDS` and `FUZZ_SEED` make a longer or another
//! run. `make fuzz` has libFuzzer choose the input, by the code that it reaches.

use cpusetctl_inspect::{
    audit::{Scope, room, usage},
    history::{
        from_qstat, harm, join,
        read::{Filter, History},
        sums::{Key, Sums},
        totals,
    },
    saved::Saved,
};
use cpusetctl_linux::{machine::gpu::Survey, sets::Cpus, ticket};
use cpusetctl_node::store::Record;
use cpusetctl_pbs::{
    Attributes, ExecHost, JobId, asked, comment, exec_vnode, json,
    more_memory::{MoreMemory, SameMemory},
    parse_size,
    report::{self, Report},
    xml,
};
use cpusetctl_settings as settings;
use fastrand::Rng;

use crate::{
    bind::{Environment, rank},
    setup::{
        openpbs::{scheduler, stock_settings},
        torque::mom_config,
    },
};

const SAMPLES: [&str; 39] = [
    r#"{"id":"1.s","host":"n","ended":9,"walltime":8,"forecast":{"refusal":"no","shortfall":{"asked":4,"granted":1},"threads":1,"memory_limit":5,"used":{"cpu_seconds":30,"memory":9}}}"#,
    r#"{"cgroup_prefix":"pbs","use_hyperthreads":"host in: n1,n[2-3]","exclude_hosts":["a*"],"vnode_per_numa_node":true,"cgroup":{"cpuset":{"enabled":true,"exclude_cpus":[0,"2-3"],"mem_fences":true},"memory":{"enabled":true,"default":"256MB","reserve_amount":"1GB"},"memsw":{"enabled":"vntype in: a"}}}"#,
    "00000000:3B:00.0, GPU-a, Enabled, [N/A], 12, 81920, 70.5\nGPU 0: H (UUID: GPU-a)\n  MIG 1g.5gb Device 0: (UUID: MIG-b)\n<mig_device><index>0</index><gpu_instance_id>1</gpu_instance_id><compute_instance_id>0</compute_instance_id><total>5 MiB</total>",
    "MPI_LOCALRANKID=1\nMPI_LOCALNRANKS=4\nLOCAL_RANK=1\nLOCAL_WORLD_SIZE=4\nPMI_RANK=9",
    "Job_Id=1.s\njob_state=F\nexec_host=n/0*2\nexec_vnode=(n:ncpus=2)\nsubstate=91\nobittime=Sat Mar  2 08:30:05 2024\nresources_used.walltime=00:00:09",
    "select=2:ncpus=2:mem=1gb+1:vmem=2gb\nnodes=2:ppn=4,pmem=1gb,procs=3",
    "resources: \"ncpus, mem\"\n",
    r#"'{"n1":{"ended":9,"walltime":8,"cpus":"0-1","ending":"crashed","gpus":"0","gpu_samples":2,"gpu_joules":7.5},"n2":{"ended":9}}'"#,
    r#"{"id":"1.s","host":"n","ended":9,"walltime":8,"exit_status":7,"io_stall_seconds":1,"gpus":"0-1","gpu_uuids":["GPU-a"],"gpu_samples":2,"gpu_utilization":0.5}"#,
    "limit_memory = true\n[node.\"n[1-3]*\"]\nreserved_cores = 2\n[node.n1]\nmode = 'align'\n[queue.q]\ndefault_memory = '1gb'\n",
    "2001 /torque/7.s /sys/fs/cgroup/cpuset\n4:memory:/torque/7.s\n0::/a",
    "(v[0]:ncpus=2:mem=1gb:ngpus=1+v[1]:vmem=2gb)+(w:ncpus=0)\nv+w\nscatter:excl\n1:ncpus=2:mem=1gb+1:vmem=1gb",
    "03/02/2024 08:00:05;S;1.s;user=a start=1 exec_host=n/0*0 exec_vnode=(v:ncpus=2+w:ncpus=1) Resource_List.place=excl",
    "Job Id: 1.s|Job_Name=a\\|b|job_state=R|exec_host=n/0*4\nName=v|Mom=n|state=job-exclusive|jobs=1.s/0,1.s/0|resources_available.ncpus=8\n",
    "n job-exclusive 1 1 0 9gb/9gb 24/32 0/0 1/2 1\n1.s a name ann 00:00:01 R q\n",
    "1.s ann q n 7 16 10* -- 12:00 R Tu 14 n/0*0 Job run\n",
    include_str!("../../tests/formats/history-1.jsonl"),
    "03/02/2024 08:30:05;E;1.s;user=a account='b c' start=1 exec_host=n/0*2 exec_vnode=(n:ncpus=2:mem=1gb) end=9 resources_used.cput=01:58:00",
    include_str!("../../tests/captures/torque/pasted-report.txt"),
    include_str!("../../tests/captures/torque/two-nodes.JB"),
    include_str!("../../tests/captures/torque/mismatch/qstat-f.txt"),
    include_str!("../../tests/captures/torque/mismatch/qstat-x.xml"),
    include_str!("../../tests/captures/torque/mismatch/qstat-an.txt"),
    include_str!("../../tests/captures/torque/mismatch/pbsnodes-x.xml"),
    include_str!("../../tests/captures/openpbs/qstat-f.json"),
    include_str!("../../tests/captures/openpbs/qstat-f.txt"),
    include_str!("../../tests/captures/openpbs/pbsnodes-av.json"),
    include_str!("../../tests/captures/openpbs/accounting-released.log"),
    include_str!("../../tests/sites/numa-request.log"),
    include_str!("../../tests/sites/size-with-blank.txt"),
    include_str!("../../tests/formats/record-1.json"),
    include_str!("../../tests/captures/torque/mismatch/cpusets.txt"),
    "n1.example.org/0-3,8+n2:15002/14*2+n1/9",
    "(n1:ncpus=1:mem=100kb)+(h[0]:ncpus=24+h[1]:ncpus=24)",
    "166[1].server:15001@other",
    "cpuset a:8-15+b:0-3,6 memset a:1+b:0 | note",
    "v1;1798199124;0-15;@tg036;1:8-15/1/p;2[3]:4-5_7/0/xs;end;node:1.4.0/exact/0000000a/0000000b/%2Frun_is_full;refused:3.tg036/2/9/why;",
    "mode = \"align\"\nreserved = [0, \"2-3\"]\nkill_timeout = 1.5\n$job_starter /x # y\n",
    "0-3,8,10-11",
];
const TOKENS: [&str; 24] = [
    "\n",
    "\n\t",
    "\"",
    "\\",
    "{",
    "}",
    "[",
    "]",
    "<",
    "</Job>",
    "<Job>",
    "&",
    "é",
    "\u{a0}",
    "\x1b[",
    "+",
    "-",
    "/",
    ":",
    "*",
    " = ",
    "65535",
    "4294967295",
    "18446744073709551615",
];

fn damaged(random: &mut Rng) -> String {
    let sample = |random: &mut Rng| SAMPLES[random.usize(..SAMPLES.len())].as_bytes();
    let mut bytes = sample(random).to_vec();
    for _ in 0..random.usize(1..8) {
        let at = random.usize(..=bytes.len());
        let end = (at + random.usize(..12) * random.usize(..3)).min(bytes.len());
        let other = sample(random);
        match random.u8(..8) {
            0 => bytes.truncate(at),
            1 => bytes.insert(at, random.u8(..)),
            2 => drop(bytes.splice(at..at, other[random.usize(..other.len())..].iter().copied())),
            3 => drop(bytes.drain(at..end)),
            _ => drop(bytes.splice(at..end, TOKENS[random.usize(..TOKENS.len())].bytes())),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

fn feed(text: &str) {
    feed_names_and_records(text);
    feed_requests(text);
    feed_other_programs_words(text);
    feed_saved_output(text);
}

/// What a job's owner can write: a request, and the variables of a rank.
fn feed_requests(text: &str) {
    for request in text.lines() {
        let more = MoreMemory {
            bytes: 1 << 30,
            asked: 1 << 20,
            is_out_of_swap: false,
            cpus_here: 2,
            host_count: 2,
        };
        let same = SameMemory {
            bytes: 1 << 30,
            is_stated: false,
            cpus_before: 4,
            cpus_after: 1,
        };
        drop((more.flag(request), same.flag(request)));
        let _ = (
            asked::cpus_in_resources(request),
            asked::most_hosts(request),
        );
    }
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    let variables = pairs.map(|(name, value)| (name.into(), value.into()));
    if let Ok(rank) = rank::find((None, None), &Environment(variables.collect())) {
        assert!(rank.number < rank.count);
    }
}

/// What `nvidia-smi` and `qstat` print, and the configs of OpenPBS's scheduler and stock hook.
fn feed_other_programs_words(text: &str) {
    let mut survey = Survey::default();
    survey.add_gpus(text);
    survey.add_instances("0000:3b:00.0", text, text);
    assert!(
        !survey
            .partitions
            .uuids
            .values()
            .any(|id| id.contains([' ', ',']))
    );

    let mut job = Attributes::default();
    for (name, value) in text.lines().filter_map(|line| line.split_once('=')) {
        drop(job.insert(name, value));
    }
    drop((from_qstat::lines(job), report::from_varattr(text)));

    let amended = scheduler::with_ngpus(text.as_bytes());
    assert_eq!(scheduler::with_ngpus(&amended), amended);
    if let Ok(config) = serde_json::from_str(text) {
        let typed = [("n1".to_owned(), "a".to_owned())];
        let lines = stock_settings::translate_all(&[("pbs_cgroups".to_owned(), config)], &typed);
        assert!(!lines.iter().any(|line| line.contains(char::is_control)));
    }
}

fn feed_names_and_records(text: &str) {
    if let Ok(cpus) = text.parse::<Cpus>() {
        assert_eq!(cpus.to_string().parse(), Ok(cpus));
    }
    if let Ok(id) = text.parse::<JobId>() {
        assert!(
            id.matches(&id)
                && !id.as_str().contains(['/', '\n', ' '])
                && id.server().len() < id.as_str().len()
        );
    }
    if let Ok(exec_host) = text.parse::<ExecHost>() {
        assert!(
            exec_host
                .0
                .iter()
                .all(|host| exec_host.host(&host.name).is_ok())
        );
    }
    if let Ok(report) = text.parse::<Report>() {
        assert_eq!(
            report.to_string().parse::<Report>().unwrap().jobs.len(),
            report.jobs.len()
        );
    }
    let hosts = "n/0+m/0".parse().unwrap();
    drop(comment::read(text, &hosts));
    let layout = comment::read("cpuset n:1 memset n:0", &hosts);
    let rewritten = comment::write(&layout, &hosts, text);
    assert_eq!(comment::read(&rewritten, &hosts), layout);
    let ours = ["$job_starter /cpusetctl-starter".to_owned()];
    assert_eq!(
        mom_config::unwire(&mom_config::wire(Some(text), &ours)).as_deref(),
        Some(text)
    );
    drop((
        exec_vnode::parse(text),
        parse_size(text),
        xml::parse(text),
        json::read(text.as_bytes()),
        Record::parse(text),
        cpusetctl_pbs::host_usage::read(text, &Default::default()),
    ));
    let refused = comment::with_refusal("cpuset n:1 memset n:0", "n", text);
    assert_eq!(
        comment::write(&layout, &hosts, &refused),
        comment::write(&layout, &hosts, "")
    );

    let file = settings::review::parse(text);
    let (on_host, (anywhere, _)) = (
        file.on_host("n1"),
        settings::review::faults_anywhere(&file, "n1"),
    );
    assert!(on_host.faults.len() <= anywhere.len());

    for link in [text.to_owned(), format!("v2 {text}")] {
        let read = ticket::Ticket::read_with("", "1", |_| Some(link.clone()));
        let address = read.unwrap().cpuset;
        assert!(address.is_none_or(|address| !address.cgroup.contains(' ')));
    }
    assert!(ticket::cgroup_of(text, "memory").is_none_or(|path| !path.contains('\n')));

    // What OpenPBS's hook passes on, a line for each.
    let mut lines = text.lines().map(str::to_owned);
    let mut next = || lines.next().unwrap_or_default();
    let vnodes = exec_vnode::Vnodes {
        exec_vnode: next(),
        exec_host: next(),
        place: next(),
        select: next(),
        run_count: 1,
    };
    assert!(vnodes.chunks().unwrap_or_default().len() <= text.len());
}

fn feed_saved_output(text: &str) {
    let mut history = History::default();
    history
        .read("input", text.as_bytes(), &Filter::default())
        .unwrap();
    history.finish(&Filter::default());
    let lines: Vec<_> = history.runs.into_batches().flatten().collect();
    lines.iter().for_each(|line| drop(harm::of(line)));
    let mut summaries = lines
        .iter()
        .flat_map(|run| cpusetctl_moms::summary::lines(run, None, Default::default()));
    assert!(summaries.all(|line| !line.contains(char::is_control)));
    let (runs, mut users) = (join::join(lines), Sums::by(Key::array));
    runs.iter().for_each(|run| users.add(&totals::total(run)));
    assert!(users.finish().len() <= runs.len());

    let mut saved = Saved::default();
    saved.read("input", text.as_bytes()).unwrap();
    saved.add_logged_jobs();
    assert!(
        saved.jobs.len() + saved.nodes.len() + saved.cpusets.len() + saved.damaged <= text.len()
    );
    assert!(
        room::rooms(&saved.jobs, &saved.nodes, false)
            .iter()
            .all(|room| room.cpus.is_none() || room.free_cpus <= room.cpus)
    );
    saved.audit(&Scope::Files);
    assert!(
        usage::usage(&mut saved.jobs, &saved.nodes, usage::By::User, true)
            .iter()
            .all(|row| row.held >= row.granted)
    );
}

#[test]
fn no_damaged_input_makes_a_parser_panic() {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let mut random = Rng::with_seed(number("FUZZ_SEED", 1));
    for _ in 0..number("FUZZ_ROUNDS", 3000) {
        let text = damaged(&mut random);
        assert!(std::panic::catch_unwind(|| feed(&text)).is_ok(), "{text:?}");
    }
}

/// An input that panics, hangs or takes too much memory is left in `target/fuzz`.
#[cfg(fuzzing)]
#[test]
#[allow(unsafe_code)]
fn guided_by_coverage() {
    use std::ffi::{CString, c_char, c_int};

    type Target = extern "C" fn(*const u8, usize) -> c_int;
    unsafe extern "C" {
        fn LLVMFuzzerRunDriver(count: &c_int, words: &*const *const c_char, run: Target) -> c_int;
    }
    extern "C" fn run(bytes: *const u8, length: usize) -> c_int {
        // SAFETY: libFuzzer passes a buffer of that length, which is never null.
        feed(&String::from_utf8_lossy(unsafe {
            std::slice::from_raw_parts(bytes, length)
        }));
        0
    }

    std::fs::create_dir_all("target/fuzz/corpus").unwrap();
    for (index, sample) in SAMPLES.iter().enumerate() {
        std::fs::write(format!("target/fuzz/corpus/sample-{index}"), sample).unwrap();
    }
    let line = format!(
        "fuzz -max_total_time={} -max_len=4096 -timeout=10 -rss_limit_mb=1024 -print_final_stats=1 \
         -artifact_prefix=target/fuzz/ target/fuzz/corpus",
        std::env::var("FUZZ_SECONDS").unwrap()
    );
    let words: Vec<_> = line
        .split(' ')
        .map(|word| CString::new(word).unwrap())
        .collect();
    let pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).collect();
    // SAFETY: the words outlive the call, which only reads them.
    let status =
        unsafe { LLVMFuzzerRunDriver(&(pointers.len() as c_int), &pointers.as_ptr(), run) };
    assert_eq!(status, 0);
}
