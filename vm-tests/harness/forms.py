"""What `cpusetctl usage` makes of each form of output that the PBS clients can print."""

from .cluster import Cluster

# The figures of each job, or the text of a refusal.
Answer = list[str] | str


def figures(cluster: Cluster, *commands: str) -> Answer:
    """Gives the commands' output to `usage`.

    A job's figures are the CPUs that it requested, was granted and holds, such as "4 4 4". A + at the end
    marks a lower bound.
    """
    printed = cluster.client("; ".join(commands), check=False).stdout
    cluster.guest.write("/tmp/printed", printed)
    ran = cluster.first.cpusetctl("usage --json --by job /tmp/printed", check=False)
    print(f"$ {'; '.join(commands)}\n{printed[:1500]}{ran}")
    if ran.status != 0:
        return ran.stderr
    rows = sorted(ran.json()["rows"], key=lambda row: int(row["name"].split(".")[0]))
    return [f"{r['requested']} {r['granted']} {r['held']}{'+' * r['held_is_at_least']}" for r in rows]


def differing(cluster: Cluster, expected: dict[str, Answer]) -> dict[str, Answer]:
    """Returns the answers that aren't as expected, by command. A refusal need only contain its words."""
    found = {command: figures(cluster, command) for command in expected}

    def is_right(wanted: Answer, given: Answer) -> bool:
        return wanted in given if isinstance(wanted, str) else wanted == given

    return {command: given for command, given in found.items() if not is_right(expected[command], given)}
