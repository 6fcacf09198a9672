"""OpenPBS's hook for cpusetctl. It decides nothing: it passes each event on, and the answer back.

It runs on Python 3.6, in a new process for each event. So it imports nothing that OpenPBS hasn't
loaded already; `subprocess` alone would take longer than cpusetctl does.
"""

import os

import pbs

MYPY = False
if MYPY:
    from typing import List, Tuple

# `cpusetctl setup` fills this in.
COMMAND = ["@CPUSETCTL@"]

EVENTS = {
    pbs.EXECJOB_BEGIN: "begin",
    pbs.EXECJOB_LAUNCH: "launch",
    pbs.EXECJOB_ATTACH: "attach",
    pbs.EXECJOB_POSTSUSPEND: "suspend",
    pbs.EXECJOB_PRERESUME: "resume",
    pbs.EXECJOB_RESIZE: "resize",
    pbs.EXECJOB_END: "end",
    pbs.EXECJOB_ABORT: "abort",
    pbs.EXECHOST_PERIODIC: "periodic",
}


def run(arguments: "List[str]", select: str) -> "Tuple[bool, str]":
    """Whether it succeeded, and all that it printed."""
    # A node of an earlier release would refuse a new flag, and ignores a variable.
    environment = {"PATH": "/usr/bin:/bin", "CPUSETCTL_SELECT": select}
    environment.update(CPUSETCTL_HOOK_SETS_STATE="1", CPUSETCTL_HOOK_TELLS_OWNER="1")
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.dup2(writer, 1)
            os.dup2(writer, 2)
            os.execve(COMMAND[0], COMMAND + arguments, environment)
        finally:
            os._exit(127)
    os.close(writer)
    with open(reader, "rb") as pipe:
        output = pipe.read().decode("utf-8", "replace")
    return os.waitpid(pid, 0)[1] == 0, output


def describe(event: "pbs.Event", name: str) -> "List[str]":
    if name == "periodic":
        return list(event.job_list.keys())
    job = event.job
    # The launch hook is a child of the process that becomes the task.
    pid = event.pid if name == "attach" else os.getppid()
    facts = {
        "user": job.euser,
        "exec-vnode": job.exec_vnode,
        "place": job.Resource_List["place"],
        "run": job.run_count,
        "pid": pid,
    }
    return [f"--{key}={value!s}" for key, value in facts.items() if value is not None] + [job.id]


def set_state(event: "pbs.Event", verb: str, name: str, comment: str) -> None:
    if name not in event.vnode_list:
        event.vnode_list[name] = pbs.vnode(name)
    vnode = event.vnode_list[name]
    if verb != "comment":
        vnode.state = pbs.ND_OFFLINE if verb == "offline" else pbs.ND_FREE
    vnode.comment = comment or None


def tell_owner(job: "pbs.Job", text: str) -> None:
    """The output has been delivered by now. Its path is the user's, so the user opens it."""
    import pwd

    is_joined = str(job.Join_Path) == "eo"
    path = str(job.Error_Path if is_joined else job.Output_Path).partition(":")[2]
    pid = os.fork()
    if pid == 0:
        try:
            user = pwd.getpwnam(str(job.euser))
            os.initgroups(user.pw_name, user.pw_gid)
            os.setgid(user.pw_gid)
            os.setuid(user.pw_uid)
            if os.path.isdir(path):
                path = os.path.join(path, job.id + (".ER" if is_joined else ".OU"))
            if os.path.isfile(path) and os.stat(path).st_uid == user.pw_uid:
                os.write(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK), text.encode())
        finally:
            os._exit(0)
    os.waitpid(pid, 0)


def main() -> None:
    event = pbs.event()
    # Once an admin has set `freq`, the server runs the hook too, with an event that it never asked for.
    if event.type not in EVENTS:
        return
    name, node = EVENTS[event.type], pbs.get_local_nodename()
    # Every mom gets the hook, and has to run jobs whether or not it has the program.
    if not os.path.exists(COMMAND[0]):
        pbs.logmsg(pbs.LOG_WARNING, f"cpusetctl: there is no {COMMAND[0]}, so jobs are not confined here")
        return
    select = str(event.job.schedselect) if name in ("begin", "resume", "resize") else ""
    succeeded, output = run(["hook", name, f"--node={node}", *describe(event, name)], select)
    lines, for_owner = [], ""
    for line in output.splitlines():
        if line.startswith(("offline ", "online ", "comment ")):
            set_state(event, *line.split(" ", 2))
        elif line.startswith("tell "):
            for_owner += line[len("tell ") :] + "\n"
        else:
            lines.append(line)
    if for_owner:
        tell_owner(event.job, for_owner)
    if not succeeded:
        # The mom deletes a job whose script's launch is rejected. A later task's failure is that task's.
        if name == "launch" and event.job.in_ms_mom() and event.job.substate != pbs.JOB_SUBSTATE_RUNNING:
            event.job.rerun()
        event.reject(" ".join(" ".join(lines).split()) or "cpusetctl was killed, or can't be run")
    for line in lines:
        target, resource, value = line.split(" ", 2)
        if target == "node":
            event.vnode_list[node].resources_available[resource] = value
        else:
            job = event.job_list[target] if name == "periodic" else event.job
            job.resources_used[resource] = value


main()
