"""Scripts in place of Torque's clients, which describe one job on thousands of hosts.

No guest has room for so many moms. The node that the test runs on is the job's first.
"""

from .guest import FIRST, Result
from .node import Node

DIRECTORY = "/vm/wide"
JOB = "7.server"
PROLOGUE = f"prologue {JOB} user1 user1 wide '' batch ''"
START_TIME = 100
SCRIPTS = {
    "qstat": """case $1 in
-x) cat head comment tail ;;
-s) printf '\\n-----\\nrow\\n'; cat comment ;;
esac""",
    "qalter": 'printf %s "${2#comment=}" >comment',
    "pbsnodes": "cat nodes",
    "momctl": """for host in $(echo "$2" | tr , ' '); do
    echo "$host: cpusets = 'cpusets=v1;1;0-15;@server;7:8-9/1/p;end'"
done""",
}


class WideJob:
    def __init__(self, node: Node, hosts: int, late: int = 0, request: str = "") -> None:
        """The server has the reports of all sisters but the last `late`, which answer only `momctl`."""
        self.node, guest = node, node.guest
        sisters = [f"n{number:05}.compute.example.org" for number in range(2, hosts + 1)]
        exec_host = "+".join(f"{name}/0-1" for name in [FIRST, *sisters])
        job = f"<Job_Id>{JOB}</Job_Id><job_state>R</job_state><start_time>{START_TIME}</start_time>"
        status = f"jobs={JOB},gres=cpusets:v1;1;0-15;@server;7:0-1/0-1/p;end"
        times = [START_TIME + 1] * (len(sisters) - late) + [START_TIME] * late
        nodes = "".join(
            f"<Node><name>{name}</name><status>rectime={time},{status}</status></Node>"
            for name, time in zip(sisters, times, strict=True)
        )
        files = {
            "head": f"<Data><Job>{job}<exec_host>{exec_host}</exec_host>{request}<comment>",
            "comment": "",
            "tail": "</comment></Job></Data>\n",
            "nodes": f"<Data>{nodes}</Data>\n",
            "calls": "",
        }
        guest.run(f"mkdir -p {DIRECTORY}")
        for name, text in files.items():
            guest.write(f"{DIRECTORY}/{name}", text)
        for name, script in SCRIPTS.items():
            text = f"#!/bin/sh\ncd {DIRECTORY}\necho {name} >>calls\n{script}\n"
            guest.write(f"{DIRECTORY}/{name}", text, mode=0o755)

    def prologue(self) -> Result:
        return self.node.cpusetctl(PROLOGUE, check=False)

    def epilogue(self) -> None:
        self.node.cpusetctl(f"epilogue {JOB} user1 user1 wide 0 '' '' batch '' 0")

    def calls(self) -> list[str]:
        return (self.node.guest.read(f"{DIRECTORY}/calls") or "").split()

    def comment(self) -> str:
        return self.node.guest.read(f"{DIRECTORY}/comment") or ""

    def set_comment(self, text: str) -> None:
        self.node.guest.write(f"{DIRECTORY}/comment", text)
