//! Reads Torque's XML: `qstat -x`, `pbsnodes -x` and the mom's job files.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use cpusetctl_linux::{
    problem::{ErrorKind, NodeFault},
    text,
};
use quick_xml::{Reader, escape::resolve_xml_entity, events::Event};

use super::{Attributes, Flavor, Job, ServerNode};

/// The limit on one record. Real records reach 134 kB.
pub const MAX_RECORD_BYTES: u64 = 16 << 20;
const MAX_ANSWER_BYTES: u64 = 256 << 20;
/// The limit on nesting. Real records nest three deep.
pub const MAX_DEPTH: usize = 32;

#[derive(Debug, Default)]
pub struct Records {
    pub jobs: Vec<Job>,
    pub nodes: Vec<ServerNode>,
}

/// Reads a client's answer or a job file into memory, and parses it. That is safe, because the most
/// that root asks for is the jobs of one node, or the list of all nodes.
pub fn read(input: impl Read) -> Result<Records> {
    let mut bytes = Vec::new();
    input.take(MAX_ANSWER_BYTES).read_to_end(&mut bytes)?;
    parse(&String::from_utf8_lossy(&bytes))
}

/// Any damage fails the whole text, because root acts on the result. An empty text is an empty
/// list, since that is what qstat prints when there are no jobs.
pub fn parse(text: &str) -> Result<Records> {
    let mut reader = Reader::from_str(text);
    reader.config_mut().allow_dangling_amp = true;
    let (mut records, mut inside_data) = (Records::default(), false);
    loop {
        match reader.read_event()? {
            Event::Start(tag) => match tag.name().as_ref() {
                "Data" => inside_data = true,
                "job" => records.jobs.push(Job::from_attributes(attributes(
                    &mut reader,
                    job_file_wants,
                )?)?),
                "Job" => {
                    let job = Job::from_attributes(attributes(&mut reader, Job::wants)?);
                    records.jobs.push(job.map_err(bad_record)?)
                }
                "Node" => records.nodes.push(ServerNode::from_attributes(
                    attributes(&mut reader, ServerNode::wants)?,
                    Flavor::Torque,
                )?),
                other => bail!("<{other:.40}> is no job or node"),
            },
            Event::End(_) => inside_data = false,
            Event::Text(text) if !text.trim().is_empty() => bail!("not XML: {:.200}", text.trim()),
            Event::Eof if inside_data => bail!("the XML is cut short"),
            Event::Eof => return Ok(records),
            _ => {}
        }
    }
}

/// Reads the attributes that `wants` names of each job in qstat's answer.
pub(crate) fn jobs(text: &str, wants: fn(&str) -> bool) -> Result<Vec<Attributes>> {
    let (mut reader, mut jobs) = (Reader::from_str(text), Vec::new());
    reader.config_mut().allow_dangling_amp = true;
    loop {
        match reader.read_event()? {
            Event::Start(tag) if tag.name().as_ref() == "Job" => {
                jobs.push(attributes(&mut reader, wants)?)
            }
            Event::Eof => return Ok(jobs),
            _ => {}
        }
    }
}

/// The error for good XML with a record that we can't use, such as a job with hundreds of `-L` parts.
/// The client that printed it is not at fault.
fn bad_record(cause: anyhow::Error) -> anyhow::Error {
    NodeFault::NotThisNode.mark(ErrorKind::Input.error(
        text::cause(&cause),
        "look at the record with qstat -f or pbsnodes, and submit such a job with a simpler request",
    ))
}

/// A job file has `queue` and `start_time` twice, once for the mom's own use. They are skipped,
/// because an attribute that comes twice is refused.
fn job_file_wants(attribute: &str) -> bool {
    Job::wants(attribute) && !matches!(attribute, "queue" | "start_time")
}

/// Reads the attributes of the record whose start tag was just read. Nested tags are joined with
/// dots, as in `Resource_List.mem`.
fn attributes(reader: &mut Reader<&[u8]>, wanted: fn(&str) -> bool) -> Result<Attributes> {
    let mut attributes = Attributes::default();
    let (mut name, mut value, mut is_wanted) =
        (String::with_capacity(64), String::with_capacity(128), false);
    let mut name_lengths = Vec::new();
    loop {
        match reader.read_event()? {
            Event::Start(tag) => {
                ensure!(
                    name_lengths.len() < MAX_DEPTH,
                    "the XML nests deeper than {MAX_DEPTH}"
                );
                name_lengths.push(name.len());
                // A job file wraps its attributes in this tag, which is no part of their names.
                if tag.name().as_ref() != "attributes" {
                    name.push_str(if name.is_empty() { "" } else { "." });
                    name.push_str(tag.name().as_ref());
                }
                value.clear();
                is_wanted = wanted(&name);
            }
            Event::Text(text) if is_wanted => value.push_str(&text),
            Event::CData(text) => value.push_str(&text),
            Event::GeneralRef(entity) => match entity.resolve_char_ref() {
                Ok(Some(character)) => value.push(character),
                _ => value.push_str(resolve_xml_entity(&entity).unwrap_or("\u{fffd}")),
            },
            Event::End(_) => {
                let Some(length) = name_lengths.pop() else {
                    return Ok(attributes);
                };
                if std::mem::take(&mut is_wanted) {
                    attributes.insert(&name, &value).map_err(bad_record)?;
                }
                name.truncate(length);
                value.clear();
            }
            Event::Eof => return None.context("a record is cut short"),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_file_gives_slots_ports_and_owner() {
        let records =
            read(&include_bytes!("../../tests/captures/torque/two-nodes.JB")[..]).unwrap();
        let job = &records.jobs[0];
        assert_eq!(
            (job.id.as_str(), job.uid, job.user.as_str()),
            ("0.tg036", Some(2001), "user1")
        );
        assert_eq!(job.exec_host, "tg036/0-1+tg037/0-1".parse().unwrap());
        assert_eq!(job.moms().nth(1).unwrap().1, Some(30003));
        assert_eq!(job.asked.as_ref().unwrap().cpus, 4);
    }

    #[test]
    fn no_output_and_an_empty_list_are_no_jobs() {
        for text in [
            "",
            "\n",
            "<Data></Data>",
            "<?xml version=\"1.0\"?>\n<Data/>",
        ] {
            assert!(read(text.as_bytes()).unwrap().jobs.is_empty(), "{text}");
        }
    }

    #[test]
    fn escaped_text_stays_text() {
        let text = "<Data><Job><Job_Id> 1.s </Job_Id><comment>&lt;exec_host&gt; &#65; & b</comment></Job></Data>";
        assert_eq!(
            read(text.as_bytes()).unwrap().jobs[0].comment.as_deref(),
            Some("<exec_host> A & b")
        );
    }

    #[test]
    fn what_is_cut_forged_or_not_xml_is_refused() {
        let deep = format!("<Job>{}", "<a>".repeat(100));
        for (text, cause) in [
            ("qstat: Unknown Job Id", "not XML"),
            ("<Data><Job><Job_Id>1.s</Job_Id></Job>", "cut short"),
            ("<Data><Job><Job_Id>1.s</Job_Id>", "cut short"),
            (
                "<Job><Job_Id>1</Job_Id><exec_host>a/0</exec_host><exec_host>a/1</exec_host></Job>",
                "twice",
            ),
            (&deep, "deeper"),
        ] {
            let error = read(text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
