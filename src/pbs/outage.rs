//! Tells from a node's record why the node is out of service.

use super::ServerNode;

/// The start of our part of an OpenPBS vnode's comment.
pub const OURS: &str = "cpusetctl: ";
/// Separates our part of that comment from the admin's, as in `cpusetctl: bad | rack 4`.
pub const SEPARATOR: &str = " | ";
/// The start of the comment that OpenPBS writes when a hook's `fail_action` takes a vnode offline.
const BY_A_HOOK: &str = "offlined by hook";
/// The start of the comment that OpenPBS writes when it loses a mom.
pub const NODE_DOWN: &str = "node down";
const NO_CONTACT: &str = "the server doesn't hear from its mom";

impl ServerNode {
    /// Whether the server has lost the node's mom, or Torque's health check has taken the node out.
    pub fn is_down(&self) -> bool {
        self.state.contains("down") || self.state.contains("unknown")
    }

    pub fn is_offline(&self) -> bool {
        self.state.contains("offline")
    }

    /// Whether an admin has taken the node out of service, or has let Torque power it down.
    pub fn is_set_aside(&self) -> bool {
        self.is_asleep || self.is_offline() && self.fault_in_comment().is_none()
    }

    /// What a health check has told the server. On Torque, the check can be the site's own.
    pub fn fault(&self) -> Option<&str> {
        self.message_fault().or_else(|| self.fault_in_comment())
    }

    /// The fault in a Torque mom's status.
    pub fn message_fault(&self) -> Option<&str> {
        let message = self.message.strip_prefix("ERROR")?;
        let message = message.trim_start_matches([':', ' ']);
        let ours = message.strip_prefix(OURS);
        Some(ours.map_or(message, |ours| {
            ours.trim_end_matches("; run cpusetctl doctor")
        }))
    }

    fn fault_in_comment(&self) -> Option<&str> {
        let comment = self.comment.as_str();
        let fault = match comment.strip_prefix(OURS) {
            Some(ours) => ours.split(SEPARATOR).next(),
            None => comment.starts_with(BY_A_HOOK).then_some(comment),
        };
        fault.filter(|_| self.is_offline())
    }

    /// The admin's part of the comment. Torque appends each failed health check to a node's note,
    /// and can leave it there when the node has recovered.
    fn admins_note(&self) -> Option<&str> {
        let comment = self.comment.as_str();
        let note = match comment.strip_prefix(OURS) {
            Some(ours) => ours.split_once(SEPARATOR)?.1,
            None if comment.starts_with(BY_A_HOOK) || comment.starts_with(NODE_DOWN) => "",
            None => comment.split("ERROR").next()?.trim_end_matches([' ', '-']),
        };
        Some(note).filter(|note| !note.is_empty())
    }

    /// Why the node is down, offline or asleep, followed by any note of the admin's. `None` for a
    /// node that is in service.
    pub fn why_out(&self) -> Option<String> {
        // Only Torque marks a node down for a fault, so any other node that is down has lost its mom.
        let is_lost = self.is_asleep || self.is_down() && self.message_fault().is_none();
        match self.fault() {
            _ if is_lost => Some(self.why_lost()),
            _ if !self.is_down() && !self.is_offline() => None,
            fault => Some(self.with_note(fault.unwrap_or("an admin has taken it offline"))),
        }
    }

    /// The reason for a node whose mom the server doesn't hear from.
    pub fn why_lost(&self) -> String {
        self.with_note(if self.is_asleep {
            "it is powered down"
        } else {
            NO_CONTACT
        })
    }

    fn with_note(&self, cause: &str) -> String {
        match self.admins_note() {
            Some(note) => format!("{cause} ({note})"),
            None => cause.to_owned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Flavor;

    #[test]
    fn the_reason_is_the_health_checks_or_else_the_states_and_has_the_admins_note() {
        const OLD: &str = "rack 4 - ERROR cpusetctl: mended since; run cpusetctl doctor";
        const BAD: &str = "state=down,message=ERROR cpusetctl: bad; run cpusetctl doctor,gres=";
        const SITES: &str = "message=ERROR: no /home, no /scratch,netload=0";
        for (state, comment, status, expected) in [
            ("free", OLD, "", ""),
            ("down", OLD, BAD, "bad (rack 4)"),
            ("down", "", SITES, "no /home, no /scratch"),
            ("down", "ERROR old", "message=EVENT:x", NO_CONTACT),
            ("offline", OLD, "", "an admin has taken it offline (rack 4)"),
            ("offline", "cpusetctl: bad | a | b", "", "bad (a | b)"),
            ("offline", "offlined by hook x", "", "offlined by hook x"),
            ("state-unknown,down", "node down: closed", "", NO_CONTACT),
            ("free", "cpusetctl: bad", "", ""),
        ] {
            let pairs = [
                ("name", "n"),
                ("state", state),
                ("note", comment),
                ("status", status),
            ];
            let node = ServerNode::from_attributes(pairs.into_iter().collect(), Flavor::Torque);
            assert_eq!(node.unwrap().why_out().unwrap_or_default(), expected);
        }
    }
}
