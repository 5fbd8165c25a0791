"""A jitted function gives what it gives eagerly, whatever it reads, and is traced no more often.

Each case is a program that defines `f`, and a change. It is run twice, with and without jit.
"""

import collections
import contextlib
import dataclasses
import datetime
import gc
import gzip
import itertools
import os
import pathlib
import sys
import sysconfig
import textwrap
import time
import tracemalloc
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import abstract_api as ab
from abstract_api._transforms.jit.guards import bytecode
from abstract_api.backend import EagerContext, KernelTable

PRELUDE = """
import collections, contextlib, contextvars, copy, dataclasses, enum, functools, itertools
import ctypes, importlib, logging, multiprocessing, operator, sys, time
import os, random, threading, types, typing, weakref
import numpy as np
import abstract_api as ab
from abstract_api import nn

class Plain:
    rate, training = 2.0, True

class Trainer:
    def __init__(self):
        self.rate, self.steps, self.log, self.sum = 2.0, 0, [], 0.0
        self.logger = logging.getLogger("trainer")
    def scaled(self, x):
        return x * self.rate
    def advance(self):
        self.steps += 1
        self.sum += 1
        self.log.append(1)

@dataclasses.dataclass(eq=False)
class Config:
    rate: float = 2.0
    steps: int = 0

class Layer(nn.Module):
    config: object
    def __call__(self, x):
        return x * self.config.rate

class Callback:
    order = 0
    rate = property(lambda self: c.rate)
    def on_step(self, x):
        return x * c.rate

def fire(callbacks, x, event="step"):
    for callback in callbacks:
        x = getattr(callback, "on_" + event)(x)
    return x

callbacks = [Callback()]
p, t, c, d = Plain(), Trainer(), Config(), {"rate": 2.0, "steps": 0}
a, items = np.full(3, 2.0, "f4"), [2.0, 3.0]
"""


class Program:
    """Some code, of which Python has no source, and the module that it runs in."""

    prelude = compile(PRELUDE, "<prelude>", "exec")

    def __init__(self, code, jit):
        self.names, self.traces = {}, []
        exec(self.prelude, self.names)
        self.run(textwrap.dedent(code))
        f, traces = self.names["f"], self.traces
        self.f = ab.jit(lambda *args: traces.append(1) or f(*args)) if jit else f

    def run(self, code):
        exec(code, self.names)

    def __call__(self):
        return self.f(ab.ones(()), *self.names.get("arguments", ())).tolist()


def history(code, change, jit):
    """The results of two calls before the change and two after it, and the number of traces."""
    program = Program(code, jit)
    results = [program(), program()]
    program.run(change)
    return [*results, program(), program()], len(program.traces)


READS = {
    "instance over class": ("x * p.rate", "p.rate = 5"),
    "class": ("x * p.rate", "Plain.rate = 5"),
    "deleted attribute": ("x * c.rate\nc.rate = 7", "del c.rate"),
    "subclass over base": ("class S(Plain): pass\ns = S()\nf = lambda x: x * s.rate", "S.rate = 5"),
    "another class": ("x * p.rate\nclass Other: rate = 5", "p.__class__ = Other"),
    "another __dict__": ("x * p.rate", "p.__dict__ = {'rate': 5}"),
    "repr": ("x * len(f'{p!r}')\nPlain.__repr__ = lambda _: 'a' * int(c.rate)", "c.rate = 5"),
    "caught exception": (
        "def g(): raise KeyError(c.rate)\n"
        "def f(x):\n try: g()\n except KeyError as e: return x * e.args[0]",
        "c.rate = 5",
    ),
    "method": ("t.scaled(x)", "Trainer.scaled = lambda self, x: x * 5"),
    "instance over method": ("t.scaled(x)", "t.scaled = lambda x: x * 5"),
    "code": ("t.scaled(x)", "Trainer.scaled.__code__ = (lambda self, x: x * 5).__code__"),
    "default": ("def g(x, s=2): return x * s\nf = lambda x: g(x)", "g.__defaults__ = (5,)"),
    "branch": ("x * (p.rate if p.training else 5)", "p.training = False"),
    "branch taken": ("x * (1 if p.training else c.rate)\np.training = 0", "c.rate = 5"),
    "comparison": ("x * (c.rate if d['steps'] == 0 else 1)", "c.rate = 5"),
    "global over builtin": ("x * abs(-2)", "abs = lambda v: 5"),
    "hasattr": ("x * (5 if hasattr(p, 'new') else 2)", "p.new = 0"),
    "getattr with a default": ("x * getattr(p, 'new', 2)", "p.new = 5"),
    "computed name": ("x * getattr(c, 'RATE'.lower())", "c.rate = 5"),
    "computed name of a class": ("x * getattr(p, 'RATE'.lower())", "Plain.rate = 5"),
    "computed method": ("getattr(t, 'SCALED'.lower())(x)", "t.rate = 5"),
    "computed key": ("x * d['RATE'.lower()]", "d['rate'] = 5"),
    "computed global": ("x * globals()[name]\ns, name = 2, 's'", "s = 5"),
    "vars": ("x * vars(c)['rate']", "c.rate = 5"),
    "attrgetter": ("x * operator.attrgetter('rate')(c)", "c.rate = 5"),
    "format": ("x * float('{0.rate}'.format(c))", "c.rate = 5"),
    "asdict": ("x * dataclasses.asdict(c)['rate']", "c.rate = 5"),
    "copy": ("x * copy.deepcopy(c).rate\ncopy.copy(c)", "c.rate = 5"),
    "method of a copy": (
        "copy.copy(t).scaled(x)\ncopy.copy(t)",
        "Trainer.scaled = lambda self, x: x * 5",
    ),
    "new key": ("x * d.get('new', 2)", "d['new'] = 5"),
    "key test": ("x * (5 if 'new' in d else 2)", "d['new'] = 0"),
    "values": ("x * sum(d.values())", "d['steps'] = 5"),
    "items": ("sum(x * v for k, v in d.items())", "d['new'] = 5"),
    "order of keys": ("x * len(next(iter(d)))", "d['rate'] = d.pop('rate')"),
    "length": ("x * len(d)", "d['new'] = 5"),
    "emptiness": ("x * (5 if t.log else 2)", "t.advance()"),
    "unpacked dict": ("(lambda rate, steps: x * rate)(**d)", "d['rate'] = 5"),
    "merged dict": ("x * {**d, 'other': 1}['rate']", "d['rate'] = 5"),
    "unpacked list": ("(lambda u, v: x * v)(*items)", "items[1] = 5"),
    "starred": ("def f(x):\n _, *rest = items\n return x * rest[0]", "items[1] = 5"),
    "slice": ("x * sum(items[1:])", "items.append(5)"),
    "sliced objects": ("x * h[1:][0].rate\nh = [p, c]", "c.rate = 5"),
    "nested": ("x * sum(map(sum, h))\nh = [[1], items]", "items[0] = 5"),
    "long list": ("x * sum(h)\nh = [1] * 20_000", "h[15_000] = 5"),
    "bound method of a dict": ("x * get('rate')\nget = d.get", "d['rate'] = 5"),
    "view of a dict": ("x * sum(view)\nview = d.values()", "d['rate'] = 5"),
    "set": ("x * (5 if 1 in s else 2)\ns = set()", "s.add(1)"),
    "set looped over": ("x * sum(s)\ns = {1}", "s.add(5)"),
    "deque": ("x * sum(q)\nq = collections.deque([1], 1)", "q.append(5)"),
    "bytearray": ("x * b[0]\nb = bytearray(b'a')", "b[0] = 5"),
    "counter": ("x * n['a']\nn = collections.Counter()", "n.update('aa')"),
    "user dict": ("x * u['rate']\nu = collections.UserDict(d)", "u['rate'] = 5"),
    "chain map": ("x * sum(u.values())\nu = collections.ChainMap({}, d)", "d['rate'] = 5"),
    "mapping proxy": ("x * u['rate']\nu = types.MappingProxyType(d)", "d['rate'] = 5"),
    "named tuple": ("x * n.c.rate\nn = collections.namedtuple('N', 'c')(c)", "c.rate = 5"),
    "array": ("x * a", "a[1] = 5"),
    "element": ("x * float(a[1])", "a[1] = 5"),
    "part of an array": ("x * a[1:, None]", "a[2] = 5"),
    "base of a view": ("x * v\nv = a[::2]", "a[2] = 5"),
    "method of an array": ("x * a.T.sum()", "a[1] = 5"),
    "shape": ("x * b.shape[0]\nb = np.ones(2)", "b.resize(5, refcheck=False)"),
    "large array": ("x * float(b.sum())\nb = np.zeros((1200, 1000))[:, ::2]", "b[-1, -1] = 5"),
    "array of objects": ("x * b[0].rate\nb = np.array([c])", "c.rate = 5"),
    "array as a condition": ("x * (5 if b else 2)\nb = np.zeros(())", "b[...] = 1"),
    "returned array": ("ab.grad(lambda v: (v * v).sum())(a)", "a[1] = 5"),
    "context variable": ("x * v.get(2)\nv = contextvars.ContextVar('v')", "v.set(5)"),
    "thread local": ("x * getattr(v, 'rate', 2)\nv = threading.local()", "v.rate = 5"),
    "weak reference": ("x * r().rate\nr = weakref.ref(c)", "c.rate = 5"),
    "weak proxy": ("r.scaled(x)\nr = weakref.proxy(t)", "t.rate = 5"),
    "attribute of a function": ("x * g.rate\ng = lambda: 0\ng.rate = 2", "g.rate = 5"),
    "partial": ("g(x)\ng = functools.partial(Trainer.scaled, t)", "t.rate = 5"),
    "partial made inside": ("functools.partial(Trainer.scaled, t)(x)", "t.rate = 5"),
    "sorted": ("x * max([c, p], key=lambda v: v.rate).rate", "p.rate = 5"),
    "cached object": ("x * get().rate\nget = functools.cache(lambda: c)\nget()", "c.rate = 5"),
    "cleared cache": (
        "x * get()\nget = functools.lru_cache(lambda: c.rate)\nget()",
        "c.rate = 5.0; get.cache_clear(); get()",
    ),
    "enum": (
        "x * (2 if c.mode is Mode.A else 5)\nMode = enum.Enum('Mode', 'A B')\nc.mode = Mode.A",
        "c.mode = Mode.B",
    ),
    "static argument": ("f = lambda x, c: x * c.rate\narguments = [c]", "c.rate = 5"),
    "static field": ("f = lambda x, m: m(x)\narguments = [Layer(c)]", "c.rate = 5"),
    "static field in a Sequential": ("m(x)\nm = nn.Sequential(Layer(c))", "c.rate = 5"),
    "inner jit": ("g(x)\ng = ab.jit(t.scaled)", "t.rate = 5"),
    "argument of grad": ("ab.grad(lambda x, c: x * c.rate)(x, c)", "c.rate = 5"),
    "scan": ("ab.scan(lambda s, _: (t.scaled(s), None), x, ab.ones(2))[0]", "t.rate = 5"),
    "tree.map": ("ab.tree.map(lambda v: x * v, d)['rate']", "d['rate'] = 5"),
    "schedule": (
        "o.update(x, o.init(x), x)[0]\no = ab.optim.sgd(lambda step: c.rate)",
        "c.rate = 5.0",
    ),
    "property": (
        """
        class A:
            rate = property(lambda self: c.rate)
        class B(A):
            @property
            def rate(self): return super().rate + 1
        b = B()
        f = lambda x: x * b.rate""",
        "c.rate = 5",
    ),
    "__getattr__": (
        """
        class A(dict):
            __getattr__ = dict.__getitem__
        class B:
            def __getattr__(self, name): return getattr(inner, name)
        inner, b = A(rate=2), B()
        f = lambda x: x * b.rate""",
        "inner['rate'] = 5",
    ),
    "descriptor": (
        """
        class Rate:
            def __get__(self, instance, owner): return c.rate
        class A:
            rate = Rate()
            @classmethod
            def make(cls): return cls()
        f = lambda x: x * A.make().rate""",
        "c.rate = 5",
    ),
    "operator": (
        "class A:\n def __radd__(self, v): return v + c.rate\nb = A()\nf = lambda x: x * (1 + b)",
        "c.rate = 5",
    ),
    "object made inside": (
        """
        @dataclasses.dataclass(frozen=True)
        class A:
            held: object
        class B(typing.NamedTuple):
            held: object
            def rate(self): return self.held.held.rate * p.rate
        f = lambda x: x * B(A(c)).rate()""",
        "p.rate = 5",
    ),
    "generator": (
        """
        def inner(): yield c
        def outer(): yield from inner()
        f = lambda x: x * next(outer()).rate""",
        "c.rate = 5",
    ),
    "context manager": (
        """
        @contextlib.contextmanager
        def opened(): yield c
        def f(x):
            with opened() as config: return x * config.rate""",
        "c.rate = 5",
    ),
    "handler": (
        "def f(x):\n try: return x * d['new']\n except KeyError: return x * c.rate",
        "c.rate = 5",
    ),
    "match": (
        "def f(x):\n match c:\n  case Config(rate=rate): return x * rate",
        "c.rate = 5",
    ),
    "flag set and put back": (
        """
        c.training = True
        def g(x): return x if c.training else x * p.rate
        def f(x):
            c.training = False
            try: return g(x)
            finally: c.training = True""",
        "p.rate = 5",
    ),
    "pushed and popped": (
        """
        stack = []
        def f(x):
            stack.append(c)
            y = x * stack[-1].rate
            stack.pop()
            return y""",
        "c.rate = 5",
    ),
    "recursion": (
        "def g(x, n, *rest): return g(x, n - 1, n, *rest) if n else x * rest[-1] * c.rate\n"
        "f = lambda x: g(x, 3)",
        "c.rate = 5",
    ),
    "partials in a loop": (
        """
        def f(x):
            g = lambda *args: x * args[0].rate
            for _ in range(3): g = functools.partial(g, c)
            return g()""",
        "c.rate = 5",
    ),
    "long chain of calls": (
        "g = t.scaled\nfor _ in range(40): g = (lambda g: lambda x: g(x))(g)\nf = g",
        "t.rate = 5",
    ),
    "sorted callbacks": ("fire(sorted(callbacks, key=lambda v: v.order), x)", "c.rate = 5"),
    "filtered callbacks": ("fire(filter(None, callbacks), x)", "c.rate = 5"),
    "joined callbacks": ("fire([] + callbacks, x)", "c.rate = 5"),
    "copied callback": ("fire([copy.copy(b)], x)\nb = copy.copy(Callback())", "c.rate = 5"),
    "replaced callback": ("fire([] + callbacks, x)", "Callback.on_step = lambda self, x: x * 5"),
    "callback that is also called by name": (
        """
        class A:
            def on_step(self, x): return x * c.rate if self.is_on else x
        off, on = A(), A()
        off.is_on, on.is_on = False, True
        f = lambda x: fire([] + [on], off.on_step(x))""",
        "c.rate = 5",
    ),
    "methodcaller": ("operator.methodcaller('on_step', x)(callbacks[0])", "c.rate = 5"),
    "attrgetter of a property": ("x * operator.attrgetter('rate')(callbacks[0])", "c.rate = 5"),
    "match of a property": (
        "def f(x):\n match callbacks[0]:\n  case Callback(rate=rate): return x * rate",
        "c.rate = 5",
    ),
    "dataclasses.replace": (
        """
        @dataclasses.dataclass
        class A:
            b: float = 2.0
            def __post_init__(self): self.z = self.b * c.rate
        b = A()
        f = lambda x: x * dataclasses.replace(b, b=1).z""",
        "c.rate = 5",
    ),
    "unflatten": (
        """
        class A:
            def __init__(self, w): self.w, self.rate = w, c.rate
        ab.tree.register(A, lambda v: ([v.w], None), lambda _, children: A(*children))
        b = A(ab.ones(()))
        f = lambda x: x * ab.tree.map(ab.negative, b).rate""",
        "c.rate = 5",
    ),
    "closures in ufuncs": (
        """
        g, h = [np.frompyfunc((lambda u: lambda v: v * u.rate)(u), 1, 1) for u in (p, c)]
        f = lambda x: x * g(1) * h(1)""",
        "c.rate = 5",
    ),
    "attribute of an escaped function": (
        "x * max([g], key=id).rate\ng = lambda: 0\ng.rate = 2",
        "g.rate = 5",
    ),
    "flag set through vars": (
        """
        c.training = True
        def f(x):
            vars(c).update(training=False)
            y = x if c.training else x * p.rate
            vars(c).update(training=True)
            return y""",
        "p.rate = 5",
    ),
    "ctypes": ("x * v.value\nv = ctypes.c_double(2)", "v.value = 5"),
    "ctypes array": ("x * v[1]\nv = multiprocessing.RawArray('i', 2)", "v[1] = 5"),
    "shared value": ("x * v.value\nv = multiprocessing.Value('d', 2)", "v.value = 5"),
    "enabled logger": (
        "x * v.isEnabledFor(10)\nv = logging.Logger('v', 30)",
        "v.level = 10; v._cache.clear()",
    ),
    "level of a logger": ("x * v.level\nv = logging.Logger('v', 30)", "v.setLevel(10)"),
    "printed to a buffer": (
        "import io\ndef f(x):\n print(c.rate, file=(s := io.StringIO()))\n"
        " return x * float(s.getvalue())",
        "c.rate = 5",
    ),
    "printed and used": ("def f(x):\n print(rate := c.rate)\n return x * rate", "c.rate = 5"),
    "single dispatch": (
        """
        g = functools.singledispatch(lambda v: 1)
        g.register(Config, lambda v: v.rate)
        f = lambda x: x * g(c)""",
        "c.rate = 5",
    ),
}


def as_program(code):
    """A case may give the body of `f` on its first line, and then statements."""
    if "f =" in code or "def f(" in code:
        return code
    body, _, rest = code.partition("\n")
    return f"{rest}\nf = lambda x: {body}"


@pytest.mark.parametrize("case", READS)
def test_a_change_to_what_is_read_means_one_new_trace(case):
    code, change = READS[case]
    expected, _ = history(as_program(code), change, jit=False)
    assert expected[0] != expected[-1]
    assert history(as_program(code), change, jit=True) == (expected, 2)


@pytest.mark.parametrize("case", ["method", "new key", "array", "generator", "static field"])
def test_an_unknown_instruction_makes_for_more_guards(case, monkeypatch):
    code, change = READS[case]
    monkeypatch.setattr(bytecode, "_IGNORED", set())
    bytecode.blocks_of.cache_clear()
    try:
        found, _ = history(as_program(code), change, jit=True)
    finally:
        bytecode.blocks_of.cache_clear()
    assert found == history(as_program(code), change, jit=False)[0]


UNREAD = {
    "a function of that name": "ab.log(t.scaled(x))",
    "a method of that name": "t.scaled(x).sum()",
    "alias": "def f(x):\n u = t\n h = x * u.rate\n return h.sum()",
    "helper": "def g(u, h): return h.sum() * u.rate\nf = lambda x: g(t, h=x)",
    "loop": "sum(u.scaled(x) for i, u in enumerate(h))\nh = [t, t]",
    "zip": "def f(x):\n for u, v in zip([t], [x]): x = v.sum() * u.rate\n return x",
    "dict of objects": "ab.stack([u.scaled(x) for _, u in h.items()])\nh = {'a': t}",
    "decorator": "g(t, x)\ng = (lambda h: lambda *a, **k: h(*a, **k))(Trainer.scaled)",
    "grad of a method": "ab.grad(t.scaled)(x)",
    "argument of grad": "ab.value_and_grad(lambda x, u: u.scaled(x))(x, t)[0]",
    "scan": "ab.scan(lambda s, _: (t.scaled(s), None), x, ab.ones(2))[0]",
    "static argument": "f = lambda x, u: u.scaled(x)\narguments = [t]",
    "static field": "f = lambda x, m: m(x)\narguments = [Layer(t)]",
    "another key": "x * d['rate'] * d.get('other', 1) * ('rate' in d)",
    "a known name": "x * getattr(t, name) * d[name]\nname = 'rate'",
    "isinstance": "x * isinstance(t, Trainer) * (t is not None)",
    "logger": "t.logger.debug('tracing') or x",
    "logged": "t.logger.debug('%d', t.steps) or logging.getLogger('a').info(t.steps + 1) or x",
    "printed": "print(f'at {t.steps:3}', t.sum) or x",
    "printed time": "print(time.strftime('%H'), 'tracing') or x",
    "logged duration": "def f(x):\n start = time.perf_counter()\n y = x * 2\n"
    " t.logger.debug('%f', time.perf_counter() - start)\n return y",
    "clock not read": "x * (time.time() if x.ndim > 3 else 1)",
    "entropy not drawn": "def f(x):\n if x.ndim > 3:\n  x = x + np.random.default_rng().normal()\n"
    " return x",
    "append": "t.log.append(1) or x",
    "branch not taken": "x * (t.steps if not p.training else 1)",
    "error message": "def f(x):\n if x.ndim: raise ValueError(f'at {t.steps}')\n return x",
    "equal number": "x * c.rate",
    "shape of an array": "x * a.shape[0] * len(a) * float(a[1])",
    "generator not drawn from": "x * (np.random.rand() if x.ndim else 1)",
    "seeded generator": "x * np.random.default_rng(0).random() * random.Random(0).random()",
    "same value stored": "def f(x):\n t.rate = 2.0\n return x",
    "environment": "x * len(os.getenv('ABSTRACT_API_UNSET', 'ab'))",
}


@pytest.mark.parametrize("case", UNREAD)
def test_a_change_to_what_is_not_read_costs_no_trace(case):
    change = "t.advance(); d['steps'] += 1; c.rate = float('2'); a[0] += 1; np.random.rand()"
    expected, _ = history(as_program(UNREAD[case]), change, jit=False)
    assert history(as_program(UNREAD[case]), change, jit=True) == (expected, 1)


EFFECTS = {
    "attribute": "def f(x):\n t.steps += 1\n return x * t.steps",
    "method": "t.advance() or x * len(t.log)",
    "global": "n = 0\ndef f(x):\n global n\n n += 1\n return x * n",
    "class": "def f(x):\n Plain.rate += 1\n return x * p.rate",
    "toggle": "def f(x):\n p.training = not p.training\n return x * p.training",
    "entry": "def f(x):\n d['steps'] += 1\n return x * d['steps']",
    "array": "def f(x):\n a[0] += 1\n return x * a",
    "array in place": "def f(x):\n np.add(a, 1, out=a)\n return x * a",
    "delay line": "h.append(h[-1] + 1) or x * h[-3]\nh = [0, 0, 1]",
    "late delay line": "h.append(1) or x * h[-2]\nh = [0, 0]",
    "window": "h.append(1) or x * h[0]\nh = collections.deque([0, 0], 2)",
    "counter in a constructor": """
        @dataclasses.dataclass
        class A:
            def __post_init__(self):
                t.steps += 1
                self.number = t.steps
        b = A()
        f = lambda x: x * dataclasses.replace(b).number""",
    "pop": "x * h.pop()\nh = [1, 2, 3, 4]",
    "iterator": "x * next(h)\nh = itertools.count()",
    "queue": "x * q.get()\nimport queue\nq = queue.SimpleQueue()\n[*map(q.put, range(4))]",
    "stream": "x * int(s.readline())\nimport io\ns = io.StringIO('1\\n2\\n3\\n4')",
    "bound __next__": "x * h()\nh = itertools.count().__next__",
    "generator": "x * next(h)\nh = (i for i in range(9))",
    "numpy's generator": "x * g.normal()\ng = np.random.default_rng(0)",
    "numpy's global generator": "x * np.random.rand()\nnp.random.seed(0)",
    "imported draw": "x * rand()\nfrom numpy.random import rand, seed\nseed(0)",
    "python's global generator": "x * random.random()\nrandom.seed(0)",
    "python's generator": "x * g.gauss(0, 1)\ng = random.Random(0)",
    "tensor": "def f(x):\n c.w = c.w + x\n return c.w\nc.w = ab.zeros(())",
    "key": "def f(x):\n c.key, k = ab.random.split(c.key)\n return ab.random.uniform(k)\n"
    "c.key = ab.random.key(0)",
}


@pytest.mark.parametrize("case", EFFECTS)
def test_a_function_that_changes_what_it_reads_gives_what_it_gives_eagerly(case):
    expected, _ = history(as_program(EFFECTS[case]), "", jit=False)
    assert expected[0] != expected[1]
    assert history(as_program(EFFECTS[case]), "", jit=True)[0] == expected


def test_torchs_tensors_and_generators_are_guarded():
    torch = pytest.importorskip("torch")
    cases = [
        ("x * float(w.sum())\nw = torch.ones(2, dtype=torch.bfloat16)", "w[0] = 5"),
        ("x * w.tolist()[0]\nw = torch.from_numpy(a).requires_grad_()", "a[0] = 5"),
        ("x * m.bias.item()\nm = torch.nn.LayerNorm(1)", "m.bias.data += 5"),
        ("x * torch.rand(()).item()\ntorch.manual_seed(0)", ""),
        (
            "x * sum(m(w)).item()\nm, w = torch.nn.Dropout(), torch.ones(9)\ntorch.manual_seed(0)",
            "",
        ),
        ("x * torch.rand((), generator=g).item()\ng = torch.Generator()", ""),
    ]
    with torch.random.fork_rng(devices=[]):
        for code, change in cases:
            code = "import torch\n" + as_program(code)
            expected, _ = history(code, change, jit=False)
            assert history(code, change, jit=True) == (expected, 2 if change else 4)


def test_state_that_is_put_back_between_calls_is_changed_again():
    state = types.SimpleNamespace(done=False)
    f = ab.jit(lambda x: setattr(state, "done", True) or x)
    for _ in range(3):
        state.done = False
        f(ab.ones(()))
        assert state.done


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda: np.random.default_rng().random(), "reads `default_rng()`"),
        (lambda: datetime.datetime.now().microsecond, "reads `now()`"),
        (lambda: np.random.rand(), "changes `numpy.random`"),
        (lambda: time.perf_counter_ns() % 1_000_003, "reads `perf_counter_ns()`"),
    ],
)
def test_what_is_new_at_each_call_is_traced_at_each_and_the_warning_says_why(draw, cause):
    f = ab.jit(lambda x: x * draw())
    with pytest.warns(ab.errors.RetraceWarning, match="ab.random") as caught:
        results = {f(ab.ones(())).item() for _ in range(10)}
    assert len(results) > 8
    assert cause in str(caught[0].message)


def test_the_environment_a_file_and_a_module_imported_inside_are_read(monkeypatch, tmp_path):
    module, path = types.ModuleType("settings_of_a_test"), tmp_path / "scale"
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def imported(x):
        import os

        from settings_of_a_test import SCALE

        return x * SCALE * int(os.environ.get("SCALE_OF_A_TEST", 1))

    functions = ab.jit(imported), ab.jit(lambda x: x * int(path.read_text()))
    for scale, variable in (2, 1), (3, 1), (3, 5):
        module.SCALE = scale
        monkeypatch.setenv("SCALE_OF_A_TEST", str(variable))
        path.write_text(str(scale * variable))
        assert [f(ab.ones(())).item() for f in functions] == [scale * variable] * 2


@pytest.mark.parametrize(
    "read",
    [
        lambda name: len(pathlib.Path(name).read_bytes()),
        lambda name: (pathlib.Path(name).parent / "new").exists(),
        lambda name: len(list(pathlib.Path(name).parent.glob("*"))),
        lambda name: len(unzipped(name)),
        lambda name: os.path.getsize(name),
    ],
)
def test_a_file_is_read_by_each_call(read, tmp_path):
    path = tmp_path / "data.gz"
    name = str(path)
    f = ab.jit(lambda x: x * read(name))
    path.write_bytes(gzip.compress(b"a"))
    before = f(ab.ones(())).item()
    path.write_bytes(gzip.compress(b"abc"))
    (tmp_path / "new").touch()
    assert before != f(ab.ones(())).item() == read(name)


def through_a_reader(x, path):
    with ab.CheckpointReader(path) as reader:
        return x * reader.read("w")


@pytest.mark.parametrize(
    ("write", "read"),
    [
        (lambda w, path: ab.save(path, {"w": w}), lambda x, path: x * ab.load(path)["w"]),
        (lambda w, path: ab.save(path, {"w": w}), through_a_reader),
        (
            lambda w, path: ab.trace(lambda x: x * w, w).save(path),
            lambda x, path: ab.load_function(path)(x),
        ),
    ],
)
def test_a_file_of_the_library_is_read_by_each_call(write, read, tmp_path):
    path, f = tmp_path / "scale.safetensors", ab.jit(read)
    for scale in 2.0, 3.0:
        write(ab.asarray(scale), path)
        assert f(ab.ones(()), path).item() == scale


def test_naming_a_context_of_another_package_means_no_new_trace():
    class Acme(EagerContext):
        from_numpy = to_numpy = staticmethod(np.asarray)
        scale = 2.0

    kernels, runs = KernelTable(), []
    kernels.add_from(np, "multiply")
    device = Acme("acme", kernels)

    @ab.jit
    def f(x):
        runs.append(1)
        return x * ab.asarray(np.float32(device.scale), device=device)

    x = ab.asarray(np.ones(2, np.float32), device=device)
    for size in range(3, 6):
        assert f(x).tolist() == [2, 2]
        ab.asarray(np.ones(size), device=device) * size
    assert len(runs) == 1
    device.scale = 3.0
    assert f(x).tolist() == [3, 3]


def test_what_a_remote_context_looks_up_is_read_by_each_call():
    published = itertools.count(2)

    class Remote(EagerContext):
        __module__ = "abstract_api.stand_in"  # The walk does not enter the real one either.
        from_numpy = to_numpy = staticmethod(np.asarray)
        lookup = staticmethod(published.__next__)

    remote = Remote("remote", KernelTable())
    f = ab.jit(lambda x: x * remote.lookup())
    assert [f(ab.ones(())).item() for _ in range(2)] == [2, 3]


def test_durations_in_different_units_differ():
    second, minute = np.timedelta64(1, "s"), np.timedelta64(1, "m")
    settings = {"step": second}
    f = ab.jit(lambda x, delay: x * float((delay + settings["step"]) / second))
    assert [f(ab.ones(()), delay).item() for delay in (second, minute)] == [2, 61]
    settings["step"] = minute
    assert f(ab.ones(()), minute).item() == 120


def unzipped(name):
    with gzip.open(name) as file:
        return file.read()


@pytest.mark.parametrize("name", ["'settings_of_a_test'", "'SETTINGS_OF_A_TEST'.lower()"])
def test_a_module_that_is_imported_by_name_is_read(name, monkeypatch):
    module = types.ModuleType("settings_of_a_test")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    program = Program(f"f = lambda x: x * importlib.import_module({name}).rate", jit=True)
    for module.rate in 2, 5:
        assert program() == module.rate


def test_a_clock_that_another_thread_reads_is_read_by_each_call():
    def f(x):
        with ThreadPoolExecutor(1) as pool:
            return x * pool.submit(lambda: time.perf_counter_ns() % 1_000_003).result()

    jitted = ab.jit(f)
    assert len({jitted(ab.ones(())).item() for _ in range(4)}) > 2


@pytest.mark.parametrize("fails", [False, True])
def test_a_debugger_sees_the_trace_and_keeps_its_hook(fails):
    def f(x):
        if fails:
            raise KeyError
        return x * (time.time() if x.ndim else 1)

    def hook(frame, event, argument):
        if frame.f_code is f.__code__:
            events.add(event)
        return hook

    events, previous = set(), sys.gettrace()
    sys.settrace(hook)
    try:
        with contextlib.suppress(KeyError):
            ab.jit(f)(ab.ones(()))
        assert sys.gettrace() is hook
    finally:
        sys.settrace(previous)
    assert events - {"exception"} == {"call", "line", "return"}


@pytest.mark.parametrize("change", ["SCALE = 5", "TABLE['scale'] = 5", "config.scale = 5"])
def test_the_settings_of_an_installed_package_are_read(change, monkeypatch):
    package = types.ModuleType("installed_for_a_test")
    package.__file__ = f"{sysconfig.get_path('purelib')}/{package.__name__}.py"
    monkeypatch.setitem(sys.modules, package.__name__, package)
    source = """
        import types
        SCALE, TABLE, config = 1, {"scale": 1}, types.SimpleNamespace(scale=1)
        def scale(): return SCALE * TABLE["scale"] * config.scale
        class Scaler:
            def __call__(self, x): return x * scale()
    """
    exec(textwrap.dedent(source), vars(package))
    scaler = package.Scaler()
    f = ab.jit(lambda x: scaler(x))
    assert f(ab.ones(())).item() == 1
    exec(change, vars(package))
    assert f(ab.ones(())).item() == 5


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Scaled:
    x: object
    scale: float = 2.0


@pytest.mark.parametrize(
    "f",
    [
        lambda x: Pair._make([x, x])._replace(first=x).first * ab.tree.map(ab.abs, Pair(x, x))[0],
        lambda x: dataclasses.replace(Scaled(x), scale=3).x,
    ],
)
def test_generated_code_needs_neither_a_search_of_the_heap_nor_another_trace(f, monkeypatch):
    monkeypatch.setattr(gc, "get_referrers", None)
    runs = []
    jitted = ab.jit(lambda x: (runs.append(1), f(x))[1])
    assert [jitted(ab.ones(())).item() for _ in range(2)] == [f(ab.ones(())).item()] * 2
    assert len(runs) == 1


LAZY = {
    "attribute": "def get():\n if c.w is None: c.w = ab.arange(3)\n return c.w\nc.w = None",
    "hasattr": "def get():\n if not hasattr(c, 'w'): c.w = ab.arange(3)\n return c.w",
    "entry": "def get():\n if 3 not in d: d[3] = [ab.arange(3)]\n return d[3][0]",
    "setdefault": "get = lambda: d.setdefault('w', ab.arange(3))",
    "lru_cache": "get = functools.lru_cache(lambda: ab.arange(3))",
    "cache": "get = functools.cache(lambda: ab.arange(3))",
    "cached_property": "class A:\n w = functools.cached_property(lambda self: ab.arange(3))\n"
    "b = A()\nget = lambda: b.w",
    "entropy": "c.w = None\ndef get():\n"
    " if c.w is None: c.w = np.sort(np.random.default_rng().permutation(3))\n return c.w",
}


@pytest.mark.parametrize("case", LAZY)
@pytest.mark.parametrize("outer", [lambda f: f, ab.grad], ids=["alone", "under grad"])
def test_what_is_set_up_at_first_use_settles_and_is_of_use_outside(case, outer):
    program = Program(LAZY[case] + "\nf = lambda x: ab.sum(x * get())", jit=True)
    assert [outer(program.f)(ab.ones(())).item() for _ in range(4)] == [3] * 4
    assert len(program.traces) == 2
    assert program.f(ab.ones((2, 1))).item() == 6
    assert program.names["get"]().tolist() == [0, 1, 2]


@pytest.mark.parametrize("case", ["attribute", "lru_cache", "cached_property"])
def test_what_is_set_up_inside_remat_is_computed_by_the_graph(case):
    program = Program(LAZY[case] + "\nf = ab.remat(lambda x: ab.sum(x * get()))", jit=True)
    assert ([program() for _ in range(3)], program.traces) == ([3] * 3, [1])


def test_an_object_that_cannot_be_looked_at_is_read_by_each_call():
    class Secretive(type):
        def __hash__(cls):
            raise RuntimeError("no")

    secret = Secretive("Secret", (), {})()
    f = ab.jit(lambda x: x * sum(vars(y)["rate"] for y in [secret] * 300))
    for secret.rate in 1, 2:
        assert f(ab.ones(())).item() == 300 * secret.rate


def test_a_large_array_is_not_copied():
    table = np.ones(4_000_000)
    f = ab.jit(lambda x: x * float(table.sum()))
    ab.jit(ab.negative)(ab.ones(()))
    tracemalloc.start()
    try:
        assert [f(ab.ones(())).item() for _ in range(2)] == [4e6] * 2
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 4
    finally:
        tracemalloc.stop()


def test_a_stale_trace_lets_go_of_the_tensors_that_it_read():
    state, old = {}, []
    f = ab.jit(lambda x: x * sum(state.values()))
    gc.disable()
    try:
        for size in range(1, 5):
            state = {"w": ab.asarray(float(size))}
            old.append(weakref.ref(state["w"]))
            for _ in range(2):
                assert f(ab.ones(size)).tolist() == [size] * size
        assert [w() is not None for w in old] == [False, False, False, True]
    finally:
        gc.enable()


def test_a_flag_that_goes_with_the_shapes_costs_one_trace_for_each():
    state, traces = types.SimpleNamespace(), []
    f = ab.jit(lambda x: traces.append(1) or x * state.training)
    with warnings.catch_warnings(action="error"):
        for state.training in itertools.islice(itertools.cycle([True, False]), 10):
            assert f(ab.ones(1 + state.training))[0].item() == state.training
    assert len(traces) == 2


GROWING = {
    "window": "w = [x]\n for _ in range(5): w.append(x * c.rate); w = w[-3:]\n return w[0]",
    "tail": "w = [x, x, x * c.rate]\n while len(w) > 1: w = w[1:]\n return w[0]",
    "reversal": "s = (x * c.rate, x)\n for _ in range(2): s = s[::-1]\n return s[0]",
    "recursion": "g = lambda s, x: g(s[1:], x * s[0]) if s else x\n return g([2, c.rate], x)",
    "copies": "w = [x * c.rate]\n for _ in range(2): w = w.copy()\n return w[0]",
    "property": "b = Link(x)\n for _ in range(2): b = b.next\n return b.x",
    "operators": "b = Link(x)\n for _ in range(2): b = -(b + 1).next\n return b.x",
}
LINK = """
class Link:
 def __init__(self, x): self.x = x
 next = property(lambda self: Link(self.x * c.rate))
 def __add__(self, n): return Link(self.x + n)
 def __neg__(self): return Link(-self.x)
"""


@pytest.mark.parametrize("case", GROWING)
def test_the_walk_ends_on_code_that_makes_a_new_object_from_each_old_one(case):
    code = f"{LINK}def f(x):\n {GROWING[case]}"
    assert history(code, "c.rate = 5", jit=True)[0] == history(code, "c.rate = 5", jit=False)[0]
