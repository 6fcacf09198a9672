//! Finds each `<Job>` and `<Node>` in Torque's XML and parses it alone, so that a damaged record
//! doesn't spoil the others.

use anyhow::anyhow;
use cpusetctl_pbs::xml;

use super::{Line, Saved, records::with_mended_layout};

/// The tags that start a record. `<job>` in lower case starts a mom's job file.
const RECORDS: [&str; 3] = ["Job>", "Node>", "job>"];

#[derive(Default)]
pub struct Reader {
    /// The text so far of a record that ends on a later line.
    record: String,
    is_in_record: bool,
    is_in_list: bool,
}

impl Reader {
    pub fn ignores(&self, line: &Line) -> bool {
        !self.is_in_record && !line.text.contains('<')
    }

    /// Returns whether the line was XML.
    pub fn feed(&mut self, line: &Line, saved: &mut Saved) -> bool {
        let (text, mut start, mut is_xml) = (line.text, 0, self.is_in_record);
        if self.is_in_record && !line.is_continued {
            self.record.push('\n');
        }
        for at in memchr::memchr_iter(b'<', text.as_bytes()) {
            let tag = &text[at + 1..];
            let (name, is_end) = tag
                .strip_prefix('/')
                .map_or((tag, false), |name| (name, true));
            if tag.starts_with("Data></Data>") || tag.starts_with("Data/>") {
                saved.is_idle = true;
            }
            if name.starts_with("Data>") {
                self.interrupt(saved);
                (self.is_in_list, is_xml) = (!is_end, true);
            }
            let Some(kind) = RECORDS.iter().find(|kind| name.starts_with(**kind)) else {
                continue;
            };
            is_xml = true;
            if !is_end {
                self.interrupt(saved);
                (self.is_in_record, start) = (true, at);
            } else if self.is_in_record {
                self.record.push_str(&text[start..at + 2 + kind.len()]);
                self.parse(saved);
            }
        }
        if self.is_in_record {
            self.record.push_str(&text[start..]);
        }
        is_xml
    }

    fn parse(&mut self, saved: &mut Saved) {
        match xml::parse(&self.record) {
            Ok(records) => {
                for job in records.jobs {
                    saved.add_job(with_mended_layout(job));
                }
                records
                    .nodes
                    .into_iter()
                    .for_each(|node| saved.add_node(node));
            }
            Err(error) => saved.reject(&error.context(self.name())),
        }
        self.record.clear();
        self.is_in_record = false;
    }

    /// Call this when something else begins. A record that is still open will then never end.
    pub fn interrupt(&mut self, saved: &mut Saved) {
        if self.is_in_record {
            saved.reject(&anyhow!("{} is cut short", self.name()));
            self.record.clear();
            (self.is_in_record, self.is_in_list) = (false, false);
        }
    }

    pub fn finish(&mut self, saved: &mut Saved) {
        self.interrupt(saved);
        if std::mem::take(&mut self.is_in_list) {
            saved.reject(&anyhow!("the XML is cut short, so records may be missing"));
        }
    }

    fn name(&self) -> String {
        let name = ["<Job_Id>", "<name>"]
            .iter()
            .find_map(|tag| self.record.split_once(tag)?.1.split('<').next());
        format!(
            "the record of {:.80}",
            name.unwrap_or("an unnamed job or node").trim()
        )
    }
}
