"""A child that is forked while another thread is inside the library does not wait for it."""

import os

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PRELUDE = """if True:
    import os, signal, sys, threading, time, traceback, warnings
    import abstract_api as ab
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    inside, forked = threading.Event(), threading.Event()

    def pause():
        if threading.current_thread().name == "busy":
            inside.set()
            forked.wait()

    def while_busy(work):
        threading.Thread(target=work, name="busy", daemon=True).start()
        assert inside.wait(20)

    def in_child(work):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            try:
                print(work(), flush=True)
            except Exception as error:
                print(type(error).__name__, error, flush=True)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, "the child hung"
"""


def test_a_child_is_not_held_up_by_a_trace_a_write_or_a_parallel_call(python):
    program = """
    from abstract_api.distributed import all_reduce
    double = ab.jit(lambda x: (pause(), x * 2)[1])
    while_busy(lambda: double(ab.ones(1)))
    in_child(lambda: double(ab.ones(1)).tolist())

    def pausing_in(name, work):
        sys.setprofile(lambda frame, event, _: frame.f_code.co_name == name and pause())
        work()

    x = ab.zeros(100_000) + 0
    def write():
        x[0] += 1
        return x[:2].tolist()
    inside.clear()
    while_busy(lambda: pausing_in("is_exclusive", write))
    in_child(write)

    devices = ab.parallel(["numpy", "numpy"])
    total = ab.jit(all_reduce)
    reduce = lambda: devices.unpack(total(devices.pack([1.0, 2.0])))[1].item()
    reduce()
    inside.clear()
    while_busy(lambda: pausing_in("_arrive", reduce))
    in_child(reduce)
    forked.set()
    # An exit would abort a thread that is still inside optree's C++.
    for thread in [thread for thread in threading.enumerate() if thread.name == "busy"]:
        thread.join()
    """
    assert python("-c", PRELUDE + program) == "[2.0]\n[1.0, 0.0]\n3.0\n"


def test_a_child_waits_for_the_plugins_that_another_thread_is_loading(python, install):
    install("slow", "import __main__, time; __main__.inside.set(); time.sleep(0.3)")
    program = """
    while_busy(ab.backends)
    in_child(lambda: (ab.ones(1) + 1).tolist())
    """
    assert python("-c", PRELUDE + program).splitlines()[-1] == "[2.0]"


def test_a_child_is_refused_its_parents_batches_and_can_prefetch_its_own(python):
    program = """
    batches = ab.prefetch(range(5), timeout=None)
    in_child(lambda: list(batches))
    in_child(lambda: (batches.close(), list(ab.prefetch(range(3))))[1])
    print(list(batches))
    """
    refused, own, parents = python("-c", PRELUDE + program).splitlines()
    assert refused.startswith("UnsupportedError prefetch: this iterator was made before a fork")
    assert (own, parents) == ("[0, 1, 2]", "[0, 1, 2, 3, 4]")


def test_the_thread_that_forks_keeps_the_locks_that_it_holds(python):
    program = """
    def f(x):
        children.append(os.fork())
        return x + 1
    children = []
    value = ab.jit(f)(ab.ones(())).item()
    if children[0] == 0:
        os._exit(int(value))
    print(os.waitstatus_to_exitcode(os.waitpid(children[0], 0)[1]))
    """
    assert python("-c", PRELUDE + program) == "2\n"
