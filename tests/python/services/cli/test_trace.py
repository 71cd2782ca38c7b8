import json
import signal
import subprocess
from collections import defaultdict
from itertools import pairwise

import pytest
from support.monitored_job import JOB, build_command
from support.private_stack import BIN


class Trace:
    """Reads a file as Perfetto does, and fails where that would drop a span or an arrow."""

    def __init__(self, file):
        events = json.loads(file.read_bytes())["traceEvents"]
        names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
        self.spans = [{**e, "process": names[e["pid"]]} for e in events if e["ph"] == "X"]
        assert [span["ts"] for span in self.spans] == sorted(span["ts"] for span in self.spans)
        self.flows, open_spans = defaultdict(list), defaultdict(list)
        for span in self.spans:
            begin = round(span["ts"] * 1000)
            span["end"] = begin + round(span["dur"] * 1000)
            stack = open_spans[span["pid"], span["tid"]]
            while stack and stack[-1]["end"] <= begin:
                stack.pop()
            assert not stack or span["end"] <= stack[-1]["end"], "a thread's spans must nest"
            span["parent"] = stack[-1] if stack else None
            stack.append(span)
            if "bind_id" in span:
                self.flows[int(span["bind_id"], 16)].append(span)
        for flow in self.flows.values():
            assert not flow[0]["flow_in"]
            assert not flow[-1]["flow_out"]
            assert all(a["flow_out"] and b["flow_in"] for a, b in pairwise(flow))

    def following(self, *steps):
        """The flows that begin with these pairs of a process and a span's name."""
        paths = ((f, [(s["process"], s["name"]) for s in f]) for f in self.flows.values())
        return [flow for flow, path in paths if path[: len(steps)] == list(steps)]

    def requests(self, client, method, daemon, *work):
        steps = [(daemon, name) for name in (method, *work)]
        return self.following((client, method), (client, "send"), *steps)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "één trace.json"


def recording(stack, file, *flags):
    command = [BIN / "stoker", "trace", "-o", file, *flags]
    tracer = subprocess.Popen(command, env=stack.env, stderr=subprocess.PIPE, text=True)
    assert "recording" in tracer.stderr.readline()
    return tracer


@pytest.mark.full
def test_one_timeline_follows_requests_through_the_threads_and_all_four_daemons(stack, file):
    orders = "launch_in_thread\nsave\ncommit\n"
    run = stack.cli("trace", "-o", file, "--", *JOB, file.with_name("steps"), input=orders)
    pid, trace = int(run.stdout.split()[0]), Trace(file)
    assert f"wrote {len(trace.spans)} spans" in run.stderr
    (client,) = {span["process"] for span in trace.spans if span["pid"] == pid}

    (lookup, *_) = trace.requests(client, "CacheGet", "stoker-cache", "serve")
    (build,) = trace.requests(client, "CompileSubmit", "stoker-compile", "job")
    (store,) = trace.requests("stoker-compile", "CachePut", "stoker-cache", "store")
    (load,) = trace.requests(client, "AgentAddKernel", "stoker-agent")
    (save,) = trace.requests(client, "StagerSeal", "stoker-stager", "write")
    assert store[0]["parent"] is build[-1]
    assert [s["parent"] for s in trace.spans if s["name"] == "compile"] == [build[-1]]
    assert save[-1]["args"]["detail"].endswith("steps/step-1")
    starts = [flow[0]["ts"] for flow in (lookup, build, store, load, save)]
    assert starts == sorted(starts)
    assert save[0]["tid"] == pid != load[0]["tid"]
    for caller, sender, *_ in (lookup, build, load, save):
        assert caller["tid"] != sender["tid"]


def test_with_no_command_it_records_others_work_until_ctrl_c(stack, file, tmp_path):
    file.write_text("x" * 1_000_000)
    with recording(stack, file) as tracer:
        stack.run(*build_command(tmp_path))
        second = stack.cli("trace", "-o", tmp_path / "second", "--seconds", "0.1", check=False)
        tracer.stderr.close()  # As Ctrl-C ends a `tee` that it writes to.
        tracer.send_signal(signal.SIGINT)
    assert tracer.returncode == 0
    (build,) = Trace(file).requests("stoker", "CompileSubmit", "stoker-compile", "job")
    assert build[-1]["args"]["detail"].endswith("één.cpp")
    assert (second.returncode, "another trace" in second.stderr) == (1, True)
    assert not (tmp_path / "second").exists()

    stack.cli("trace", "-o", file, "--seconds", "0.1")
    assert Trace(file).spans == []


def test_the_command_keeps_its_words_and_status_and_a_daemon_may_die(stack, file, tmp_path):
    stack.cli("up")
    script = f'kill -9 {stack.pid("agent")}; "$@"; echo "[a,b]"; exit 7'
    command = ["sh", "-c", script, "sh", *build_command(tmp_path)]
    result = stack.cli("trace", "-o", file, "--", *command, check=False)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (7, "[a,b]")
    assert Trace(file).requests("stoker", "CompileSubmit", "stoker-compile", "job")


def test_a_failure_to_start_loses_nothing(shared_stack, file, tmp_path):
    file.write_text("an earlier trace")
    result = shared_stack.cli("trace", "-o", file, "--", "no-such-program", check=False)
    assert (result.returncode, "no-such-program" in result.stderr) == (1, True)
    assert file.read_text() == "an earlier trace"

    nowhere = tmp_path / "absent/trace.json"
    result = shared_stack.cli("trace", "-o", nowhere, "--", "echo", "ran", check=False)
    assert (result.returncode, result.stdout, str(nowhere) in result.stderr) == (1, "", True)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("python train.py", "after --"),
        ("--seconds 1 -- true", "not both"),
        ("--seconds 0", "--seconds"),
        ("--seconds nan", "--seconds"),
    ],
)
def test_wrong_usage_says_what_to_do(shared_stack, tmp_path, words, advice):
    result = shared_stack.cli("trace", *words.split(), check=False, cwd=tmp_path, timeout=60)
    assert (result.returncode, advice in result.stderr) == (2, True)
    assert not list(tmp_path.iterdir())
