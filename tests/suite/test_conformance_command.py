"""The command outlives a backend that crashes or hangs, and writes its reports."""

import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

PLUGIN = """
import functools, os, signal, time
import numpy as np
from abstract_api.backend import OPS, Backend, EagerContext, KernelTable, dtypes, hookimpl
from abstract_numpy._kernels import KERNELS

ABSTRACT_API_VERSION = 1
FAULT = os.environ.get("FAULT")
table = KernelTable()
table.specialize(*(name for name, op in OPS.items() if not op.decomposition))(KERNELS.find)

@table.register("floor_divide", dtypes=dtypes.int16)
def floor_divide(a, b):
    if FAULT == "crash" and (b == 0).any():
        signal.raise_signal(signal.SIGFPE)
    if FAULT == "exit":
        os._exit(3)
    if FAULT == "hang":
        time.sleep(1000)
    if FAULT == "kill":
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(1000)
    if FAULT == "text":
        raise ValueError("</pre><script>alert(1)</script> $style \\x1b[2J\\x00 \\ud800 ]]>")
    return np.floor_divide(a, b)

class Acme(EagerContext):
    from_numpy = to_numpy = staticmethod(np.asarray)
    def guard(self, function):
        return np.errstate(all="ignore")(lambda *arrays: function(*arrays))

@hookimpl
def abstract_api_backends():
    return [Backend("acme", functools.cache(lambda _: Acme("acme", table)))]
"""
SOME = "-k", "floor_divide-int and (eager or traced)"


@pytest.fixture
def command(install, python, tmp_path):
    install("acme", PLUGIN)

    def run(*arguments, fault="", status=None):
        status = int(bool(fault)) if status is None else status
        environment = {"FAULT": fault, "ABSTRACT_API_CACHE": str(tmp_path / "cache")}
        return python("-m", "abstract_api", *arguments, status=status, **environment)

    return run


@pytest.mark.parametrize(
    ("fault", "how"),
    [("crash", "crashed with SIGFPE"), ("exit", "exited with status 3"), ("hang", "hung")],
)
def test_a_kernel_that_ends_the_process_is_named_and_the_run_goes_on(
    fault, how, command, python, tmp_path
):
    text = command("conformance", "acme", *SOME, "--json", "a.json", "--timeout", "4", fault=fault)
    assert f"the process {how}" in text
    assert re.search(r"in the kernel of floor_divide, on int16: .*plugin_acme.py:\d+", text)
    assert re.search(r"^floor_divide +ok +FAIL +ok +ok", text, re.MULTILINE)
    data = json.loads((tmp_path / "a.json").read_text())
    assert (data["passed"], data["failed"]) == (6, 2)
    ((_, program),) = [fault["detail"].split("\n\n") for fault in data["faults"]]
    if fault != "hang":
        python("-c", f"if True:\n{program}", status=3 if fault == "exit" else -8, FAULT=fault)


def test_an_interrupted_run_reports_what_has_finished(command, tmp_path):
    text = command("conformance", "acme", *SOME, "--json", "a.json", fault="kill", status=130)
    assert "of its checks did not finish" in text
    assert json.loads((tmp_path / "a.json").read_text())["passed"] in (1, 2)


def test_only_the_failures_are_run_again(command):
    again = "conformance", "acme", "--last-failed"
    assert "no run of acme is on record" in command(*again, status=2)
    assert "6 passed, 2 failed" in command("conformance", "acme", *SOME, fault="text")
    assert "1 passed, 0 failed" in command(*again, "-k", "eager")
    assert "0 passed, 1 failed" in command(*again, fault="text")
    assert "1 passed, 0 failed" in command(*again)
    assert "nothing failed" in command(*again)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_a_backends_text_stays_text_in_every_report(command, tmp_path):
    files = "--html", "a.html", "--junit", "a.xml"
    text = command("conformance", "acme", *SOME, *files, fault="text")
    said = r"</pre><script>alert(1)</script> $style \x1b[2J\x00 \ud800 ]]>"
    assert said in text

    page = Page((tmp_path / "a.html").read_text("utf-8"))
    assert said in page.text
    assert [attributes for tag, attributes in page.tags if tag == "script"] == [{}]
    links = [
        value for _, found in page.tags for key, value in found.items() if key in ("href", "src")
    ]
    assert links == ["#failure-0"]
    cells = [attributes["class"] for tag, attributes in page.tags if tag == "td"]
    assert cells == ["passed", "failed", "passed", "passed"]

    suite = ElementTree.parse(tmp_path / "a.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), len(suite)) == ("8", "2", 8)
    assert [said in failure.text for failure in suite.iter("failure")] == [True, True]


def test_a_bad_request_costs_no_earlier_report(command, tmp_path):
    (tmp_path / "a.json").write_text("{}")
    files = "--json", "a.json", "--junit", "new.xml"
    assert "no check matches" in command(
        "conformance", "acme", "-k", "nothing_such", *files, status=2
    )
    assert "missing" in command("conformance", "acme", *files, "--html", "missing/a", status=2)
    assert "--timeout is" in command("conformance", "acme", "--timeout", "0", status=2)
    assert (tmp_path / "a.json").read_text() == "{}"
    assert not (tmp_path / "new.xml").exists()


def test_bench_times_every_primitive_and_model_and_names_a_hook(command):
    text = command("bench", "acme")
    for name in "abs", "gather", "scatter_add", "where", "mlp", "cnn", "transformer", "decoding":
        assert re.search(rf"^ {name} +[\d.]+ [mu]s +[\d.]+ [mu]s +[\d.]+", text, re.MULTILINE)
    assert "n/a" not in text
    assert "The hook that would gain most is " in text
    assert "`buffers`, to update in place" in text or "a kernel for" in text
