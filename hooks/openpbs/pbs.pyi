"""As much of OpenPBS's `pbs` module as the hook uses, for the type checker."""

from typing import NoReturn

EXECJOB_BEGIN: int
EXECJOB_LAUNCH: int
EXECJOB_ATTACH: int
EXECJOB_POSTSUSPEND: int
EXECJOB_PRERESUME: int
EXECJOB_RESIZE: int
EXECJOB_EPILOGUE: int
EXECJOB_END: int
EXECJOB_ABORT: int
EXECHOST_PERIODIC: int
EXECHOST_STARTUP: int
JOB_SUBSTATE_RUNNING: int
LOG_WARNING: int
ND_FREE: int
ND_OFFLINE: int
pbs_conf: dict[str, str]

class Job:
    id: str
    euser: object
    exec_host2: object
    exec_vnode: object
    schedselect: object
    run_count: object
    egroup: object
    queue: object
    jobdir: object
    session_id: object
    Job_Name: object
    Account_Name: object
    Exit_status: object
    Join_Path: object
    Output_Path: object
    Error_Path: object
    Resource_List: dict[str, object]
    resources_used: dict[str, object]
    substate: int
    def in_ms_mom(self) -> bool: ...
    def is_checkpointed(self) -> bool: ...
    def stdout_file(self) -> str | None: ...
    def stderr_file(self) -> str | None: ...
    def rerun(self) -> None: ...

class Vnode:
    state: int
    comment: str | None
    resources_available: dict[str, object]

class Event:
    type: int
    pid: int
    job: Job
    env: dict[str, str]
    job_list: dict[str, Job]
    vnode_list: dict[str, Vnode]
    def reject(self, message: str) -> NoReturn: ...

def duration(text: str) -> object: ...
def size(text: str) -> object: ...
def event() -> Event: ...
def vnode(name: str) -> Vnode: ...
def get_local_nodename() -> str: ...
def logmsg(level: int, message: str) -> None: ...
