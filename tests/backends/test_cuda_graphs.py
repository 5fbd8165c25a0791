"""The logic of the executor "cuda_graph", on the CPU, with stand-ins for torch.cuda's classes."""

import contextlib
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from model_steps import STEPS, assert_steps_agree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import abstract_api as ab
from abstract_torch._context import TorchContext
from abstract_torch._executors.cuda_graphs import CAPTURING, _Graph, capturing


def addresses(tree):
    return {x.untyped_storage().data_ptr() for x in tree_leaves(tree) if torch.is_tensor(x)}


class Graph(TorchDispatchMode):
    """Records aten ops, and replays them onto the same buffers without any of the Python."""

    def __init__(self):
        super().__init__()
        self.overwritten = []
        self.launches, self.replays, self.before_replay = [], 0, lambda: None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        # A real capture computes nothing, so whatever is written here is put back at the end.
        for x, formal in zip(args, op._schema.arguments, strict=False):
            if formal.is_write:
                self.overwritten += [(y.detach(), y.clone()) for y in tree_leaves(x)]
        result = op(*args, **kwargs or {})
        given = addresses((args, kwargs))
        new = {
            i: x.detach()
            for i, x in enumerate(tree_leaves(result))
            if x is not None and not addresses(x) & given
        }
        if new or op._schema.is_mutable:
            self.launches.append((op, *tree_map(self.by_address, (args, kwargs or {})), new))
        return result

    def by_address(self, x):
        """A real graph keeps no tensor alive that it did not make, but only its address."""
        if not torch.is_tensor(x) or not x.numel():
            return x
        storage = x.untyped_storage()
        if storage.data_ptr() not in self.borrowed:
            return x
        memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        whole = torch.frombuffer(memory, dtype=x.dtype)
        return whole.as_strided(x.shape, x.stride(), x.storage_offset())

    def __exit__(self, *error):
        super().__exit__(*error)
        while self.overwritten:
            x, old = self.overwritten.pop()
            x.data.copy_(old)
        for *_, new in self.launches:
            for x in new.values():
                x.untyped_storage().fill_(1)

    def replay(self):
        self.replays += 1
        self.before_replay()
        with torch.no_grad():
            for op, args, kwargs, new in self.launches:
                results = tree_leaves(op(*args, **kwargs))
                for i, x in new.items():
                    x.data.copy_(results[i])


class Stream:
    def __init__(self, device=None):
        self.waited_for = []

    def synchronize(self):
        pass

    def wait_stream(self, other):
        self.waited_for.append(other)


class Cuda(threading.local):
    """The parts of torch.cuda that the executor uses. Each thread has a current stream."""

    def __init__(self, graphs):
        self.current, self.graphs, self.clearings = Stream(), graphs, []

    def clear(self):
        self.clearings.append(len(self.graphs))

    def current_stream(self, device):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def graph(self, graph, *, stream, capture_error_mode):
        assert stream is self.current
        assert capture_error_mode == "thread_local"
        self.graphs.append(graph)
        return graph


@pytest.fixture
def cuda(monkeypatch):
    fake = Cuda([])
    for name in "current_stream", "stream", "graph":
        monkeypatch.setattr(torch.cuda, name, getattr(fake, name))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr("gc.collect", lambda: 0)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", fake.clear, raising=False)
    capture = _Graph.__init__

    def noting_donated(self, context, program, arrays, stream):
        Graph.borrowed = addresses([arrays[i] for i in program.donated])
        capture(self, context, program, arrays, stream)

    monkeypatch.setattr(_Graph, "__init__", noting_donated)
    return fake


@pytest.fixture
def gpu(cuda):
    context = TorchContext(torch.device("cpu"))
    context.on_host = False
    context.executors = {"cuda_graph": capturing(context)}
    with context:
        yield context


def replayed(f):
    return ab.jit(f, executor="cuda_graph")


@pytest.mark.parametrize("make", STEPS)
def test_a_step_is_captured_once_and_replayed(make, gpu, cuda):
    assert_steps_agree(make, gpu, "cuda_graph")
    assert [graph.replays for graph in cuda.graphs] == [3]


def test_each_capture_has_a_cublas_workspace_of_its_own(gpu, cuda):
    for size in (2, 3):
        replayed(lambda x: x @ x)(ab.eye(size))
    assert cuda.clearings == [0, 1, 1, 2]


def test_a_cache_at_new_addresses_soon_gets_a_graph_of_its_own(gpu, cuda):
    step = ab.jit(lambda cache: cache.at[0].add(1), donate_argnums=0, executor="cuda_graph")
    first, second = step(ab.zeros(4) + 0), ab.zeros(4) + 0
    for _ in range(20):
        second = step(second)
    assert (first[0].item(), second[0].item()) == (1, 20)
    assert [graph.replays for graph in cuda.graphs] == [1, 13]


def test_results_that_are_views_of_inputs_outlast_the_next_call(gpu):
    f = replayed(lambda x: (x.T, ab.broadcast_to(x[0], (2, 2)), x[:0]))
    with torch.inference_mode():
        first = f(ab.asarray([[1, 2], [3, 4]], dtype=ab.uint32))
    f(ab.zeros((2, 2), dtype=ab.uint32))
    assert [y.tolist() for y in first] == [[[1, 3], [2, 4]], [[1, 2], [1, 2]], []]


def test_a_bad_index_is_raised_once_even_after_a_good_replay(gpu):
    f, x = replayed(lambda x, i: x[i]), ab.arange(3)
    assert f(x, ab.asarray([1])).tolist() == [1]
    f(x, ab.asarray([7]))
    good = f(x, ab.asarray([2]))
    with pytest.raises(ab.errors.IndexingError, match="earlier op"):
        good.tolist()
    assert f(x, ab.asarray([0])).tolist() == [0]


def test_a_bad_index_from_before_the_capture_is_neither_lost_nor_replayed(gpu):
    f, x, i = replayed(lambda x, i: x[i]), ab.arange(3), ab.asarray([1])
    x[ab.asarray([7])]
    with pytest.raises(ab.errors.IndexingError):
        f(x, i).tolist()
    assert f(x, i).tolist() == [1]


def _printing(x):
    ab.debug_print("{}", x)
    return x


def _in_a_scan(f):
    return lambda x: ab.scan(lambda x, _: (f(x), None), x, None, length=1)[0]


@pytest.mark.parametrize("wrap", [lambda f: f, _in_a_scan])
@pytest.mark.parametrize(
    ("f", "expected", "graphs"),
    [
        (lambda x: ab.cond(x[0, 0] > 0, lambda: x + 1, lambda: x), 5, 1),
        (lambda x: ab.while_loop(lambda x: x[0, 0] < 9, lambda x: x * 2, x), 16, 2),
        (_printing, 4, 0),
        (ab.linalg.cholesky, 2, 1),
        (ab.linalg.pinv, 0.25, 2),
        (lambda x: ab.linalg.eigvalsh(x)[None], 4, 1),
    ],
)
def test_a_program_that_reads_on_the_host_is_captured_only_between_the_reads(
    f, expected, graphs, wrap, gpu, cuda
):
    assert replayed(wrap(f))(ab.asarray([[4.0]])).tolist() == [[expected]]
    assert len(cuda.graphs) == graphs
    assert not [op for graph in cuda.graphs for op, *_ in graph.launches if "linalg" in str(op)]


def test_a_scan_is_captured(gpu, cuda):
    f = replayed(lambda xs: ab.scan(lambda c, x: (c * 2 + x, c), xs[0], xs)[1])
    assert [f(ab.arange(3) + n).tolist() for n in (0, 1)] == [[0, 0, 1], [1, 3, 8]]
    assert len(cuda.graphs) == 1


def test_a_failed_capture_says_what_to_do(gpu, cuda, monkeypatch):
    def refuse(self, *args, **kwargs):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(Graph, "__torch_dispatch__", refuse)
    with pytest.raises(ab.errors.BackendError, match=r"out of memory.*Leave out `executor`"):
        replayed(ab.exp)(ab.ones(2))


def test_threads_take_turns_and_their_streams_wait_for_each_other(gpu, cuda):
    f, inputs = replayed(lambda x: x + 1), [ab.asarray([n]) for n in range(2)]
    f(inputs[0])
    meeting = threading.Barrier(2)

    def meet():
        # Without the lock, both threads would have filled the inputs by now.
        with contextlib.suppress(threading.BrokenBarrierError):
            meeting.wait(0.05)

    cuda.graphs[0].before_replay = meet
    started = threading.Barrier(2)

    def call(x):
        started.wait()
        return f(x).tolist(), cuda.current

    with ThreadPoolExecutor(2) as pool:
        (one, first), (two, second) = pool.map(call, inputs)
    assert (one, two) == ([1], [2])
    assert (first.waited_for, second.waited_for) in [
        ([cuda.current], [first]),
        ([second], [cuda.current]),
    ]


def test_on_the_cpu_the_plain_program_runs():
    x = ab.asarray([0.0], device="torch:cpu")
    np.testing.assert_array_equal(replayed(ab.exp)(x), [1])


def test_a_profile_does_not_wait_for_the_device_during_a_capture(gpu, monkeypatch):
    waits = []
    monkeypatch.setattr(gpu, "synchronize", lambda: waits.append(CAPTURING.locked()))

    def looping(x):
        return ab.scan(lambda c, _: (ab.sin(c), None), x, None, 3)[0]

    f, x = replayed(looping), ab.ones(2)
    with ab.profile() as p:
        f(x), f(x)
    assert set(waits) == {False}
    assert [(row.kind, row.calls) for row in p.rows() if row.backend] == [("executor", 2)]


def test_the_body_of_a_loop_that_cannot_be_captured_is(gpu, cuda):
    f = replayed(lambda x: ab.while_loop(lambda x: x < 100, lambda x: x * 2, x))
    assert f(ab.ones(())).item() == 128
    assert [graph.replays for graph in cuda.graphs] == [8, 7]  # The condition, and the body.


def test_the_body_of_a_captured_loop_has_no_graph_of_its_own(gpu, cuda):
    f = replayed(lambda x: ab.scan(lambda x, _: (x * 2, None), x, ab.zeros(3))[0])
    assert [f(ab.asarray(x)).item() for x in (1.0, 2.0)] == [8, 16]
    assert len(cuda.graphs) == 1
