"""Work for jobs whose use of CPU time and memory is known beforehand."""

from .cluster import Cluster
from .guest import SISTER, wait_for
from .job import Job

# OVERFILL holds 120 MB. It uses two processes, so that the mom's limit on a single process doesn't act first.
_BLOCK = "dd bs=60M count=1 iflag=fullblock status=none"
OVERFILL = f"{_BLOCK} </dev/zero | {_BLOCK} >/dev/null"

# The seconds and megabytes of the script, of its detached child, and of a task on the sister.
WORK = (40, 60), (15, 50), (15, 90)
SECONDS, MEGABYTES = map(sum, zip(*WORK, strict=True))


def run_known_work(cluster: Cluster) -> Job:
    """Runs WORK as one job, and returns when both hosts have ended the job."""
    job = cluster.start(*cluster.asking_for("tg036:ppn=2+tg037:ppn=2", mem=400))
    script, child, task = (f"/vm/work {megabytes} {seconds}" for seconds, megabytes in WORK)
    job.run(f"setsid {child} {job.directory}/done >/dev/null 2>&1 &")
    job.pbsdsh(task.split(), SISTER)
    wait_for("the child", lambda: cluster.guest.glob(f"{job.directory}/done"))
    job.exit_after(f"echo working; {script}")
    wait_for("the end", lambda: all(node.history() for node in cluster.nodes), limit=180)
    cluster.wait(job)
    return job
