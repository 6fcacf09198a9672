//! The environment variables that tell OpenMP and Python about a rank's CPUs.

use super::Environment;

const THREADS: &str = "OMP_NUM_THREADS";
/// From Python 3.13 on, this is what `os.cpu_count()` and `multiprocessing` go by.
const PYTHON: &str = "PYTHON_CPU_COUNT";
/// The number that `bind` has put into those two. A `bind` further down, as in a bound script that
/// calls `mpirun`, then knows that the number was no choice of the user's.
const OURS: &str = "CPUSETCTL_THREADS";
/// The ways to place threads, in OpenMP itself and in GCC's and Intel's runtimes.
const PLACES: [&str; 3] = ["OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"];
/// Only torchrun sets this. Many wrapper scripts set `LOCAL_RANK` too.
const OF_TORCHRUN: &str = "TORCHELASTIC_RUN_ID";

/// Returns the variables to set for a rank on `cpus` CPUs. What the user has set stays, except that
/// `--threads` (`is_asked_for`) overrides a number of threads.
///
/// `asked_openpbs` says whether the job's request has `ompthreads`.
pub fn for_threads(
    environment: &Environment,
    cpus: usize,
    is_asked_for: bool,
    asked_openpbs: bool,
) -> Vec<(&'static str, String)> {
    // OpenPBS gives every task `OMP_NUM_THREADS` and `NCPUS`, with the same number. Torque sets neither
    // of those, nor `PBS_JOBDIR`.
    let is_openpbs = environment.get("PBS_JOBDIR").is_some();
    let of_openpbs = environment
        .get("NCPUS")
        .filter(|_| is_openpbs && !asked_openpbs);
    let is_users = |name| {
        let value = environment.filled(name);
        value.is_some()
            && value != environment.get(OURS)
            && (name != THREADS || value != of_openpbs)
    };
    let mut variables = vec![(OURS, cpus.to_string())];
    let keeps_threads = is_users(THREADS) && !is_asked_for;
    if !keeps_threads {
        variables.push((THREADS, cpus.to_string()));
    }
    if !is_users(PYTHON) {
        variables.push((PYTHON, cpus.to_string()));
    }
    // OpenMP binds a program's first thread to one CPU as soon as it is loaded, and workers that the
    // program starts inherit that CPU. So nothing is bound for a single thread, which gains little by
    // it, or under torchrun, since PyTorch loads its data in such workers.
    let has_one_thread = keeps_threads && environment.get(THREADS) == Some("1");
    let leaves_unbound = has_one_thread || environment.get(OF_TORCHRUN).is_some();
    if !leaves_unbound && PLACES.iter().all(|name| environment.filled(name).is_none()) {
        let binding = environment.filled("OMP_PROC_BIND");
        // With fewer threads than CPUs, `spread` still gives each thread a core of its own.
        variables.extend(
            binding
                .is_none()
                .then(|| ("OMP_PROC_BIND", "spread".into())),
        );
        // `threads` stands for the CPUs that the process is bound to.
        let is_off = binding.is_some_and(|binding| binding.eq_ignore_ascii_case("false"));
        variables.extend((!is_off).then(|| ("OMP_PLACES", "threads".into())));
    }
    variables
}
