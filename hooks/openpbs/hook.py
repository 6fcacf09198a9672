"""OpenPBS's hook for cpusetctl. It passes each event on, and the answer back.

It runs on Python 3.6, in a new process for each event. So it imports nothing that OpenPBS hasn't
loaded already; `subprocess` alone would take longer than cpusetctl does.
"""

import os

import pbs

MYPY = False
if MYPY:
    from typing import Callable, Dict, List, Optional, Tuple

# `cpusetctl setup` fills this in.
COMMAND = ["@CPUSETCTL@"]

EVENTS = {
    pbs.EXECJOB_BEGIN: "begin",
    pbs.EXECJOB_LAUNCH: "launch",
    pbs.EXECJOB_ATTACH: "attach",
    pbs.EXECJOB_POSTSUSPEND: "suspend",
    pbs.EXECJOB_PRERESUME: "resume",
    pbs.EXECJOB_RESIZE: "resize",
    pbs.EXECJOB_EPILOGUE: "epilogue",
    pbs.EXECJOB_END: "end",
    pbs.EXECJOB_ABORT: "abort",
    pbs.EXECHOST_PERIODIC: "periodic",
}


def run(arguments: "List[str]", variables: "Dict[str, str]") -> "Tuple[bool, str, str]":
    """Whether it succeeded, its answer, and its message."""
    # A node of an earlier release would refuse a new flag, and ignores a variable.
    environment = {"PATH": "/usr/bin:/bin", "CPUSETCTL_HOOK_SETS_STATE": "1", **variables}
    environment["CPUSETCTL_HOOK_SERVES_JOB"] = "1"
    pipes = [os.pipe(), os.pipe()]
    pid = os.fork()
    if pid == 0:
        try:
            os.dup2(pipes[0][1], 1)
            os.dup2(pipes[1][1], 2)
            os.execve(COMMAND[0], COMMAND + arguments, environment)
        finally:
            os._exit(127)
    texts = []
    # The message is a few lines, which wait in their pipe.
    for reader, writer in pipes:
        os.close(writer)
        with open(reader, "rb") as pipe:
            texts.append(pipe.read().decode("utf-8", "replace"))
    return os.waitpid(pid, 0)[1] == 0, texts[0], texts[1]


def variables(job: "pbs.Job") -> "Dict[str, str]":
    texts = {"SELECT": job.schedselect, "JOB_NAME": job.Job_Name, "QUEUE": job.queue}
    # A mom isn't sent exec_host. This names each chunk's mom; whole, it can be too long for a variable.
    moms = str(job.exec_host2).split("+")
    texts["EXEC_HOST"] = "+".join(mom.split(":")[0].split(".")[0] for mom in moms)
    return {f"CPUSETCTL_{key}": str(text) for key, text in texts.items() if text is not None}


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


def open_output(job: "pbs.Job", is_errors: bool, is_delivered: bool) -> "Optional[int]":
    """The job's output or its errors, for appending. The path is the user's, so the user opens it."""
    import pwd

    is_errors = {"oe": False, "eo": True}.get(str(job.Join_Path), is_errors)
    if is_delivered:
        path = str(job.Error_Path if is_errors else job.Output_Path).partition(":")[2]
    else:
        path = str(job.stderr_file() if is_errors else job.stdout_file())
    uid, gid, groups = os.geteuid(), os.getegid(), os.getgroups()
    try:
        user = pwd.getpwnam(str(job.euser))
        os.initgroups(user.pw_name, user.pw_gid)
        os.setegid(user.pw_gid)
        os.seteuid(user.pw_uid)
        if os.path.isdir(path):
            path = os.path.join(path, job.id + (".ER" if is_errors else ".OU"))
        if os.path.isfile(path) and os.stat(path).st_uid == user.pw_uid:
            return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
    except (KeyError, OSError):
        pass
    finally:
        os.seteuid(uid)
        os.setegid(gid)
        os.setgroups(groups)
    return None


def read(path: str) -> str:
    with open(path, errors="replace") as file:
        return file.read()


def run_sites_epilogue(job: "pbs.Job") -> None:
    """As the mom would, if no hook had the epilogue event."""
    import pwd

    private = (pbs.pbs_conf.get("PBS_MOM_HOME") or pbs.pbs_conf["PBS_HOME"]) + "/mom_priv"
    script = f"{private}/epilogue"
    if not job.in_ms_mom() or not os.path.isfile(script):
        return
    hooks = [read(f"{private}/hooks/{name}") for name in os.listdir(f"{private}/hooks") if name[-3:] == ".HK"]
    # With another such hook, the mom didn't run it before either, or that hook runs it.
    if sum("execjob_epilogue" in hook and "enabled=false" not in hook for hook in hooks) > 1:
        return
    if os.stat(script).st_uid != 0 or os.stat(script).st_mode & 0o522 != 0o500:
        pbs.logmsg(pbs.LOG_WARNING, f"cpusetctl: {script} is not run, since it has the wrong owner or mode")
        return
    config = read(f"{private}/config").splitlines() if os.path.exists(f"{private}/config") else []
    alarms = ["30"] + [line.split()[-1] for line in config if line.split()[:1] == ["$prologalarm"]]
    facts = [job.id, job.euser, job.egroup, job.Job_Name, job.session_id or 0, job.Resource_List]
    facts += [job.resources_used, job.queue, job.Account_Name or "null", job.Exit_status or 0]
    outputs = [open_output(job, is_errors, False) for is_errors in (False, True)]
    pid = os.fork()
    if pid == 0:
        try:
            for number, output in enumerate([None, *outputs]):
                os.dup2(os.open(os.devnull, os.O_RDWR) if output is None else output, number)
            home = job.jobdir or pwd.getpwnam(str(job.euser)).pw_dir
            os.chdir(str(home) if os.access(str(home), os.X_OK) else "/")
            os.environ["PBS_JOBDIR"] = str(home)
            os.execv("/usr/bin/timeout", ["timeout", "-s", "KILL", alarms[-1], script, *map(str, facts)])
        finally:
            os._exit(127)
    os.waitpid(pid, 0)


def apply(event: "pbs.Event", name: str, node: str, answer: str, succeeded: bool) -> None:
    for_owner = ""
    for line in answer.splitlines():
        target, resource, value = line.split(" ", 2)
        if target in ("offline", "online", "comment"):
            set_state(event, target, resource, value)
        elif target == "tell":
            for_owner += f"{resource} {value}\n"
        elif target == "env":
            event.env[resource] = value.replace(",", "\\,")
        elif succeeded and target == "node":
            event.vnode_list[node].resources_available[resource] = value
        elif succeeded:
            job = event.job_list[target] if name == "periodic" else event.job
            convert = {"cput": pbs.duration, "mem": pbs.size, "vmem": pbs.size}.get(resource, str)
            job.resources_used[resource] = convert(value)
    output = open_output(event.job, False, name != "epilogue") if for_owner else None
    if output is not None:
        os.write(output, for_owner.encode())


def pass_on(event: "pbs.Event", name: str) -> None:
    # Every mom gets the hook, and has to run jobs whether or not it has the program.
    if not os.path.exists(COMMAND[0]):
        pbs.logmsg(pbs.LOG_WARNING, f"cpusetctl: there is no {COMMAND[0]}, so jobs are not confined here")
        return
    node = pbs.get_local_nodename()
    arguments = ["hook", name, f"--node={node}", *describe(event, name)]
    succeeded, answer, message = run(arguments, {} if name == "periodic" else variables(event.job))
    apply(event, name, node, answer, succeeded)
    if not succeeded and name != "epilogue":
        # The mom deletes a job whose script's launch is rejected. A later task's failure is that task's.
        if name == "launch" and event.job.in_ms_mom() and event.job.substate != pbs.JOB_SUBSTATE_RUNNING:
            event.job.rerun()
        event.reject(" ".join(message.split()) or "cpusetctl was killed, or can't be run")


def withdraw_own_share(job: "pbs.Job") -> None:
    """After a hook, a sister sends the server its own figures, and at the end they would replace the sums."""
    for resource in "cput", "cpupercent", "mem", "vmem":
        job.resources_used[resource] = None


def main() -> None:
    event = pbs.event()
    # Once an admin has set `freq`, the server runs the hook too, with an event that it never asked for.
    name = EVENTS.get(event.type)
    if name == "epilogue":
        # A failure here would delete a job that is being requeued.
        steps: List[Callable[[], None]]
        steps = [lambda: pass_on(event, "epilogue"), lambda: run_sites_epilogue(event.job)]
        for step in steps:
            try:
                step()
            except Exception as error:
                pbs.logmsg(pbs.LOG_WARNING, f"cpusetctl: in the epilogue: {error!r}")
    elif name:
        if name == "end" and not event.job.in_ms_mom():
            withdraw_own_share(event.job)
        pass_on(event, name)


main()
