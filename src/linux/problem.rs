//! Errors that name their cure, and the exit status that each kind gets.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A bad call or bad input.
    Input,
    /// The node or the server failed, and will fail again.
    Node,
    /// The node or the server failed in a way that is worth another try.
    Transient,
}

#[derive(Debug)]
pub struct Problem {
    pub kind: ErrorKind,
    pub cause: String,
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

    /// An error that doesn't say otherwise is a failed system call, and so the node's.
    pub fn of(error: &anyhow::Error) -> Self {
        error
            .downcast_ref::<Problem>()
            .map_or(Self::Node, |problem| problem.kind)
    }

    /// For a command that only works on what it was given, where no node can be at fault.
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

/// Which part of the node made a start fail, and so what `health` has to try again. For an error
/// that is marked with none of these, it tries the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeFault {
    Placement,
    Name,
    Permission,
    Clients,
    /// A client failed, but the server may just be down.
    Server,
    /// Another mom uses this one's state or parent cpuset.
    SecondMom,
    /// The fault is the job's or another host's.
    NotThisNode,
}

impl NodeFault {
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

/// What an error is about, where a script would act on that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Usage,
    Settings,
    NeedsRoot,
    NoSuchJob,
}

impl Subject {
    pub fn mark(self, mut error: anyhow::Error) -> anyhow::Error {
        if let Some(problem) = error.downcast_mut::<Problem>() {
            problem.subject = Some(self);
        }
        error
    }
}

/// The `kind` of a failure in JSON. The manual lists them.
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
