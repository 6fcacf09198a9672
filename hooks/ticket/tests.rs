use super::*;

/// Reads job 1.s from a store that has just these two links.
fn read(ticket: &str, notes: Option<&str>) -> Ticket {
    let read_link = |path: &str| match path {
        "/store/ready/1.s" => Some(ticket.to_owned()),
        "/store/tasks/1.s" => notes.map(str::to_owned),
        _ => None,
    };
    Ticket::read_with("/store", "1.s", read_link).unwrap()
}

fn confined() -> Ticket {
    Ticket {
        uid: Some(2001),
        shell: Some(4711),
        gpus: Some(0),
        gpu_uuids: None,
        cpuset: Some(Address {
            cgroup: "/torque/1.s".into(),
            mount: "/my cpusets uid=0".into(),
            other_mounts: vec!["/memory".into(), "/cpu,cpuacct".into()],
        }),
    }
}

#[test]
fn a_ticket_reads_as_it_was_written_whatever_notes_an_earlier_run_has_left() {
    let with_instances = Ticket {
        gpu_uuids: Some("MIG-a1,MIG-b2".into()),
        ..confined()
    };
    for ticket in [confined(), with_instances, Ticket::default()] {
        assert_eq!(read(&ticket.to_string(), Some("- 9 /old gpus=9")), ticket);
    }
}

#[test]
fn the_stored_form_of_each_version_keeps_its_meaning() {
    let version_2 = "v2 uid=2001 shell=4711 gpus=0 cgroup=/torque/1.s also=/memory also=/cpu,cpuacct \
                     mount=/my cpusets uid=0";
    assert_eq!(read(version_2, None), confined());
    for score in ["-", "500"] {
        let notes = format!("{score} 4711 /memory /cpu,cpuacct gpus=0");
        let ticket = read("2001 /torque/1.s /my cpusets uid=0", Some(&notes));
        assert_eq!(ticket, confined());
    }
    assert_eq!(read("2001", None).uid, Some(2001));
    assert_eq!(read("*", Some("- -")), Ticket::default());
}

#[test]
fn the_ticket_of_an_unconfined_job_takes_no_space_in_a_tmpfs() {
    let longest = Ticket {
        uid: Some(u32::MAX),
        shell: Some(i32::MAX),
        gpus: Some(usize::MAX),
        gpu_uuids: None,
        cpuset: None,
    };
    assert!(longest.to_string().len() < 128);
}

#[test]
fn only_a_job_id_becomes_a_path() {
    let read = Ticket::read_with("/store", "../1.s", |path| panic!("{path} was read"));
    assert_eq!(read, None);
}
