"""The check of a GPU survives what its stages do. `make gpu-rehearsal` runs the real stages."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile

import pytest

from gpu_check import checkout, command, plan
from gpu_check.plan import Stage

STAGES = """
import json, os, sys, time, types
from gpu_check.worker import Skipped

def fine(device):
    return {"noisy": lambda: print("noise"), "device": lambda: {"name": device}}

def skip():
    raise Skipped

def troubled(device):
    checks = {"fails": lambda: 1 / 0, "crashes": os.abort, "hangs": lambda: time.sleep(60)}
    return {f"op-{name}": f for name, f in {**checks, "skips": skip, "passes": int}.items()}

def spoiling(device):
    def spoil():
        sys.modules["abstract_api"] = types.SimpleNamespace(synchronize=lambda: 1 / 0)
    return {"spoils": spoil, "next": int}

def slow(device):
    def hang():
        with open("pid.part", "w") as file:
            file.write(str(os.getpid()))
        os.rename("pid.part", "pid")
        time.sleep(60)
    return {"hangs": hang, "later": int}

def timed(device):
    def figures():
        stages = json.load(open("gpu-check.json"))["stages"]
        sides = {"row": stages["first"]["verdict"], "ours": str(os.getpid()), "peer": "torch"}
        return [{**sides, "limit": 1, "our_cost": 1, "ratio": 2}]
    return {"a": figures, "b": figures}

def machine(device):
    return {"versions": lambda: {"card": "none"}}
"""
PLAN = """
import sys
from gpu_check import checkout, command, plan
checkout._is_there = lambda *_: True
plan.MACHINE = plan.Stage("machine", "stages:machine")
plan.SIDE_BY_SIDE = [plan.Stage("first", "stages:slow")]
sys.exit(command.main([]))
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the command with made-up stages. Gives its status, and the stages of its report."""
    (tmp_path / "stages.py").write_text(STAGES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(checkout.ROOT)]))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(checkout, "_is_there", lambda *_: True)
    monkeypatch.setattr(plan, "MACHINE", Stage("machine", "stages:machine"))
    monkeypatch.setattr(plan, "BENCHMARKS", Stage("benchmarks", "stages:timed", is_isolated=True))

    def run(source, *arguments, **options):
        monkeypatch.setattr(plan, "SIDE_BY_SIDE", [Stage("first", f"stages:{source}", **options)])
        status = command.main(arguments)
        report = json.loads((tmp_path / "gpu-check.json").read_text())
        assert (report["verdict"] == "passed") == (status == 0)
        return status, report["stages"]

    return run


def test_benchmarks_run_last_and_each_in_a_new_process(check, capsys):
    status, stages = check("fine", processes=3)
    assert (status, stages["first"]["passed"]) == (0, 2)
    assert stages["first"]["findings"] == {"device": {"name": "cuda"}}
    (a,), (b,) = stages["benchmarks"]["findings"].values()
    assert (a["row"], b["row"]) == ("passed", "passed")
    assert a["ours"] != b["ours"]
    assert "card none" in capsys.readouterr().out


def test_a_failure_a_crash_and_a_hang_each_cost_one_check(check):
    status, stages = check("troubled", check_seconds=2)
    first, failures = stages["first"], stages["first"]["failures"]
    assert (status, first["passed"], first["skipped"], len(failures)) == (1, 1, 1, 3)
    assert "ZeroDivisionError" in failures["op-fails"]
    assert "died (Abort" in failures["op-crashes"]
    assert "no answer in 2 s" in failures["op-hangs"]
    assert failures["op-hangs"].startswith("Timeout")
    assert "stages.py" in failures["op-hangs"]
    assert stages["benchmarks"]["verdict"] == "passed"


def test_a_late_fault_of_the_device_is_blamed_on_its_own_check(check):
    first = check("spoiling")[1]["first"]
    assert (list(first["failures"]), first["passed"]) == (["spoils"], 1)


def test_a_stage_that_cannot_start_fails(check):
    status, stages = check("misspelt")
    assert status == 1
    assert "misspelt" in stages["first"]["failures"]["starting a process"]


def test_the_deadline_leaves_time_for_the_benchmarks(check, monkeypatch):
    monkeypatch.setattr(plan, "SHARE_FOR_BENCHMARKS", 0.95)
    status, stages = check("slow", "--seconds", "60")
    assert (status, stages["first"]["not_run"]) == (1, ["later"])
    assert stages["benchmarks"]["verdict"] == "passed"


def test_a_filter_that_matches_nothing_is_no_pass(check):
    assert check("fine", "-k", "absent")[0] == 1


def test_nothing_runs_without_a_device(check, monkeypatch):
    monkeypatch.setattr(plan, "MACHINE", Stage("machine", "stages:misspelt"))
    status, stages = check("fine")
    assert (status, stages["first"]["verdict"]) == (2, "not run")


def test_a_signal_ends_the_workers_and_leaves_a_report(check, tmp_path):
    with subprocess.Popen([sys.executable, "-c", PLAN], stdout=subprocess.DEVNULL) as process:
        while not (tmp_path / "pid").exists() and process.poll() is None:
            time.sleep(0.05)
        process.terminate()
    stages = json.loads((tmp_path / "gpu-check.json").read_text())["stages"]
    assert [stage["verdict"] for stage in stages.values()] == ["passed", "failed", "not run"]
    assert process.returncode == 1
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_missing_packages_are_named_unless_a_wheel_has_them(python, tmp_path):
    bare = "-S", str(checkout.ROOT / "gpu_check")
    assert "'optree>=" in python(*bare, status=2, PYTHONPATH="")
    assert "no wheels" in python(*bare, "--wheels", "absent", status=2)
    with zipfile.ZipFile(tmp_path / "optree-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("optree/__init__.py", "")
    output = python(*bare, "--wheels", ".", status=2, PYTHONPATH="")
    assert ("optree" in output, "'scipy>=" in output) == (False, True)
