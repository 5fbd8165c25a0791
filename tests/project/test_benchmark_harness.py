"""benchmarks/compare.py and its harness, on contestants that state their own costs."""

import gc
import json
from functools import partial
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import compare
from harness import report, turns
from harness.agreement import Disagreement, check_agreement
from harness.figures import summarise
from harness.rows import Contestant, Pair, Row, repeating
from harness.turns import settle
from workloads import gpu

PAIR = Pair("numpy", "peer", 2)


def steady(cost, result=1.0):
    return Contestant(lambda count: cost * count, lambda: {"y": result})


def broken():
    raise ImportError("no such peer")


def row(name="work", ours=3e-6, result=1.0, free=None):
    peers = {"peer": partial(steady, 2e-6), "free": free or partial(steady, 1e-6)}
    sides = {"numpy": partial(steady, ours, result)}
    return Row(name, name.title(), sides, peers, [PAIR, Pair("numpy", "free")], rounds=3)


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(turns, "settle", lambda: None)
    monkeypatch.setattr(gc, "collect", lambda: None)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(compare, "in_process", lambda method, function: function())


@pytest.fixture
def command(monkeypatch, capsys):
    def run(rows, *arguments):
        monkeypatch.setattr(compare, "cpu_rows", lambda: rows)
        return compare.main([str(a) for a in arguments]), capsys.readouterr().out

    return run


def test_results_agree_within_the_tolerance_of_their_norm():
    check_agreement(PAIR, {"y": [3, 4.004]}, {"y": [3, 4]}, 1e-3)
    with pytest.raises(Disagreement, match=r"differ in y by 0\.006, over 0\.001 of its norm, 5"):
        check_agreement(PAIR, {"y": [3, 4.006]}, {"y": [3, 4]}, 1e-3)


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ({"y": np.nan}, {"y": 1}, "not finite"),
        ({"y": 1}, {"y": np.inf}, "not finite"),
        ({"y": [1, 1]}, {"y": [1]}, "shapes"),
        ({"y": 1}, {"y": 1, "z": 1}, "report"),
        ({}, {}, "report"),
    ],
)
def test_results_that_cannot_be_compared_disagree(ours, theirs, message):
    with pytest.raises(Disagreement, match=message):
        check_agreement(PAIR, ours, theirs, 1e-3)


def test_ratios_are_taken_within_each_round():
    # The ratios are 5, 1, 4, 2 and 3, and that of the medians would be 4.
    figure = summarise(row(), PAIR, [5, 1, 4, 20, 3], [1, 1, 1, 10, 1])
    assert (figure.ratio, figure.quartiles) == (3, (2, 4))
    assert (figure.our_cost, figure.peer_cost, figure.missed) == (4, 1, True)


def test_each_turn_settles_and_warms_up_in_a_changing_order(monkeypatch):
    log = []
    monkeypatch.setattr(turns, "settle", lambda: log.append("settle"))

    def contestant(name, cost):
        return Contestant(lambda count: log.append((name, count)) or count * cost, dict)

    costs = turns.take_turns({"a": contestant("a", 1), "b": contestant("b", 2)}, 8, seconds=16)
    assert costs == {"a": [1] * 8, "b": [2] * 8}
    a, b = ["settle", ("a", 4), ("a", 16)], ["settle", ("b", 2), ("b", 8)]
    rounds = [log[start:][:6] for start in range(-48, 0, 6)]
    assert {tuple(turn) for turn in rounds} == {(*a, *b), (*b, *a)}


def test_settling_lasts_until_the_threads_stop_spinning(monkeypatch):
    naps = []
    clock = SimpleNamespace(sleep=naps.append, process_time=lambda: sum(naps[:3]))
    monkeypatch.setattr(turns, "time", clock)
    settle()
    assert len(naps) == 4


def test_a_batch_of_calls_ends_by_waiting():
    log = []
    contestant = repeating(lambda: log.append("call") or len(log), wait=lambda: log.append("wait"))
    contestant.measure(3)
    assert (log, contestant.results()) == (["call", "call", "call", "wait"], {"result": 3})


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [(0.0123, "seconds", "12.3 ms"), (9.999e-7, "seconds", "1 µs"), (2.5e8, "bytes", "250 MB")],
)
def test_amounts_have_three_digits(value, unit, text):
    assert report.amount(value, unit) == text


def test_a_missed_limit_is_reported_and_is_no_failure(command, tmp_path):
    files = "--json", tmp_path / "a.json", "--chart", tmp_path / "a.svg"
    status, output = command([row(), row("slow", ours=5e-6)], *files)
    assert status == 0
    assert "| Work | numpy | peer | 3 µs | 2 µs |  | 1.50 | 1.50-1.50 | 2, met |" in output
    assert "|  | numpy | free | 3 µs | 1 µs |  | 3.00 | 3.00-3.00 |  |" in output
    assert "Limits met: 1 of 2.\n- Missed: slow on numpy is 2.5 x peer" in output
    figures = json.loads(files[1].read_text())["figures"]
    assert [figure["ratio"] for figure in figures] == pytest.approx([1.5, 3, 2.5, 5])
    texts = set(ElementTree.parse(files[3]).getroot().itertext())
    assert {"work on numpy / peer", "slow on numpy / peer", "limit missed"} <= texts


@pytest.mark.parametrize(
    ("bad", "message"),
    [(row("bad", result=1.1), "differ in y"), (row("bad", free=broken), "no such peer")],
)
def test_a_row_that_fails_has_no_figures_and_spares_the_others(command, bad, message):
    status, output = command([bad, row()])
    assert status == 1
    assert message in output.partition("FAILED: bad: ")[2]
    assert "| Bad |" not in output
    assert "| Work |" in output.partition("|---|")[2]


def test_peers_that_are_left_out_are_not_set_up(command):
    rows = [row(free=broken), row("other")]
    assert command(rows, "--limits-only")[0] == 0
    assert command(rows, "-k", "work/.*/peer")[0] == 0
    assert command(rows, "-k", "free", "--list")[1] == "work/numpy/free\nother/numpy/free\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-k", "absent"], "The rows are work"),
        (["-k", "("], "not a regular expression"),
        (["--rounds", "0"], "1 or more"),
        (["--json", "absent/a.json"], "no folder absent"),
        (["--chart", "a.txt"], "an .svg file"),
    ],
)
def test_bad_arguments_are_refused(command, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        command([row()], *arguments)
    assert message in capsys.readouterr().err


def test_the_gpu_rows_never_fall_back_to_the_cpu(command, monkeypatch):
    monkeypatch.setattr(gpu, "card", lambda: None)
    with pytest.raises(SystemExit, match="need a CUDA device"):
        command([], "--gpu")
