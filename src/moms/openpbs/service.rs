//! Takes an OpenPBS host out of service while the host can't start jobs, and brings it back. Torque
//! needs no such code, because its mom acts on what `health` prints.
//!
//! We bring back only the vnodes that we took offline. We know them by a comment that starts with
//! `cpusetctl: `. The server keeps the comment, so it outlives a reboot of the node.

use anyhow::Result;
use cpusetctl_pbs::{
    Server, ServerNode,
    outage::{NODE_DOWN, OURS, SEPARATOR},
};

use super::vnodes;

#[derive(Debug, PartialEq)]
pub struct Change {
    pub vnode: String,
    /// `None` leaves the state as it is.
    pub is_offline: Option<bool>,
    pub comment: String,
}

/// Returns the changes that this host's vnodes need. `fault` is why the host can't start jobs, if
/// it can't. `own` is the host's natural vnode, if that is known.
pub fn changes(
    server: &Server,
    host: &str,
    own: Option<&ServerNode>,
    fault: Option<&str>,
) -> Result<Vec<Change>> {
    // The usual case is a healthy host that is in service. It must not list all vnodes, which is
    // too much for every node to do every two minutes.
    if fault.is_none()
        && own.is_some_and(|own| !own.state.contains("offline") && !own.comment.starts_with(OURS))
    {
        return Ok(Vec::new());
    }
    // Any change would make the server take a Stale vnode for a live one.
    Ok(vnodes::of_host(server, host)?
        .iter()
        .filter(|vnode| !vnode.is_stale())
        .filter_map(|vnode| change(vnode, fault))
        .collect())
}

/// Returns the change that one vnode needs. A vnode that an admin has taken offline is left alone.
pub fn change(vnode: &ServerNode, fault: Option<&str>) -> Option<Change> {
    let ours = vnode.comment.strip_prefix(OURS);
    let admins = ours.map_or(vnode.comment.as_str(), |ours| {
        ours.split_once(SEPARATOR).map_or("", |(_, rest)| rest)
    });
    // The server leaves that comment for a moment after the mom's return.
    let admins = if admins.starts_with(NODE_DOWN) {
        ""
    } else {
        admins
    };
    let was_offline = vnode.state.contains("offline");
    let (is_offline, comment) = match (fault, ours) {
        (Some(_), None) if was_offline => return None,
        (Some(fault), _) if admins.is_empty() => (Some(true), format!("{OURS}{fault}")),
        (Some(fault), _) => (Some(true), format!("{OURS}{fault}{SEPARATOR}{admins}")),
        (None, Some(_)) => (was_offline.then_some(false), admins.to_owned()),
        (None, None) => return None,
    };
    (!was_offline || comment != vnode.comment).then(|| Change {
        vnode: vnode.vnode.clone(),
        is_offline,
        comment,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_vnode_that_we_took_offline_comes_back_and_it_keeps_the_admins_comment() {
        for (state, comment, fault, expected) in [
            (
                "free",
                "",
                Some("bad"),
                Some((Some(true), "cpusetctl: bad")),
            ),
            (
                "job-busy",
                "rack 4",
                Some("bad"),
                Some((Some(true), "cpusetctl: bad | rack 4")),
            ),
            ("offline", "cpusetctl: bad | rack 4", Some("bad"), None),
            (
                "offline",
                "cpusetctl: bad | a | b",
                Some("worse"),
                Some((Some(true), "cpusetctl: worse | a | b")),
            ),
            (
                "offline",
                "cpusetctl: bad | rack 4",
                None,
                Some((Some(false), "rack 4")),
            ),
            (
                "free",
                "cpusetctl: bad",
                Some("bad"),
                Some((Some(true), "cpusetctl: bad")),
            ),
            ("free", "cpusetctl: bad", None, Some((None, ""))),
            ("offline", "new disk", Some("bad"), None),
            ("offline", "", None, None),
        ] {
            let vnode = ServerNode {
                state: state.into(),
                comment: comment.into(),
                ..ServerNode::default()
            };
            let change = change(&vnode, fault);
            let found = change
                .as_ref()
                .map(|change| (change.is_offline, change.comment.as_str()));
            assert_eq!(found, expected, "{state} {comment} {fault:?}");
        }
    }
}
