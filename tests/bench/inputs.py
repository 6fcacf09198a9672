"""Makes up large inputs for `commands.py`, in the forms that Torque and OpenPBS print."""

import json
import random
import subprocess
import time
from collections.abc import Iterator

USERS = 500
JOBS_PER_NODE = 4
SERVER = "head.cluster.example.org"
# When the nodes sent their reports. Every job has started a day before.
NOW = 1798199000
UNAME = "6.1.0-59-amd64 #1 SMP PREEMPT_DYNAMIC Debian 6.1.195-1 (2026-12-16) x86_64"
VARIABLES = "PBS_O_QUEUE=batch,PBS_O_HOME=/home/u,PBS_O_PATH=/usr/local/bin:/usr/bin:/bin,PBS_O_HOST=login"

Fields = dict[str, str]
Records = Iterator[tuple[str, Fields]]


def host_of(job: int) -> str:
    return f"node{job // JOBS_PER_NODE:06}"


def cpus_of(job: int) -> str:
    first = 4 * (job % JOBS_PER_NODE)
    return f"{first}-{first + 3}"


def jobs_on(node: int) -> range:
    return range(node * JOBS_PER_NODE, (node + 1) * JOBS_PER_NODE)


def report(node: int) -> str:
    jobs = "".join(f"{job}:{cpus_of(job)}/0/p;" for job in jobs_on(node))
    return f"v1;{NOW};0-31;@{SERVER};{jobs}end"


def common_fields(job: int) -> Fields:
    user = f"u{job % USERS}"
    return {
        "Job_Name": f"solve-{job % 977}",
        "Job_Owner": f"{user}@login",
        "resources_used.cput": "01:02:03",
        "resources_used.mem": f"{job % 99991}kb",
        "resources_used.walltime": "24:00:00",
        "job_state": "R",
        "queue": "batch",
        "server": SERVER,
        "ctime": "Thu Dec 24 11:35:26 2026",
        "Error_Path": f"login:/home/{user}/solve.e{job}",
        "Output_Path": f"login:/home/{user}/solve.o{job}",
        "Resource_List.mem": "4gb",
        "Resource_List.nodect": "1",
        "Resource_List.walltime": "48:00:00",
        "session_id": str(1000 + job % 30000),
        "substate": "42",
        "euser": user,
    }


def torque_jobs(count: int) -> Records:
    """Running jobs of a Torque with cgroups. Each has four CPUs, a GPU and a published layout."""
    for job in range(count):
        host, cpus = host_of(job), cpus_of(job)
        yield f"{job}.{SERVER}", common_fields(job) | {
            "exec_host": f"{host}/{cpus}",
            "exec_gpus": f"{host}-gpu/{job % JOBS_PER_NODE}",
            "exec_port": "15003",
            "Resource_List.nodes": "1:ppn=4:gpus=1",
            "comment": f"cpuset {host}:{cpus} memset {host}:0",
            "start_time": str(NOW - 86400),
            "start_count": "1",
            "cpuset_string": f"{host}:{cpus}",
            "Variable_List": VARIABLES,
        }


def torque_nodes(count: int) -> Records:
    """The nodes of those jobs, each half full and with its report."""
    for node in range(count):
        jobs, host = jobs_on(node), host_of(node * JOBS_PER_NODE)
        used = "(cput=3723,energy_used=0,mem=524288kb,vmem=1048576kb,walltime=86400,session_id=4100)"
        status = (
            f"opsys=linux,uname=Linux {host} {UNAME},sessions=280 306 332,nsessions=3,nusers=3,idletime=58,"
            f"totmem=264016544kb,availmem=201720560kb,physmem=264016544kb,ncpus=32,loadave=15.41,"
            f"gres=cpusets:{report(node)},netload=0,state=free,varattr= ,cpuclock=Fixed,version=6.1.3,"
            f"rectime={NOW},jobs={' '.join(f'{job}.{SERVER}{used}' for job in jobs)}"
        )
        yield host, {
            "state": "free",
            "power_state": "Running",
            "np": "32",
            "ntype": "cluster",
            "jobs": ",".join(f"{cpus_of(job)}/{job}.{SERVER}" for job in jobs),
            "status": status,
            "mom_service_port": "15002",
            "mom_manager_port": "15003",
            "gpus": "8",
        }


def openpbs_jobs(count: int) -> Records:
    for job in range(count):
        host, select = host_of(job), "1:ncpus=4:mem=4gb"
        yield f"{job}.{SERVER}", common_fields(job) | {
            "resources_used.cpuset": f"""'{{"{host}": "{cpus_of(job)}"}}'""",
            "resources_used.memset": f"""'{{"{host}": "0"}}'""",
            "exec_host": f"{host}/{job % JOBS_PER_NODE}*4",
            "exec_vnode": f"({host}:ncpus=4:mem=4194304kb)",
            "Resource_List.ncpus": "4",
            "Resource_List.place": "free",
            "Resource_List.select": select,
            "schedselect": select,
            "comment": f"Job run at Thu Dec 24 at 11:35 on ({host}:ncpus=4:mem=4194304kb)",
            "run_count": "1",
            "Variable_List": VARIABLES,
        }


def openpbs_nodes(count: int) -> Records:
    for node in range(count):
        host = host_of(node * JOBS_PER_NODE)
        slots = (f"{job}.{SERVER}/{job % JOBS_PER_NODE * 4 + cpu}" for job in jobs_on(node) for cpu in range(4))
        yield host, {
            "Mom": f"{host}.example.org",
            "Port": "15002",
            "ntype": "PBS",
            "state": "free",
            "jobs": ", ".join(slots),
            "resources_available.cpusets": report(node),
            "resources_available.host": host,
            "resources_available.mem": "264016544kb",
            "resources_available.ncpus": "32",
            "resources_available.vnode": host,
            "resources_assigned.mem": "16777216kb",
            "resources_assigned.ncpus": "16",
            "sharing": "default_shared",
        }


def as_text(heading: str, records: Records) -> Iterator[str]:
    """`qstat -f` if `heading` is "Job Id: ", and `pbsnodes` if it is empty."""
    for name, fields in records:
        yield f"{heading}{name}\n" + "".join([f"    {key} = {value}\n" for key, value in fields.items()]) + "\n"


def as_xml(tag: str, name_tag: str, records: Records) -> Iterator[str]:
    yield "<Data>"
    for name, fields in records:
        inside = "".join([f"<{key}>{value}</{key}>" for key, value in fields.items()])
        yield f"<{tag}><{name_tag}>{name}</{name_tag}>{inside}</{tag}>"
    yield "</Data>\n"


def json_object(name: str, members: list[str]) -> str:
    return f'"{name}":\t{{\n' + ",\n".join(members) + "\n}"


def as_json(section: str, records: Records) -> Iterator[str]:
    yield f'{{\n\t"timestamp":\t{NOW},\n\t"pbs_server":\t"{SERVER}",\n\t"{section}":\t{{'
    for number, (name, fields) in enumerate(records):
        groups: dict[str, list[str]] = {"": []}
        for key, value in fields.items():
            group, _, member = key.rpartition(".")
            groups.setdefault(group, []).append(f'"{member}":\t{json.dumps(value)}')
        members = groups.pop("") + [json_object(group, inside) for group, inside in groups.items()]
        yield ("," if number else "") + "\n" + json_object(name, members)
    yield "\n\t}\n}\n"


def torque_text(jobs: int) -> Iterator[str]:
    yield from as_text("Job Id: ", torque_jobs(jobs))
    yield from as_text("", torque_nodes(jobs // JOBS_PER_NODE))


def torque_xml(jobs: int) -> Iterator[str]:
    yield from as_xml("Job", "Job_Id", torque_jobs(jobs))
    yield from as_xml("Node", "name", torque_nodes(jobs // JOBS_PER_NODE))


def openpbs_text(jobs: int) -> Iterator[str]:
    yield from as_text("Job Id: ", openpbs_jobs(jobs))
    yield from as_text("", openpbs_nodes(jobs // JOBS_PER_NODE))


def openpbs_json(jobs: int) -> Iterator[str]:
    yield from as_json("Jobs", openpbs_jobs(jobs))
    yield from as_json("nodes", openpbs_nodes(jobs // JOBS_PER_NODE))


def jobs_alone(jobs: int) -> Iterator[str]:
    return as_text("Job Id: ", torque_jobs(jobs))


def cluster(nodes: int) -> Iterator[str]:
    return torque_text(nodes * JOBS_PER_NODE)


def wide_job(hosts: int) -> Iterator[str]:
    """One job, with a cpuset and a report from each of its hosts."""
    yield f"Job Id: 1.s\n    job_state = R\n    exec_host = {'+'.join(f'n{n}/0' for n in range(hosts))}\n\n"
    for host in range(hosts):
        yield f"n{host}\n     state = free\n     status = gres=cpusets:v1;9;0-3;@s;1:0/0//;end\n\n"
    yield from (f"n{host}: /torque/1.s/cpuset.cpus:0\n" for host in range(hosts))


def runs(count: int) -> Iterator[tuple[int, int, int, int]]:
    """Each run's number, start, end and bytes of memory. One run ends every 10 seconds."""
    chance = random.Random(1)
    for job in range(count):
        ended = NOW + 10 * job
        yield job, ended - chance.randrange(60, 86400), ended, chance.randrange(1 << 20) << 12


def history(count: int) -> Iterator[str]:
    for job, started, ended, memory in runs(count):
        yield (
            f'{{"version":1,"id":"{job}.{SERVER}","user":"u{job % USERS}","name":"solve-{job % 977}",'
            f'"queue":"batch","host":"{host_of(job % 4000)}","host_count":1,"other_hosts":[],"started":{started},'
            f'"ended":{ended},"walltime":{ended - started}.103,"walltime_is_checked":true,"run":{started}584,'
            f'"reaped":false,"request":"nodes=1:ppn=4,mem=4gb","memory_request":4294967296,"cpu_count":4,'
            f'"extra_held_seconds":null,"cpus":"{cpus_of(job)}","mems":"0-1","gpus":"","memory_limit":4294967296,'
            f'"cpu_seconds":{3 * (ended - started)}.733,"memory_peak":{memory},'
            f'"memory_peak_without_cache":{memory // 2},"swap_peak":0,"oom_kills":0,"from_server":false,'
            f'"slots":null,"lacks_phases":false}}\n'
        )


def accounting_log(count: int, allocation: str, last_field: str) -> Iterator[str]:
    for job, started, ended, memory in runs(count):
        host, seconds = host_of(job % 4000), ended - started
        fields = (
            f"{job}.{SERVER};user=u{job % USERS} group=staff jobname=solve-{job % 977} queue=batch ctime={started}"
            f" qtime={started} etime={started} start={started} {allocation.format(host=host, cpus=cpus_of(job))}"
            " Resource_List.mem=4gb Resource_List.nodect=1 Resource_List.walltime=48:00:00"
        )
        walltime = time.strftime("%H:%M:%S", time.gmtime(seconds))
        yield f"{time.strftime('%m/%d/%Y %H:%M:%S', time.gmtime(started))};S;{fields} \n"
        yield (
            f"{time.strftime('%m/%d/%Y %H:%M:%S', time.gmtime(ended))};E;{fields} session=4100 end={ended}"
            f" Exit_status=0 resources_used.cput={walltime} resources_used.mem={memory >> 10}kb"
            f" resources_used.walltime={walltime}{last_field}\n"
        )


def torque_log(count: int) -> Iterator[str]:
    return accounting_log(count, "exec_host={host}/{cpus} Resource_List.nodes=1:ppn=4", "")


def openpbs_log(count: int) -> Iterator[str]:
    allocation = (
        "exec_host={host}/0*4 exec_vnode=({host}:ncpus=4:mem=4194304kb) Resource_List.ncpus=4"
        " Resource_List.place=free Resource_List.select=1:ncpus=4:mem=4gb resource_assigned.ncpus=4"
    )
    return accounting_log(count, allocation, " run_count=1")


def machine(cpus: int) -> Iterator[str]:
    lstopo = ["lstopo-no-graphics", "--of", "xml", "-i", f"pack:{cpus // 100} numa:1 core:50 pu:2"]
    yield subprocess.check_output(lstopo, text=True)
