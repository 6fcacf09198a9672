"""Runs an OpenPBS hook for one event, with a fake `pbs` module. Prints what the hook has set, as JSON.

Usage: fire_hook HOOK EVENT FACTS, where FACTS is a JSON object with the keys that `main` reads.
"""

import ctypes
import json
import sys
from types import SimpleNamespace
from typing import Any

JOB_EVENTS = "BEGIN LAUNCH ATTACH POSTSUSPEND PRERESUME RESIZE EPILOGUE END ABORT"
EVENTS = ["EXECHOST_PERIODIC", "EXECHOST_STARTUP", *(f"EXECJOB_{name}" for name in JOB_EVENTS.split())]
RUNNING = 42


class Rejected(SystemExit):
    """OpenPBS's `reject` ends the hook."""


def reject(message: str) -> None:
    raise Rejected(message)


class Resources(dict[str, object]):
    """OpenPBS gives None for a resource that isn't set."""

    def __missing__(self, name: str) -> None:
        return None


def make_job(job_id: str, facts: dict[str, Any]) -> SimpleNamespace:
    node, chunk, output = facts["node"], facts["chunk"], facts["output"]
    job = SimpleNamespace(
        id=job_id,
        euser=facts["user"],
        egroup=facts["user"],
        exec_vnode=f"({node}:{chunk})",
        exec_host2=f"{node}.site:15002/0",
        schedselect=f"1:{chunk}",
        run_count=1,
        queue="workq",
        substate=RUNNING - 1,
        session_id=None,
        jobdir=None,
        Job_Name="sweep",
        Account_Name=None,
        Exit_status=0,
        Join_Path="oe",
        Output_Path=f"{node}:{output}",
        Resource_List=Resources(),
        resources_used=Resources(),
        is_checkpointed=lambda: False,
        in_ms_mom=lambda: True,
        stdout_file=lambda: output,
        is_requeued=False,
    )
    job.rerun = lambda: setattr(job, "is_requeued", True)
    return job


def make_vnode(_name: str) -> SimpleNamespace:
    return SimpleNamespace(resources_available={})


def main() -> None:
    hook, name, facts = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    jobs = {job_id: make_job(job_id, facts) for job_id in facts["jobs"]}
    event = SimpleNamespace(
        type=name,
        job=jobs[facts["jobs"][0]],
        job_list=jobs,
        pid=facts["pid"],
        env={},
        vnode_list={facts["node"]: make_vnode(facts["node"])},
        reject=reject,
    )
    log: list[str] = []
    pbs: Any = SimpleNamespace(
        event=lambda: event,
        get_local_nodename=lambda: facts["node"],
        logmsg=lambda _level, message: log.append(message),
        vnode=make_vnode,
        duration=int,
        size=str,
        pbs_conf={"PBS_HOME": facts["home"]},
        LOG_WARNING=0,
        ND_FREE="free",
        ND_OFFLINE="offline",
        JOB_SUBSTATE_RUNNING=RUNNING,
        **{each: each for each in EVENTS},
    )
    sys.modules["pbs"] = pbs
    # This stands in for `log_event_mask`, a C variable that only OpenPBS's own Python has.
    vars(ctypes)["POINTER"] = lambda _type: SimpleNamespace(in_dll=lambda *_: [0xFFF])

    rejection = None
    try:
        with open(hook) as source:
            exec(source.read(), {})
    except Rejected as rejected:
        rejection = str(rejected)
    outcome = {
        "rejection": rejection,
        "is_requeued": event.job.is_requeued,
        "used": {job_id: job.resources_used for job_id, job in jobs.items()},
        "variables": event.env,
        "log": log,
    }
    print(json.dumps(outcome))


if __name__ == "__main__":
    main()
