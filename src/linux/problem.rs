//! Errors that say what to do about them, and the exit status that each kind of error gets.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The command line or an input file is wrong.
    Input,
    /// The node or the server failed, and will fail again.
    Node,
    /// The node or the server failed, but another try may succeed. A busy server is an example.
    Transient,
}

/// An error with its cure. Make one with [`ErrorKind::error`].
#[derive(Debug)]
pub struct Problem {
    pub kind: ErrorKind,
    /// What went wrong.
    pub cause: String,
    /// What to do about it, if possible as a command that can be pasted.
    pub cure: String,
    pub fault: Option<NodeFault>,
    pub subject: Option<Subject>,
}

impl fmt::Display for Problem {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}\n  mend it with: {}", self.cause, self.cure)
    }
}

impl std::error::Error for Problem {}

impl ErrorKind {
    pub fn error(self, cause: impl fmt::Display, cure: impl fmt::Display) -> anyhow::Error {
        Problem {
            kind: self,
            cause: cause.to_string(),
            cure: cure.to_string(),
            fault: None,
            subject: None,
        }
        .into()
    }

    /// The kind of any error. An error that is not a `Problem` comes from a failed system call, so
    /// it counts as the node's.
    pub fn of(error: &anyhow::Error) -> Self {
        error
            .downcast_ref::<Problem>()
            .map_or(Self::Node, |problem| problem.kind)
    }

    /// Turns an error into an input error. A command such as `plan` works only on what it was
    /// given, so no node can be at fault.
    pub fn on_input(mut error: anyhow::Error) -> anyhow::Error {
        if let Some(problem) = error.downcast_mut::<Problem>() {
            problem.kind = Self::Input;
        }
        error
    }

    pub fn exit_status(self) -> u8 {
        match self {
            Self::Input => 2,
            Self::Node | Self::Transient => 3,
        }
    }
}

/// The part of the node that made a start fail. `health` tests that part again to see whether the
/// node has recovered. If an error has no such mark, `health` tests the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeFault {
    /// The job can't be placed on this node's CPUs and memory.
    Placement,
    /// The server, or the job's list of hosts, doesn't have this node's name.
    Name,
    /// The server refuses a request, such as publishing a job's layout.
    Permission,
    /// A PBS client, such as `qstat`, is missing or broken.
    Clients,
    /// A PBS client failed, but the reason may only be that the server is down.
    Server,
    /// Another mom on this host uses the same state directory or the same parent cpuset.
    SecondMom,
    /// The server offers more memory or GPUs on this node than the node has for jobs.
    Offer,
    /// This node is fine. The fault lies with the job or with another host.
    NotThisNode,
}

impl NodeFault {
    /// Attaches this fault to an error. Only a `Problem` can carry the mark.
    pub fn mark(self, mut error: anyhow::Error) -> anyhow::Error {
        if let Some(problem) = error.downcast_mut::<Problem>() {
            problem.fault = Some(self);
        }
        error
    }

    pub fn of(error: &anyhow::Error) -> Option<Self> {
        error.downcast_ref::<Problem>()?.fault
    }
}

/// What an error is about, for the cases that a script may want to tell apart. See [`json_kind`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Usage,
    Settings,
    NeedsRoot,
    NoSuchJob,
}

impl Subject {
    /// Attaches this subject to an error. Only a `Problem` can carry the mark.
    pub fn mark(self, mut error: anyhow::Error) -> anyhow::Error {
        if let Some(problem) = error.downcast_mut::<Problem>() {
            problem.subject = Some(self);
        }
        error
    }
}

/// The value of `kind` when a failure is printed as JSON. The manual lists these values.
pub fn json_kind(error: &anyhow::Error) -> &'static str {
    let Some(problem) = error.downcast_ref::<Problem>() else {
        return "node";
    };
    match (problem.subject, problem.fault, problem.kind) {
        (Some(Subject::Usage), ..) => "usage",
        (Some(Subject::Settings), ..) => "settings",
        (Some(Subject::NeedsRoot), ..) => "needs-root",
        (Some(Subject::NoSuchJob), ..) => "no-such-job",
        (_, Some(NodeFault::Permission), _) => "permission",
        (_, Some(NodeFault::Clients | NodeFault::Server), _) => "server",
        (.., ErrorKind::Input) => "input",
        (.., ErrorKind::Transient) => "busy",
        (.., ErrorKind::Node) => "node",
    }
}
