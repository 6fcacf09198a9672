"""The XML that Torque 6.1.3 writes, less the fields that say nothing about placement."""

import time

from model import MOM_PORTS, SERVER, Job, Node, ranges


def element(name: str, text: object, attributes: str = "") -> str:
    if text is None:
        return ""
    escaped = str(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return f"<{name}{attributes}>{escaped}</{name}>"


def job_attributes(job: Job, flags: str = "", **more: object) -> list[str]:
    fields = {
        "Job_Name": job.name,
        "Job_Owner": f"{job.user}@{SERVER}",
        "job_state": job.state,
        "queue": "batch",
        "server": SERVER,
        "Account_Name": job.account or None,
        "exec_host": job.exec_host or None,
        "interactive": job.interactive or None,
        "Variable_List": ",".join(f"{name}={value}" for name, value in job.variables.items()),
        "euser": job.user,
        "egroup": job.user,
        "comment": job.comment,
        "checkpoint_restart_status": job.restart_status,
        "exit_status": job.exit_status,
        "mtime": int(time.time()),
        "start_count": job.start_count or None,
        "job_radix": 0,
        "node_exclusive": job.exclusive or None,
    } | more
    resources = "".join(element(name, value, flags) for name, value in job.resources.items())
    return [element(name, value, flags) for name, value in fields.items() if value is not None] + [
        f"<Resource_List>{resources}</Resource_List>"
    ]


def qstat(jobs: list[Job]) -> str:
    if not jobs:
        return ""
    body = "".join(f"<Job>{element('Job_Id', job.id)}{''.join(job_attributes(job))}</Job>" for job in jobs)
    return f'<?xml version="1.0"?>\n<Data>{body}</Data>\n'


def table_with_comment(job: Job) -> str:
    """`qstat -s`, with only the first two columns."""
    return (
        f"\n{SERVER}: \nJob ID Username\n------ --------\n{job.id} {job.user}\n   {job.comment or ' -- '}\n"
    )


def job_file(job: Job, prefix: str, uid: int) -> str:
    ports = "+".join(str(MOM_PORTS[host]) for host, _ in job.slots)
    head = {"version": 131842, "jobid": job.id, "fileprefix": prefix, "execution_uid": uid}
    attributes = job_attributes(job, ' flags="3"', exec_port=ports, start_count=None, comment=None)
    lines = [
        *('<?xml version="1.0"?>', "<job>"),
        *(f"  {element(name, value)}" for name, value in head.items()),
        "  <attributes>",
        *(f"    {line}" for line in attributes),
        *("  </attributes>", "</job>\n"),
    ]
    return "\n".join(lines)


def pbsnodes_node(node: Node, running: list[Job], from_mom: str) -> str:
    full = sum(len(job.slots_on(node.name)) for job in running) >= node.np
    exclusive = full or any(job.exclusive for job in running)
    fields = {
        "name": node.name,
        "state": "down" if node.down else "job-exclusive" if exclusive else "free",
        "power_state": "Running",
        "np": node.np,
        "ntype": "cluster",
        "jobs": ",".join(f"{ranges(job.slots_on(node.name))}/{job.id}" for job in running) or None,
        "status": f"opsys=linux,{from_mom},state=free,jobs={' '.join(job.id for job in running)}",
        "mom_service_port": MOM_PORTS[node.name] - 1,
        "mom_manager_port": MOM_PORTS[node.name],
    }
    return f"<Node>{''.join(element(name, value) for name, value in fields.items())}</Node>"
