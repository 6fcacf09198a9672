"""Stands in for pbs_server, with no scheduler. Each client is a function that returns its output."""

from __future__ import annotations

import contextlib
import itertools
import pwd
import re
import signal
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from getopt import GetoptError, getopt

import batch
import formats
from model import MOM_PORTS, SERVER, Job, Refusal, ask_mom


@dataclass
class Call:
    user: str
    host: str
    inside_job: str
    options: dict[str, str]
    operands: list[str]


@dataclass
class Server:
    up: bool = True
    query_other_jobs: bool = False
    sister_is_operator: bool = False


server = Server()
# Which tests share a guest varies. With three digits, ids sort the same as text and as numbers in every run.
numbers = itertools.count(100)


def is_operator(call: Call) -> bool:
    return call.user == "root" and (call.host == SERVER or server.sister_is_operator)


def may_see(call: Call, job: Job) -> bool:
    return server.query_other_jobs or is_operator(call) or call.user == job.user


def named_job(call: Call) -> Job:
    name = call.operands[0].partition("@")[0]
    name = name if "." in name else f"{name}.{SERVER}"
    if name not in batch.jobs:
        raise Refusal(153, f"Unknown Job Id Error {name}")
    return batch.jobs[name]


def pairs(text: str) -> dict[str, str]:
    return {name: value for name, _, value in (pair.partition("=") for pair in text.split(",") if pair)}


def qsub(call: Call) -> str:
    options, number = call.options, next(numbers)
    resources = pairs(options["-l"])
    script = ""
    if call.operands:
        with open(call.operands[0]) as file:
            script = file.read()
    job = Job(
        f"{number}.{SERVER}",
        call.user,
        resources["nodes"],
        script,
        name=options.get("-N", "STDIN"),
        account=options.get("-A", ""),
        arguments=options.get("-F", ""),
        interactive="-I" in options,
        exclusive="-n" in options,
        resources=resources | {"neednodes": resources["nodes"]},
        variables={"PBS_O_WORKDIR": pwd.getpwnam(call.user).pw_dir} | pairs(options.get("-v", "")),
        output_directory=options.get("-o", ""),
    )
    if "-t" in options:
        first, last = map(int, options["-t"].split("-"))
        for index in range(first, last + 1):
            member = replace(job, id=f"{number}[{index}].{SERVER}", name=f"{job.name}-{index}")
            batch.jobs[member.id] = member
        return f"{number}[].{SERVER}\n"
    batch.jobs[job.id] = job
    return f"qsub: waiting for job {job.id} to start\n" if job.interactive else f"{job.id}\n"


def qrun(call: Call) -> None:
    batch.run(named_job(call))


def qdel(call: Call) -> None:
    job = named_job(call)
    if job.state in "QC":
        job.state = "C"
    else:
        batch.next_state[job.id] = "C"
        batch.signal(job, signal.SIGKILL)


def qrerun(call: Call) -> None:
    job = named_job(call)
    batch.next_state[job.id] = "Q"
    batch.signal(job, signal.SIGKILL)


def qsig(call: Call) -> None:
    job = named_job(call)
    number, state = {"suspend": (signal.SIGSTOP, "S"), "resume": (signal.SIGCONT, "R")}[call.options["-s"]]
    batch.signal(job, number)
    job.state = state


def qstat(call: Call) -> str:
    if "-B" in call.options:
        operators = "    operators = root@tg037\n" if server.sister_is_operator else ""
        return f"Server: {SERVER}\n{operators}    query_other_jobs = {server.query_other_jobs}\n"
    if not call.operands:
        return formats.qstat([job for job in list(batch.jobs.values()) if may_see(call, job)])
    job = named_job(call)
    if not may_see(call, job):
        raise Refusal(159, f"Unauthorized Request  {job.id}")
    return formats.table_with_comment(job) if "-s" in call.options else formats.qstat([job])


def qalter(call: Call) -> None:
    job = named_job(call)
    name, _, value = call.options["-W"].partition("=")
    if call.user == job.user and name == "checkpoint_restart_status":
        job.restart_status = value.strip('"')
        return
    if call.user == job.user:
        raise Refusal(155, f"Cannot set attribute, read only or insufficient permission  {job.id}")
    if not is_operator(call):
        raise Refusal(159, f"Unauthorized Request  MSG=operation not permitted {job.id}")
    job.comment = call.options["-W"].removeprefix("comment=").strip("\"'")


def pbsnodes(call: Call) -> str:
    if any(name not in batch.nodes for name in call.operands):
        raise Refusal(1, "Unknown node  MSG=cannot locate specified node")
    body = ""
    for name in call.operands or batch.nodes:
        body += formats.pbsnodes_node(batch.nodes[name], batch.running_on(name), sent.get(name, "gres="))
    return f"<Data>{body}</Data>\n"


def qmgr(call: Call) -> None:
    command = call.options["-c"]
    if match := re.fullmatch(r"set node (\w+) np=(\d+)", command):
        batch.nodes[match[1]].np = int(match[2])
    elif match := re.fullmatch(r"set server query_other_jobs=(true|false)", command):
        server.query_other_jobs = match[1] == "true"
    elif match := re.fullmatch(r"set server operators=(\S+)", command):
        server.sister_is_operator = "root@tg037" in match[1].split(",")
    else:
        raise Refusal(1, f"the stand-in doesn't know `{command}`")


def qterm(_: Call) -> None:
    server.up = False


def pbs_server(_: Call) -> None:
    server.up = True


# What each mom last sent in its status.
sent: dict[str, str] = {}


def momctl(call: Call) -> str:
    """Asks the hosts in turn. A host that fails is left out, and the last one decides the status."""
    *others, last = call.options.get("-h", call.host).split(",")
    answers = ""
    for host in others:
        with contextlib.suppress(Refusal):
            answers += ask_one_mom(call, host)
    return answers + ask_one_mom(call, last)


def ask_one_mom(call: Call, host: str) -> str:
    if int(call.options.get("-p", 15003)) != MOM_PORTS.get(host):
        raise Refusal(1, f"cannot connect to MOM on node '{host}', errno=111 (Connection refused)")
    if "-C" in call.options:
        lines = ask_mom(host, "resources")
        varattr = lines.pop("varattr", " ")
        gres = "+".join(f"{name}:{line}" for name, line in reversed(lines.items()))[:1023]
        sent[host] = f"gres={gres},varattr={varattr}"
        return f"mom {host} successfully cycled cycle forced\n"
    if "-d" in call.options:
        return f"\nHost: {host}/{ask_mom(host, 'query', 'mom_host')}   Version: 6.1.3   PID: 1\n"
    name, _, value = call.options["-q"].partition("=")
    if name == "clearmsg":
        batch.nodes[host].down = False
        return f"{host:>12}: {name:>12} = 'messages cleared'\n"
    line = ask_mom(host, "query", name, value)
    return f"{host:>12}: {name:>12} = '{name}={line}'\n"


def pbsdsh(call: Call) -> None:
    job = batch.jobs[call.inside_job]
    vnodes = [int(call.options["-n"])] if "-n" in call.options else range(len(job.vnodes))
    for vnode in vnodes:
        if status := ask_mom(job.vnodes[vnode], "spawn", job, vnode, call.operands, "-E" in call.options):
            # A task's failure isn't pbsdsh's.
            raise Refusal(0, f"task {vnode} exit status {status}")


# Each with its options, as getopt spells them.
CLIENTS: dict[str, tuple[Callable[[Call], str | None], str]] = {
    "qsub": (qsub, "A:F:Ij:l:nN:o:t:v:"),
    "qrun": (qrun, ""),
    "qdel": (qdel, ""),
    "qrerun": (qrerun, ""),
    "qsig": (qsig, "s:"),
    "qstat": (qstat, "Bfstx"),
    "qalter": (qalter, "W:"),
    "qmgr": (qmgr, "c:"),
    "qterm": (qterm, "t:"),
    "pbs_server": (pbs_server, ""),
    "pbsnodes": (pbsnodes, "x"),
    "momctl": (momctl, "Cd:h:p:q:"),
    "pbsdsh": (pbsdsh, "En:"),
}


def answer(name: str, uid: str, host: str, inside_job: str, *argv: str) -> tuple[int, str, str]:
    if not server.up and name not in ("pbs_server", "momctl", "pbsdsh"):
        return 111, "", f"{name}: cannot connect to server {SERVER} (errno=111) Connection refused\n"
    function, spelling = CLIENTS[name]
    try:
        options, operands = getopt(list(argv), spelling)
        # Only -l can be given more than once.
        merged = dict(options) | {"-l": ",".join(value for option, value in options if option == "-l")}
        call = Call(pwd.getpwuid(int(uid)).pw_name, host, inside_job, merged, operands)
        return 0, function(call) or "", ""
    except Refusal as refusal:
        return refusal.status, "", f"{name}: {refusal.message}\n"
    except GetoptError as error:
        return 2, "", f"{name}: in the stand-in, {error}\n"


def serve(connection: socket.socket) -> None:
    """A request is a count and that many words, each ended by NUL."""
    with connection:
        words = [b""]
        while len(words) < 2 or len(words) < int(words[0]) + 2:
            if not (data := connection.recv(65536)):
                return
            words = (b"\0".join(words) + data).split(b"\0")
        status, *texts = answer(*(word.decode() for word in words[1:-1]))
        out, err = (text.encode() for text in texts)
        connection.sendall(b"%d %d %d\n%s%s" % (status, len(out), len(err), out, err))


def main() -> None:
    listener = socket.create_server(("", 15001))
    while True:
        threading.Thread(target=serve, args=[listener.accept()[0]]).start()


if __name__ == "__main__":
    main()
