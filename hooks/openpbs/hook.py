"""OpenPBS's hook for cpusetctl. It passes each event on, and the answer back.

It runs on Python 3.6, in a new process for each event. So it imports nothing that OpenPBS hasn't
loaded already; `subprocess` alone would take longer than cpusetctl does.
"""

import os
import time

import pbs

MYPY = False
if MYPY:
    from typing import Callable, Dict, List, Optional, Tuple

# `cpusetctl setup` fills this in.
COMMAND = ["@CPUSETCTL@"]

# Linux allows an argument or a variable 128 KiB, with its name.
LONGEST_ARGUMENT = 131000
# The longest wait for a job's output, which can be on a file system that hangs.
OUTPUT_SECONDS = 5
# The class of the mom's log messages that has a task's environment.
PBSEVENT_DEBUG2 = 0x100
SIGKILL = 9
# The variables that name the socket directories of tmux and screen, and where a job's own directory is.
SOCKET_VARIABLES = ("TMUX_TMPDIR", "SCREENDIR")
SOCKETS = "/run/cpusetctl/sockets/"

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


def fork(work: "Callable[[], object]") -> int:
    """Starts a child process that does `work` and exits. Returns the child's pid."""
    pid = os.fork()
    if pid == 0:
        try:
            work()
        finally:
            os._exit(127)
    return pid


def do_within(seconds: float, what: str, work: "Callable[[], object]") -> None:
    """Does `work` in a child process, and kills that child when the time is up.

    The mom does nothing else until the hook has exited. A process that waits for a hung file system
    can survive SIGKILL, so that process must not be the hook itself.
    """

    def work_in_own_group() -> None:
        os.setpgid(0, 0)
        work()

    pid, deadline = fork(work_in_own_group), time.monotonic() + seconds
    while os.waitpid(pid, os.WNOHANG)[0] == 0:
        if time.monotonic() > deadline:
            os.kill(-pid if os.getpgid(pid) == pid else pid, SIGKILL)
            pbs.logmsg(pbs.LOG_WARNING, f"cpusetctl: gave up on {what} after {seconds} s")
            return
        time.sleep(0.005)


def run(arguments: "List[str]", variables: "Dict[str, str]", text: str) -> "Tuple[bool, str, str]":
    """Runs cpusetctl with `text` as its input. Returns whether it succeeded, its answer and its message."""
    environment = {f"CPUSETCTL_{name}": value for name, value in variables.items()}
    # On a node that still has release 1.0.1, the program gives its whole answer only with these two.
    environment.update(CPUSETCTL_HOOK_SETS_STATE="1", CPUSETCTL_HOOK_SERVES_JOB="1", PATH="/usr/bin:/bin")
    if "PBS_CONF_FILE" in os.environ:
        environment["PBS_CONF_FILE"] = os.environ["PBS_CONF_FILE"]
    pipes = [os.pipe(), os.pipe()]

    def become_the_program() -> None:
        if text:
            os.dup2(pipe_from(text), 0)
        os.dup2(pipes[0][1], 1)
        os.dup2(pipes[1][1], 2)
        os.execve(COMMAND[0], COMMAND + arguments, environment)

    pid = fork(become_the_program)
    texts = []
    # The message is a few lines, which wait in their pipe.
    for reader, writer in pipes:
        os.close(writer)
        with open(reader, "rb") as pipe:
            texts.append(pipe.read().decode("utf-8", "replace"))
    return os.waitpid(pid, 0)[1] == 0, texts[0], texts[1]


def pipe_from(text: str) -> int:
    """Returns a pipe to read `text` from. A child fills the pipe, and dies if the reader exits early."""
    reader, writer = os.pipe()

    def fill() -> None:
        os.close(reader)
        with open(writer, "wb") as pipe:
            pipe.write(text.encode("utf-8", "replace"))

    fork(fill)
    os.close(writer)
    return reader


def describe(event: "pbs.Event", name: str) -> "Tuple[List[str], Dict[str, str], str]":
    """Returns the arguments, the variables and the input that tell cpusetctl of the event.

    A node with an earlier release would refuse a new flag, but ignores a new variable.
    """
    if name == "periodic":
        return list(event.job_list.keys()), {}, ""
    job = event.job
    # The launch hook is a child of the process that becomes the task.
    pid = event.pid if name == "attach" else os.getppid()
    flags = {"user": job.euser, "place": job.Resource_List["place"], "run": job.run_count, "pid": pid}
    variables = {"JOB_NAME": job.Job_Name, "QUEUE": job.queue}
    if name in ("epilogue", "end"):
        variables["WALLTIME"] = job.resources_used["walltime"]
    if job.is_checkpointed():
        variables["CHECKPOINTED"] = "1"
    # A mom isn't sent exec_host, but exec_host2 also names each chunk's mom.
    hosts = "+".join(mom.split(":")[0].split(".")[0] for mom in str(job.exec_host2).split("+"))
    # These three have an entry for each chunk, so they can be of any length.
    lists = [str(job.exec_vnode or ""), str(job.schedselect or ""), hosts]
    if all(len(each.encode("utf-8", "replace")) <= LONGEST_ARGUMENT for each in lists):
        flags["exec-vnode"], variables["SELECT"], variables["EXEC_HOST"] = lists
        text = ""
    else:
        variables["CHUNKS_ON_STDIN"] = "1"
        text = "\0".join(lists)
    return (
        [f"--{key}={value!s}" for key, value in flags.items() if value is not None] + [job.id],
        {key: str(value) for key, value in variables.items() if value is not None},
        text,
    )


def keep_task_out_of_log() -> bool:
    """Stops this process from logging the task's environment. Returns whether that has worked.

    When a launch hook has run, pbs_python compares the task's environment with the one before. If
    they differ, it writes both to the mom's log, which every user can read. The `pbs` module has no
    switch for that, so this clears the messages' class in the log mask of this one process.
    """
    try:
        import ctypes

        mask = ctypes.POINTER(ctypes.c_long).in_dll(ctypes.CDLL(None), "log_event_mask")
        mask[0] &= ~PBSEVENT_DEBUG2
    except (ImportError, OSError, ValueError):
        return False
    return True


def set_variables(environment: "Dict[str, str]", given: "Dict[str, str]") -> None:
    """Gives a task its variables, by the rules that the starter follows under Torque."""
    if not keep_task_out_of_log():
        if given:
            pbs.logmsg(pbs.LOG_WARNING, f"cpusetctl: without ctypes, a task can't get {', '.join(given)}")
        return
    # `qsub -V` in another job passes on that job's socket directory, which the user hasn't chosen.
    inherited = [name for name in SOCKET_VARIABLES if environment.get(name, "").startswith(SOCKETS)]
    if inherited or any(name in given for name in SOCKET_VARIABLES):
        # TMUX and STY name the session that the job was submitted from, and outrank any directory.
        for name in ["TMUX", "STY", *inherited]:
            environment.pop(name, None)
    for name, value in given.items():
        if name not in SOCKET_VARIABLES or name not in environment:
            environment[name] = value.replace(",", "\\,")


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

    def become_the_script() -> None:
        outputs = [open_output(job, is_errors, False) for is_errors in (False, True)]
        for number, output in enumerate([None, *outputs]):
            os.dup2(os.open(os.devnull, os.O_RDWR) if output is None else output, number)
        home = job.jobdir or pwd.getpwnam(str(job.euser)).pw_dir
        os.chdir(str(home) if os.access(str(home), os.X_OK) else "/")
        os.environ["PBS_JOBDIR"] = str(home)
        os.execv(script, [script, *map(str, facts)])

    do_within(int(alarms[-1]), f"{script} for job {job.id}", become_the_script)


def tell_owner(job: "pbs.Job", text: str, is_delivered: bool) -> None:
    def append() -> None:
        output = open_output(job, False, is_delivered)
        if output is not None:
            os.write(output, text.encode())

    do_within(OUTPUT_SECONDS, f"the output of job {job.id}", append)


def apply(event: "pbs.Event", name: str, node: str, answer: str, succeeded: bool) -> None:
    for_owner, for_task = "", {}
    for line in answer.splitlines():
        target, resource, value = line.split(" ", 2)
        if target in ("offline", "online", "comment"):
            set_state(event, target, resource, value)
        elif target == "tell":
            for_owner += f"{resource} {value}\n"
        elif target == "env":
            for_task[resource] = value
        elif succeeded and target == "node":
            event.vnode_list[node].resources_available[resource] = value
        elif succeeded:
            job = event.job_list[target] if name == "periodic" else event.job
            convert = {"cput": pbs.duration, "mem": pbs.size, "vmem": pbs.size}.get(resource, str)
            job.resources_used[resource] = convert(value)
    if name == "launch":
        set_variables(event.env, for_task)
    if for_owner:
        tell_owner(event.job, for_owner, name != "epilogue")


def is_scripts_launch(job: "pbs.Job") -> bool:
    """Whether a launch is that of the job's script, and not that of a later task."""
    if hasattr(pbs, "JOB_SUBSTATE_RUNNING"):
        return job.in_ms_mom() and job.substate != pbs.JOB_SUBSTATE_RUNNING
    # A mom of OpenPBS 20.0 doesn't update the substate, but shows a session only once the script runs.
    return job.in_ms_mom() and not job.session_id


def pass_on(event: "pbs.Event", name: str) -> None:
    # Every mom gets the hook, and has to run jobs whether or not it has the program.
    if not os.path.exists(COMMAND[0]):
        pbs.logmsg(pbs.LOG_WARNING, f"cpusetctl: there is no {COMMAND[0]}, so jobs are not confined here")
        return
    node = pbs.get_local_nodename()
    arguments, variables, text = describe(event, name)
    variables["HOOK_HIDES_ENVIRONMENT"] = "1"
    succeeded, answer, message = run(["hook", name, f"--node={node}", *arguments], variables, text)
    apply(event, name, node, answer, succeeded)
    if not succeeded and name != "epilogue":
        # The mom deletes a job whose script's launch is rejected. A later task's failure is that task's.
        if name == "launch" and is_scripts_launch(event.job):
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
