//! Tests that read a few records and then audit them.

use crate::{
    audit::{Kind, Scope},
    saved::Saved,
};

/// The kinds of finding for a job that started at 1000, if host `b` reports at `time` that the job
/// has CPUs 4-5. `more` has further attributes of the job.
fn kinds(hosts: &str, more: &str, time: u64) -> Vec<Kind> {
    let input = format!(
        "<Data><Job><Job_Id>1.s</Job_Id><job_state>R</job_state><exec_host>{hosts}</exec_host>\
             <start_time>1000</start_time>{more}</Job></Data>\n\
             <Data><Node><name>b</name><state>free</state><np>8</np><jobs>0-1/1.s</jobs>\
             <status>rectime={time},gres=cpusets:v1;{time};0-7;@s;1:4-5/1/p;end</status></Node></Data>\n"
    );
    let mut saved = Saved::default();
    saved.read("input", input.as_bytes()).unwrap();
    let findings = saved.audit(&Scope::Cluster { now: time }).findings;
    findings.iter().map(|finding| finding.kind).collect()
}

#[test]
fn a_job_without_a_cpuset_is_no_finding_in_a_report_from_its_prologues_or_epilogues() {
    for (start, hosts, moms_jobs, reported, expected) in [
        (1000, "b/0", "1.s", "", &[Kind::Unconfined][..]),
        (1099, "b/0", "1.s", "", &[]),
        (1099, "b/0", "1.s", "@s;1://u;", &[Kind::Unconfined]),
        (1000, "b/0", "1.s", "@s;1://n;", &[]),
        (1000, "b/0", "", "@s;1://n;2://n;", &[]),
        (1000, "b/0", "", "", &[]),
        (1000, "a/0+b/0", "1.s", "", &[Kind::Unconfined]),
        (1000, "a/0+b/0", "", "", &[]),
    ] {
        let input = format!(
            "<Data><Job><Job_Id>1.s</Job_Id><job_state>R</job_state><exec_host>{hosts}</exec_host>\
                 <start_time>{start}</start_time><session_id>7</session_id></Job></Data>\n\
                 <Data><Node><name>b</name><state>free</state><np>8</np><jobs>0/1.s</jobs>\
                 <status>rectime=1100,jobs={moms_jobs},gres=cpusets:v1;1100;0-7;{reported}end</status></Node></Data>\n"
        );
        let mut saved = Saved::default();
        saved.read("input", input.as_bytes()).unwrap();
        let findings = saved.audit(&Scope::Cluster { now: 1100 }).findings;
        let kinds: Vec<_> = findings.iter().map(|finding| finding.kind).collect();
        assert_eq!(kinds, expected, "{start} {hosts} {moms_jobs} {reported}");
    }
}

#[test]
fn a_job_that_the_server_is_still_sending_to_its_mom_is_no_finding() {
    let input = "<Data><Job><Job_Id>1.s</Job_Id><job_state>R</job_state><exec_host>b/0</exec_host></Job></Data>\n\
             <Data><Node><name>b</name><state>free</state><np>8</np><jobs>0/1.s</jobs>\
             <status>rectime=1100,jobs=1.s,gres=cpusets:v1;1100;0-7;end</status></Node></Data>\n";
    for (scope, findings) in [(Scope::Cluster { now: 1100 }, 0), (Scope::Files, 1)] {
        let mut saved = Saved::default();
        saved.read("input", input.as_bytes()).unwrap();
        assert_eq!(saved.audit(&scope).findings.len(), findings);
    }
}

#[test]
fn a_job_without_cpus_that_only_pbsnodes_lists_overlaps_with_no_other() {
    let input = "b\n     Mom = b\n     state = free\n     jobs = 1.s/0, 2.s/1\n     \
             resources_available.ncpus = 8\n     \
             resources_available.cpusets = v1;1100;0-7;@s;1:0/0/p;2:0-7/0/px;end\n";
    for (flags, findings) in [("px", 0), ("p", 1)] {
        let mut saved = Saved::default();
        let input = input.replace("px", flags);
        saved.read("input", input.as_bytes()).unwrap();
        assert_eq!(saved.audit(&Scope::Files).findings.len(), findings);
    }
}

#[test]
fn a_sister_is_not_judged_before_the_first_node_has_had_time_to_publish() {
    for (comment, kind) in [
        ("", Kind::Unpublished),
        ("cpuset a:0+b:2-3 memset a:0+b:0", Kind::Mismatch),
        ("cpuset a:0+b:4-5 memset a:0+b:0", Kind::Mismatch),
    ] {
        let starting = format!("<comment>{comment}</comment>");
        let started = format!("{starting}<session_id>7</session_id>");
        assert_eq!(kinds("a/0+b/0-1", &starting, 1002), [], "{comment}");
        assert_eq!(kinds("a/0+b/0-1", &starting, 1060), [kind]);
        assert_eq!(kinds("a/0+b/0-1", &started, 1002), [kind]);
        assert_eq!(kinds("b/0-1+a/0", &starting, 1002), [kind]);
    }
}
