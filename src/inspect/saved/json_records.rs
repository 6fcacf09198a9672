//! Finds OpenPBS's JSON among other saved text, and notices an answer that is empty or cut short.

use anyhow::anyhow;
use cpusetctl_pbs::json::{self, Event};

use super::{Line, OF_QUEUES, Saved, records};

pub struct Reader {
    json: json::Reader,
    /// What the client's answer has held so far. `None` until an answer's heading has been seen.
    content: Option<Content>,
}

enum Content {
    Nothing,
    JobsOrNodes,
    /// Queues or servers.
    Others,
}

impl Default for Reader {
    fn default() -> Self {
        Self {
            json: json::Reader::new(records::wants),
            content: None,
        }
    }
}

impl Reader {
    /// Returns whether the line was JSON. `is_fold` says that the line could also continue a value
    /// of `qstat -f`.
    pub fn feed(&mut self, line: &Line, is_fold: bool, saved: &mut Saved) -> bool {
        let is_json = if self.json.is_open() {
            line.is_continued || self.json.is_json(line.text)
        } else {
            // An admin may paste an answer from its list of jobs or nodes onwards.
            let starts_list =
                line.text.starts_with("\"Jobs\"") || line.text.starts_with("\"nodes\"");
            !is_fold && (starts_list || self.json.is_json(line.text))
        };
        if !is_json {
            return false;
        }
        for event in self.json.feed(line.text, line.is_continued) {
            self.take(event, saved);
        }
        match self.content.take_if(|_| !self.json.is_open()) {
            Some(Content::Nothing) => saved.is_idle = true,
            Some(Content::Others) => saved.unread = Some(OF_QUEUES),
            Some(Content::JobsOrNodes) | None => {}
        }
        true
    }

    fn take(&mut self, event: Event, saved: &mut Saved) {
        match event {
            Event::Record(kind, attributes) => saved.add(kind, attributes),
            Event::Damage(error) => saved.reject(&error),
            Event::Heading => self.content = Some(Content::Nothing),
            Event::Section(_) if self.content.is_none() => {}
            Event::Section(name) if name == "Jobs" || name == "nodes" => {
                self.content = Some(Content::JobsOrNodes)
            }
            Event::Section(_) => self.content = Some(Content::Others),
        }
    }

    pub fn finish(&mut self, saved: &mut Saved) {
        let is_in_answer = self.content.take().is_some();
        match self.json.finish() {
            Err(error) => saved.reject(&error),
            Ok(()) if is_in_answer => {
                saved.reject(&anyhow!("the JSON is cut short, so records may be missing"))
            }
            Ok(()) => {}
        }
    }
}
