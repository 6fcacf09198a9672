"""OpenPBS's hook for cpusetctl. It passes each event to `cpusetctl hook`, and does what the answer says.

Each line of the answer is one of these:

    JOBID RESOURCE VALUE     Set the job's `resources_used.RESOURCE`.
    node RESOURCE VALUE      Set this node's `resources_available.RESOURCE`.
    size VNODE NAME=VALUE... Set several of a vnode's `resources_available`, and make the vnode if need be.
    offline VNODE COMMENT    Take a vnode offline. `online` brings it back, and `comment` leaves its state.
    env NAME VALUE           Give a variable to the task that is being launched.
    rlimit as BYTES          Limit that task's address space. -1 lifts the limit.
    tell TEXT                Add a line to the job's output.
    log TEXT                 Add a line to the mom's log.
    epilogue SECONDS PATH    Run the site's own epilogue script, with that time limit.

The hook has to run on Python 3.6, and the mom starts a new process for each event. So the hook avoids
modules that OpenPBS hasn't loaded already. Importing `subprocess` would take longer than cpusetctl does.
"""

import os
import time

import pbs

# The type checker takes MYPY to be true. This spares each event the import of `typing`.
MYPY = False
if MYPY:
    from typing import Callable, Dict, List, Optional, Tuple

# `cpusetctl setup` fills this in.
COMMAND = ["@CPUSETCTL@"]

# The longest wait for a job's output, which can be on a file system that hangs.
OUTPUT_SECONDS = 5
# The mom's log gets a task's environment in messages of this class.
PBSEVENT_DEBUG2 = 0x100
SIGKILL = 9
# Any pipe holds this many bytes.
PIPE_BUF = 4096
# The variables that tell tmux and screen where to keep their sockets.
SOCKET_VARIABLES = ("TMUX_TMPDIR", "SCREENDIR")
# The directory that holds the jobs' own socket directories.
SOCKETS = "/run/cpusetctl/sockets/"
GPU_FIGURES = ("gpupercent", "gpumemmaxpercent")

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
    pbs.EXECHOST_STARTUP: "startup",
}


def warn(text: str) -> None:
    """Adds a line to the mom's log."""
    try:
        pbs.logmsg(pbs.LOG_WARNING, f"cpusetctl: {text}")
    except SystemError:
        # OpenPBS 23.06 can't log from Python 3.10 and later. That must not fail the event.
        import syslog

        syslog.syslog(syslog.LOG_DAEMON | syslog.LOG_WARNING, f"cpusetctl: {text}")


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
            warn(f"gave up on {what} after {seconds} s")
            return
        time.sleep(0.005)


def pipe_from(data: bytes) -> "Tuple[int, Optional[int]]":
    """Returns a pipe to read `data` from, and the pid of any child process that fills the pipe.

    The hook itself writes only what fits in the pipe. For more it would have to wait for the reader,
    and a reader that exits early can kill the writer.
    """
    reader, writer = os.pipe()

    def fill() -> None:
        os.close(reader)
        with open(writer, "wb") as pipe:
            pipe.write(data)

    filler = None
    if len(data) <= PIPE_BUF:
        os.write(writer, data)
    else:
        filler = fork(fill)
    os.close(writer)
    return reader, filler


def run(arguments: "List[str]", variables: "Dict[str, str]", text: str) -> "Tuple[bool, str, str]":
    """Runs cpusetctl with `text` as its input. Returns whether it succeeded, its answer and its errors."""
    environment = {f"CPUSETCTL_{name}": value for name, value in variables.items()}
    environment["PATH"] = "/usr/bin:/bin"
    if "PBS_CONF_FILE" in os.environ:
        environment["PBS_CONF_FILE"] = os.environ["PBS_CONF_FILE"]
    source, filler = pipe_from(text.encode("utf-8", "replace"))
    answer_pipe, error_pipe = os.pipe(), os.pipe()

    def become_the_program() -> None:
        os.dup2(source, 0)
        os.dup2(answer_pipe[1], 1)
        os.dup2(error_pipe[1], 2)
        os.execve(COMMAND[0], COMMAND + arguments, environment)

    pid = fork(become_the_program)
    os.close(source)
    outputs = []
    # Reading one pipe after the other is safe, because an error of a few lines fits in its pipe.
    for reader, writer in answer_pipe, error_pipe:
        os.close(writer)
        with open(reader, "rb") as pipe:
            outputs.append(pipe.read().decode("utf-8", "replace"))
    succeeded = os.waitpid(pid, 0)[1] == 0
    if filler:
        os.waitpid(filler, 0)
    return succeeded, outputs[0], outputs[1]


def describe(event: "pbs.Event", name: str) -> "Tuple[List[str], Dict[str, str], str]":
    """Returns the arguments, the variables and the input that tell cpusetctl of the event."""
    if name in ("periodic", "startup"):
        return list(event.job_list.keys()) if name == "periodic" else [], {"HOOK_SETS_SIZES": "1"}, ""
    job = event.job
    # The launch hook is a child of the process that becomes the task.
    pid = event.pid if name == "attach" else os.getppid()
    flags = {"user": job.euser, "place": job.Resource_List["place"], "run": job.run_count, "pid": pid}
    arguments = [f"--{key}={value!s}" for key, value in flags.items() if value is not None]
    # The site's epilogue runs only on a job's first node.
    if name == "epilogue" and job.in_ms_mom():
        arguments.append("--sites-epilogue")

    # The last three variables are always set. The hook of release 1.0.1, which a server can still have,
    # sets none of them, and cpusetctl answers it differently.
    variables = {
        "JOB_NAME": job.Job_Name,
        "QUEUE": job.queue,
        "GROUP": job.egroup,
        "PVMEM": job.Resource_List["pvmem"] if name == "launch" else None,
        "WALLTIME": job.resources_used["walltime"] if name in ("epilogue", "end") else None,
        "CPUT": job.resources_used["cput"] if name == "epilogue" else None,
        "MEM": job.resources_used["mem"] if name == "epilogue" else None,
        "EXIT_STATUS": job.Exit_status if name in ("epilogue", "end") else None,
        "CHECKPOINTED": "1" if job.is_checkpointed() else None,
        "CHUNKS_ON_STDIN": "1",
        "HOOK_HIDES_ENVIRONMENT": "1",
        "HOOK_SETS_SIZES": "1",
    }

    # A mom isn't sent exec_host, but exec_host2 also names each chunk's mom.
    hosts = "+".join(mom.split(":")[0].split(".")[0] for mom in str(job.exec_host2).split("+"))
    # These three lists have an entry for each chunk. They are sent as input, because they can be longer
    # than the 128 KiB that Linux allows an argument or a variable.
    chunks = [str(job.exec_vnode or ""), str(job.schedselect or ""), hosts]
    return (
        [*arguments, job.id],
        {key: str(value) for key, value in variables.items() if value is not None},
        "\0".join(chunks),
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
            warn(f"without ctypes, a task can't get {', '.join(given)}")
        return
    # `qsub -V` in another job passes on that job's socket directory, which the user hasn't chosen.
    inherited = [name for name in SOCKET_VARIABLES if environment.get(name, "").startswith(SOCKETS)]
    if inherited or any(name in given for name in SOCKET_VARIABLES):
        # TMUX and STY name the session that the job was submitted from. tmux and screen would use that
        # session, whatever the socket directory is.
        for name in ["TMUX", "STY", *inherited]:
            environment.pop(name, None)
    for name, value in given.items():
        if name not in SOCKET_VARIABLES or name not in environment:
            # OpenPBS keeps the environment as a list with commas between the variables.
            environment[name] = value.replace(",", "\\,")


def limit_address_space(limit: int) -> None:
    import resource

    resource.prlimit(os.getppid(), resource.RLIMIT_AS, (limit, limit))


def vnode_named(event: "pbs.Event", name: str) -> "pbs.Vnode":
    if name not in event.vnode_list:
        event.vnode_list[name] = pbs.vnode(name)
    return event.vnode_list[name]


def set_vnode_size(vnode: "pbs.Vnode", amounts: str) -> None:
    for resource, amount in (pair.split("=") for pair in amounts.split()):
        # A server that lacks the resource creates it, with the type of this value.
        vnode.resources_available[resource] = int(amount) if amount.isdigit() else pbs.size(amount)


def set_vnode_state(vnode: "pbs.Vnode", verb: str, comment: str) -> None:
    if verb != "comment":
        vnode.state = pbs.ND_OFFLINE if verb == "offline" else pbs.ND_FREE
    vnode.comment = comment or None


def open_output(job: "pbs.Job", is_errors: bool, is_delivered: bool) -> "Optional[int]":
    """Opens the job's output file or its error file for appending. Returns None if it can't.

    Until the file `is_delivered`, it is in the mom's spool directory. After that it is where the user
    asked for it. The user chooses that path, so the file is opened with the user's rights, not root's.
    """
    import pwd

    # With `qsub -j`, both streams share one file.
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


def run_sites_epilogue(job: "pbs.Job", script: str, seconds: int) -> None:
    """Runs the site's script with the arguments, directory and output that the mom would give it."""
    import pwd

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

    do_within(seconds, f"{script} for job {job.id}", become_the_script)


def run_sites_epilogue_without_the_program(job: "pbs.Job") -> None:
    """The program normally decides whether the script runs. A node without it must not lose its epilogue."""
    private = (pbs.pbs_conf.get("PBS_MOM_HOME") or pbs.pbs_conf["PBS_HOME"]) + "/mom_priv"
    script, hooks_with_the_event = f"{private}/epilogue", 0
    if not os.path.isfile(script):
        return
    for name in os.listdir(f"{private}/hooks"):
        if name.endswith(".HK"):
            with open(f"{private}/hooks/{name}", errors="replace") as file:
                hook = file.read()
            hooks_with_the_event += "execjob_epilogue" in hook and "enabled=false" not in hook
    if os.stat(script).st_uid != 0 or os.stat(script).st_mode & 0o522 != 0o500:
        warn(f"{script} is not run, since it has the wrong owner or mode")
    elif hooks_with_the_event <= 1:
        # The hook's own alarm, which allows for the script, ends it long before a day is over.
        run_sites_epilogue(job, script, 86400)


def tell_owner(job: "pbs.Job", text: str, is_delivered: bool) -> None:
    def append() -> None:
        output = open_output(job, False, is_delivered)
        if output is not None:
            os.write(output, text.encode())

    do_within(OUTPUT_SECONDS, f"the output of job {job.id}", append)


def apply(event: "pbs.Event", name: str, node: str, answer: str, succeeded: bool) -> None:
    """Does what each line of the answer says. A job's resources are set only on success."""
    for_owner, for_task, sites_epilogue = "", {}, None
    try:
        for line in answer.splitlines():
            kind, key, value = line.split(" ", 2)
            if kind in ("offline", "online", "comment"):
                set_vnode_state(vnode_named(event, key), kind, value)
            elif kind == "size":
                set_vnode_size(vnode_named(event, key), value)
            elif kind == "rlimit":
                limit_address_space(int(value))
            elif kind == "env":
                for_task[key] = value
            elif kind == "tell":
                for_owner += f"{key} {value}\n"
            elif kind == "log":
                warn(f"{key} {value}")
            elif kind == "epilogue":
                sites_epilogue = value, int(key)
            elif kind == "node":
                vnode_named(event, node).resources_available[key] = value
            elif succeeded:
                job = event.job_list[kind] if name == "periodic" else event.job
                convert = {"cput": pbs.duration, "mem": pbs.size, "vmem": pbs.size}.get(key, str)
                job.resources_used[key] = int(value) if key in GPU_FIGURES else convert(value)
        if name == "launch":
            set_variables(event.env, for_task)
        if for_owner:
            tell_owner(event.job, for_owner, is_delivered=name != "epilogue")
    finally:
        # The site's script comes last, since it is told the job's final figures. A failure of ours must
        # not keep the script from running.
        if sites_epilogue:
            run_sites_epilogue(event.job, *sites_epilogue)


def is_scripts_launch(job: "pbs.Job") -> bool:
    """Whether a launch is that of the job's script, and not that of a later task."""
    if hasattr(pbs, "JOB_SUBSTATE_RUNNING"):
        return job.in_ms_mom() and job.substate != pbs.JOB_SUBSTATE_RUNNING
    # A mom of OpenPBS 20.0 doesn't update the substate, but shows a session only once the script runs.
    return job.in_ms_mom() and not job.session_id


def pass_on(event: "pbs.Event", name: str) -> None:
    """Tells cpusetctl of the event and applies its answer. Rejects the event if cpusetctl fails."""
    # The server sends the hook to every mom, and a mom without the program still has to run jobs.
    if not os.path.exists(COMMAND[0]):
        warn(f"there is no {COMMAND[0]}, so jobs are not confined here")
        if name == "epilogue" and event.job.in_ms_mom():
            run_sites_epilogue_without_the_program(event.job)
        return
    node = pbs.get_local_nodename()
    arguments, variables, text = describe(event, name)
    succeeded, answer, message = run(["hook", name, f"--node={node}", *arguments], variables, text)
    apply(event, name, node, answer, succeeded)
    if not succeeded and name != "epilogue":
        # The mom would delete a job whose script's launch is rejected, so ask for the job to be requeued.
        # When a later task is rejected, only that task fails.
        if name == "launch" and is_scripts_launch(event.job):
            event.job.rerun()
        event.reject(" ".join(message.split()) or "cpusetctl was killed, or can't be run")


def unset_own_figures(job: "pbs.Job") -> None:
    """Unsets this node's figures for a job whose first node is another.

    After any hook, the mom sends the server its own figures. At the job's end, those would replace the
    sums over all the job's nodes.
    """
    # Only a site with `gpu_usage` has the GPUs' resources.
    of_gpus = [name for name in GPU_FIGURES if getattr(job.resources_used, name, None) is not None]
    for resource in ["walltime", "cput", "cpupercent", "mem", "vmem", *of_gpus]:
        job.resources_used[resource] = None


def main() -> None:
    event = pbs.event()
    # If an admin sets the hook's `freq`, the server runs the hook too, with an event that is not in EVENTS.
    name = EVENTS.get(event.type)
    if name == "epilogue":
        # If this event fails, the mom deletes the job, even one that is being requeued.
        try:
            pass_on(event, name)
        except Exception as error:
            warn(f"in the epilogue: {error!r}")
    elif name:
        if name == "end" and not event.job.in_ms_mom():
            unset_own_figures(event.job)
        pass_on(event, name)


main()
