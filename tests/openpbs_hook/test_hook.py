"""hooks/openpbs/hook.py between a fake `pbs` module and a fake cpusetctl. Runs on Python 3.6 too."""

import ast
import ctypes
import json
import os
import pwd
import re
import sys
import tempfile
import time
import unittest
from pathlib import Path
from types import SimpleNamespace
from typing import ContextManager, List, Optional
from unittest import mock

CHECKOUT = Path(__file__).resolve().parents[2]
SOURCE = (CHECKOUT / "hooks/openpbs/hook.py").read_text()
EVENTS = re.findall(r"^(EXEC\w+): int", (CHECKOUT / "hooks/openpbs/pbs.pyi").read_text(), re.MULTILINE)


class Rejected(SystemExit):
    """OpenPBS's `reject` ends the script."""


def reject(message: str) -> None:
    raise Rejected(message)


def log_mask(mask: List[int]) -> ContextManager[object]:
    """Stands in for `log_event_mask`, a C variable that only OpenPBS's own Python has."""
    return mock.patch.object(ctypes, "POINTER", return_value=SimpleNamespace(in_dll=lambda *_: mask))


class Resources(dict):
    """OpenPBS gives None for a resource that isn't set."""

    def __missing__(self, name: str) -> None:
        return None


def make_job(job_id: str, place: Optional[str] = None) -> SimpleNamespace:
    return SimpleNamespace(
        id=job_id,
        euser="ann",
        egroup="staff",
        exec_vnode="(n1:ncpus=2)+(n2[0]:ncpus=1)",
        exec_host2="n1.site:15002/0*2+n2.site:15002/0",
        schedselect="1:ncpus=2:vmem=1gb",
        run_count=3,
        Job_Name="run",
        Exit_status=0,
        queue="batch",
        Resource_List=Resources(place=place),
        resources_used=Resources(),
        substate=41,
        session_id=None,
        is_checkpointed=lambda: False,
        in_ms_mom=lambda: True,
        rerun=mock.Mock(),
    )


class Hook(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.program = Path(scratch.name, "cpusetctl")
        self.job = make_job("7.s", "scatter:excl")
        self.others = {job_id: make_job(job_id) for job_id in ("8.s", "9[1].s")}
        self.vnode = SimpleNamespace(resources_available={})
        self.vnodes = {"n1": self.vnode}
        self.log: List[str] = []
        self.logmsg = mock.Mock(side_effect=lambda _level, message: self.log.append(message))
        self.environment = {"TOKEN": "secret"}
        self.constants = {"JOB_SUBSTATE_RUNNING": 42}
        self.source = SOURCE

    def install(self, script: str = "") -> None:
        self.program.write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" >"$0.arguments"\n{script}\n')
        self.program.chmod(0o755)

    def arguments(self) -> List[str]:
        return self.program.with_suffix(".arguments").read_text().splitlines()

    def fire(self, name: str) -> None:
        event = SimpleNamespace(type=name, reject=reject, vnode_list=self.vnodes, env=self.environment)
        if name == "EXECHOST_PERIODIC":
            event.job_list = self.others
        else:
            event.job = self.job
        if name == "EXECJOB_ATTACH":
            event.pid = 4242
        pbs = SimpleNamespace(
            event=lambda: event,
            get_local_nodename=lambda: "n1",
            logmsg=self.logmsg,
            vnode=lambda _name: SimpleNamespace(),
            duration=int,
            size=lambda text: [text],
            pbs_conf={"PBS_HOME": str(self.program.parent)},
            LOG_WARNING=0,
            ND_FREE="free",
            ND_OFFLINE="offline",
            **self.constants,
            **{each: each for each in EVENTS},
        )
        with mock.patch.dict(sys.modules, pbs=pbs):
            exec(self.source.replace('["@CPUSETCTL@"]', json.dumps([str(self.program)])), {})

    def test_each_event_that_setup_asks_for_is_passed_on_by_name(self) -> None:
        self.install()
        asked = re.findall(r"exec(?:job|host)_\w+", (CHECKOUT / "src/setup/openpbs/mod.rs").read_text())
        names = []
        for event in asked:
            self.fire(event.upper())
            names.append(self.arguments()[1])
        self.assertEqual(" ".join(names), "begin launch attach suspend resume resize end abort periodic startup")

    def test_a_launch_gives_the_jobs_facts_and_the_hooks_parent(self) -> None:
        self.install()
        self.fire("EXECJOB_LAUNCH")
        facts = f"--user=ann --place=scatter:excl --run=3 --pid={os.getppid()}"
        self.assertEqual(self.arguments(), f"hook launch --node=n1 {facts} 7.s".split())

    def test_the_lists_of_a_job_of_100000_chunks_are_the_programs_input(self) -> None:
        self.job.exec_vnode = "+".join(["(n1:ncpus=0:mem=4kb)"] * 100_000)
        self.job.exec_host2 = "+".join(["n1.site:15002/0"] * 100_000)
        self.install('test "$CPUSETCTL_CHUNKS_ON_STDIN" && cat >"$0.input"')
        self.fire("EXECJOB_BEGIN")
        lists = [self.job.exec_vnode, self.job.schedselect, "+".join(["n1"] * 100_000)]
        self.assertTrue(self.program.with_suffix(".input").read_text().split("\0") == lists)
        # A program that fails early reads no input, and the hook must not wait for it to.
        self.install()
        self.fire("EXECJOB_END")

    def test_an_ordinary_job_costs_one_process_for_each_event(self) -> None:
        self.install('cat >"$0.input"')
        with mock.patch("os.fork", wraps=os.fork) as fork:
            self.fire("EXECJOB_BEGIN")
        self.assertEqual(fork.call_count, 1)
        lists = [self.job.exec_vnode, self.job.schedselect, "n1+n2"]
        self.assertEqual(self.program.with_suffix(".input").read_text().split("\0"), lists)

    def test_a_variable_is_set_only_once_the_log_mask_lacks_the_class_that_would_show_it(self) -> None:
        self.install("echo 'env CUDA_VISIBLE_DEVICES 0,1'")
        self.fire("EXECJOB_LAUNCH")
        self.assertEqual(list(self.environment), ["TOKEN"])
        self.assertIn("can't get CUDA_VISIBLE_DEVICES", self.log[0])

        mask = [0xFFF]
        with log_mask(mask):
            self.fire("EXECJOB_LAUNCH")
        self.assertEqual((mask, self.environment["CUDA_VISIBLE_DEVICES"]), ([0xEFF], "0\\,1"))

    def test_the_users_own_socket_directory_stays_and_that_of_another_job_does_not(self) -> None:
        own, others = "/run/cpusetctl/sockets/1", "/run/cpusetctl/sockets/2"
        given = f"echo env TMUX_TMPDIR {own}; echo env SCREENDIR {own}/screen"
        for script, before, after in [
            ("", {"TMUX": "a"}, {"TMUX": "a"}),
            ("", {"TMUX": "a", "STY": "b", "TMUX_TMPDIR": others}, {}),
            (given, {"TMUX": "a", "SCREENDIR": "/mine"}, {"TMUX_TMPDIR": own, "SCREENDIR": "/mine"}),
            (given, {"TMUX_TMPDIR": others}, {"TMUX_TMPDIR": own, "SCREENDIR": f"{own}/screen"}),
        ]:
            self.install(script)
            self.environment = before
            with log_mask([0]):
                self.fire("EXECJOB_LAUNCH")
            self.assertEqual(self.environment, after)

    def test_the_program_is_told_where_the_moms_pbs_conf_is(self) -> None:
        self.install('echo "7.s seen $PBS_CONF_FILE"')
        with mock.patch.dict(os.environ, PBS_CONF_FILE="/etc/other.conf"):
            self.fire("EXECJOB_BEGIN")
        self.assertEqual(self.job.resources_used, {"seen": "/etc/other.conf"})

    def test_an_attach_gives_the_events_pid(self) -> None:
        self.install()
        self.fire("EXECJOB_ATTACH")
        self.assertIn("--pid=4242", self.arguments())

    def test_an_unset_attribute_is_left_out(self) -> None:
        self.install()
        self.job = make_job("7.s")
        self.fire("EXECJOB_BEGIN")
        self.assertNotIn("--place", " ".join(self.arguments()))

    def test_the_answer_goes_into_the_job(self) -> None:
        self.install("""echo '7.s cpuset {"n1": "0,2"}'; echo '7.s memset {"n1": "0"}'""")
        self.fire("EXECJOB_BEGIN")
        self.assertEqual(self.job.resources_used, {"cpuset": '{"n1": "0,2"}', "memset": '{"n1": "0"}'})

    def test_only_a_sister_withdraws_its_figures_and_only_at_the_end(self) -> None:
        self.install()
        for is_first, event, left in (True, "END", 5), (False, "EPILOGUE", 5), (False, "END", None):
            self.job.in_ms_mom = mock.Mock(return_value=is_first)
            self.job.resources_used["cput"] = 5
            self.fire(f"EXECJOB_{event}")
            self.assertEqual(self.job.resources_used["cput"], left)

    def test_the_periodic_event_lists_the_jobs_and_takes_the_nodes_report(self) -> None:
        self.install("echo '9[1].s cpuset {}'; echo 'node cpusets v1;9;0-3;end'")
        self.fire("EXECHOST_PERIODIC")
        self.assertEqual(self.arguments(), ["hook", "periodic", "--node=n1", "8.s", "9[1].s"])
        self.assertEqual([job.resources_used for job in self.others.values()], [{}, {"cpuset": "{}"}])
        self.assertEqual(self.vnode.resources_available, {"cpusets": "v1;9;0-3;end"})

    def test_a_failed_begin_can_set_the_nodes_report(self) -> None:
        self.install("echo 'node cpusets v1;9;0-3;end'; echo cause >&2; exit 3")
        with self.assertRaises(Rejected):
            self.fire("EXECJOB_BEGIN")
        self.assertEqual(self.vnode.resources_available, {"cpusets": "v1;9;0-3;end"})

    def test_a_failure_rejects_with_its_message_on_one_line(self) -> None:
        self.install("printf 'no CPUs\\n  mend it\\n' >&2; exit 3")
        with self.assertRaisesRegex(Rejected, "^no CPUs mend it$"):
            self.fire("EXECJOB_BEGIN")

    def test_a_failed_begin_can_take_vnodes_offline_and_the_periodic_event_bring_them_back(self) -> None:
        self.install("echo 'offline n1 a b'; echo 'offline n1[0] a'; echo cause >&2; exit 3")
        with self.assertRaisesRegex(Rejected, "^cause$"):
            self.fire("EXECJOB_BEGIN")
        states = [(vnode.state, vnode.comment) for vnode in self.vnodes.values()]
        self.assertEqual(states, [("offline", "a b"), ("offline", "a")])
        self.install("echo 'online n1 '; echo 'comment n1[0] b'")
        self.fire("EXECHOST_PERIODIC")
        states = [(vnode.state, vnode.comment) for vnode in self.vnodes.values()]
        self.assertEqual(states, [("free", None), ("offline", "b")])

    def test_only_the_failed_launch_of_the_script_requeues_the_job(self) -> None:
        self.install("exit 3")
        for substate, is_first_node, reruns in (41, True, 1), (42, True, 0), (41, False, 0):
            self.job = make_job("7.s")
            self.job.substate, self.job.in_ms_mom = substate, mock.Mock(return_value=is_first_node)
            with self.assertRaises(Rejected):
                self.fire("EXECJOB_LAUNCH")
            self.assertEqual(self.job.rerun.call_count, reruns)

    def test_on_openpbs_20_the_launch_of_the_script_is_known_by_its_lack_of_a_session(self) -> None:
        self.install("exit 3")
        self.constants = {}
        for session, reruns in (None, 1), (4242, 0):
            self.job = make_job("7.s")
            self.job.session_id = session
            with self.assertRaises(Rejected):
                self.fire("EXECJOB_LAUNCH")
            self.assertEqual(self.job.rerun.call_count, reruns)

    def test_an_output_that_hangs_costs_the_line_and_nothing_else(self) -> None:
        self.install("echo 'tell cpusetctl: a b'")
        self.source = SOURCE.replace("OUTPUT_SECONDS = 5", "OUTPUT_SECONDS = 0.1")
        self.job.euser, self.job.Join_Path = pwd.getpwuid(os.getuid()).pw_name, "n"
        self.job.Output_Path = "login:/hung/7.s.OU"
        started = time.monotonic()
        hung = mock.patch("os.path.isdir", side_effect=lambda _path: time.sleep(20))
        with mock.patch("os.initgroups"), mock.patch("os.setgroups"), hung:
            self.fire("EXECJOB_END")
        self.assertLess(time.monotonic() - started, 10)
        self.assertEqual(self.log, ["cpusetctl: gave up on the output of job 7.s after 0.1 s"])

    def test_a_program_that_is_killed_or_cannot_be_run_rejects(self) -> None:
        self.install("kill -KILL $$")
        for mode in 0o755, 0o644:
            self.program.chmod(mode)
            with self.assertRaisesRegex(Rejected, "killed, or can't be run"):
                self.fire("EXECJOB_BEGIN")

    def test_a_line_for_the_owner_is_appended_to_the_delivered_output_and_makes_no_file(self) -> None:
        self.install("echo 'tell cpusetctl: a b'")
        output = self.program.with_name("7.s.OU")
        self.job.euser, self.job.Join_Path = pwd.getpwuid(os.getuid()).pw_name, "n"
        with mock.patch("os.initgroups"), mock.patch("os.setgroups"):
            for path in output, output.parent:
                self.job.Output_Path = f"login:{path}"
                self.fire("EXECJOB_END")
                self.assertFalse(output.exists())
                output.write_text("own\n")
                self.fire("EXECJOB_END")
                self.assertEqual(output.read_text(), "own\ncpusetctl: a b\n")
                output.unlink()

    def test_the_epilogue_sets_typed_figures_and_never_rejects(self) -> None:
        self.install("echo '7.s cput 5'; echo '7.s mem 9kb'; echo 'no answer' >&2")
        self.fire("EXECJOB_EPILOGUE")
        self.assertEqual(self.job.resources_used, {"cput": 5, "mem": ["9kb"]})
        for script in "exit 3", "echo nonsense":
            self.install(script)
            self.fire("EXECJOB_EPILOGUE")
        self.assertEqual(len(self.log), 1)

    def test_the_sites_epilogue_runs_even_if_the_program_fails_and_is_killed_in_time(self) -> None:
        script = self.program.with_name("the epilogue")
        script.write_text('#!/bin/sh\necho "$1 $2" >"$0.ran"\nexec sleep 20\n')
        script.chmod(0o755)
        self.install(f"echo 'epilogue 1 {script}'; echo nonsense; exit 3")
        unset = dict.fromkeys(["egroup", "Account_Name", "Exit_status", "Join_Path"])
        vars(self.job).update(unset, jobdir="/", stdout_file=str, stderr_file=str)
        with mock.patch("os.setgroups"):
            self.fire("EXECJOB_EPILOGUE")
        self.assertEqual(script.with_suffix(".ran").read_text(), "7.s ann\n")
        self.assertEqual(self.log[0], f"cpusetctl: gave up on {script} for job 7.s after 1 s")

    def test_a_node_without_the_program_runs_jobs_and_says_so(self) -> None:
        self.fire("EXECJOB_BEGIN")
        self.assertIn("jobs are not confined here", self.log[0])

    @unittest.skipIf(os.geteuid() != 0, "the site's script has to be root's")
    def test_a_node_without_the_program_still_runs_the_sites_epilogue_if_no_other_hook_does(self) -> None:
        private = self.program.with_name("mom_priv")
        (private / "hooks").mkdir(parents=True)
        script = private / "epilogue"
        script.write_text('#!/bin/sh\necho "$1" >>"$0.ran"\n')
        unset = dict.fromkeys(["egroup", "Account_Name", "Exit_status", "Join_Path"])
        vars(self.job).update(unset, jobdir="/", stdout_file=str, stderr_file=str)
        for mode, hook in (0o777, "cpusetctl"), (0o755, "cpusetctl"), (0o755, "other"):
            script.chmod(mode)
            (private / f"hooks/{hook}.HK").write_text("event=execjob_epilogue\n")
            with mock.patch("os.setgroups"):
                self.fire("EXECJOB_EPILOGUE")
        self.assertEqual(script.with_suffix(".ran").read_text(), "7.s\n")

    def test_a_warning_goes_to_syslog_where_openpbs_cannot_log(self) -> None:
        self.logmsg.side_effect = SystemError
        with mock.patch("syslog.syslog") as syslog:
            self.fire("EXECJOB_BEGIN")
        self.assertIn("jobs are not confined here", syslog.call_args[0][1])

    def test_the_gpus_figures_are_numbers(self) -> None:
        self.install("echo 7.s gpupercent 120")
        self.fire("EXECJOB_EPILOGUE")
        self.assertEqual(self.job.resources_used, {"gpupercent": 120})

    def test_the_servers_own_periodic_event_is_ignored(self) -> None:
        self.install("exit 1")
        self.fire("PERIODIC")

    def test_the_environment_has_the_queue_and_nothing_of_the_moms(self) -> None:
        self.install('echo "7.s seen [$LD_PRELOAD] $CPUSETCTL_QUEUE"')
        with mock.patch.dict(os.environ, LD_PRELOAD="x"):
            self.fire("EXECJOB_BEGIN")
        self.assertEqual(self.job.resources_used, {"seen": "[] batch"})

    def test_the_script_has_only_the_syntax_of_python_3_6(self) -> None:
        version = {"feature_version": (3, 6)} if sys.hexversion >= 0x03080000 else {}
        ast.parse(SOURCE, **version)  # type: ignore[call-overload]
