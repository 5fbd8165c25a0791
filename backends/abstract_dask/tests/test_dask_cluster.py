"""Clusters that are started for one test, and the loss of their processes."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from distributed import Client, Security
from inspection import arrays_of_size, block, eventually

import abstract_api as ab
import abstract_dask
from abstract_api import errors


def pid_of(client, context):
    address = context.name.partition("@")[2]
    return client.run(os.getpid, workers=[address])[address]


@contextlib.contextmanager
def impatient(client):
    """Give the contexts of both workers a timeout of one second."""
    for worker in 0, 1:
        abstract_dask.remote(client, worker, timeout=1)
    try:
        yield
    finally:
        for worker in 0, 1:
            abstract_dask.remote(client, worker, timeout=30)


def test_each_process_has_one_port_on_loopback(client, strays):
    for pid in client.run_on_scheduler(os.getpid), *client.run(os.getpid).values():
        sockets = psutil.Process(pid).net_connections()
        assert [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN] == ["127.0.0.1"]

    def is_guarded():
        return hasattr(sys.modules.get("sitecustomize"), "refuse_strays")

    assert all([client.run_on_scheduler(is_guarded), *client.run(is_guarded).values()])
    assert strays.read_text() == ""


def test_the_cluster_starts_when_needed_and_ends_with_its_program():
    program = """
import abstract_api as ab, psutil
ab.backends(), ab.context("dask"), ab.synchronize()
assert not psutil.Process().children()
assert ab.ones((), device="dask").item() == 1
print(*[child.pid for child in psutil.Process().children()], flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        nodes = [psutil.Process(int(pid)) for pid in process.stdout.readline().split()]
        process.kill()

    def has_ended(node):
        try:
            return node.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(nodes) == 2
    eventually(lambda: all(map(has_ended, nodes)))


def test_lost_workers_and_then_a_lost_scheduler_raise():
    def keys(dask_scheduler):
        return list(dask_scheduler.tasks)

    with abstract_dask.local_cluster(3) as client:
        killed, frozen, alive = (abstract_dask.remote(client, name) for name in range(3))
        x, y, z = (ab.ones(2, device=context) + 1 for context in (killed, frozen, alive))
        killed.publish("state", x)
        saved, pid = x.to_device(alive), pid_of(client, killed)
        ab.synchronize()

        block(client, killed)
        on_its_way = (x + 1).to_device(alive)
        os.kill(pid, signal.SIGKILL)
        for use in on_its_way.tolist, x.tolist, lambda: x + 1, lambda: alive.lookup("state"):
            with pytest.raises(errors.BackendError, match="are lost: the worker has gone"):
                use()
        alive.unpublish("state")
        eventually(lambda: not any("parcels" in key for key in client.run_on_scheduler(keys)))

        abstract_dask.remote(client, 1, timeout=1)
        os.kill(pid_of(client, frozen), signal.SIGSTOP)
        with pytest.raises(errors.BackendError, match="worker has not answered for 1 s"):
            (y + 1).tolist()
        assert (z + saved).tolist() == [4, 4]
        ab.synchronize()

        other = Client(client.scheduler.address, set_as_default=False, timeout=2)
        with other:
            hasty = ab.ones(2, device=abstract_dask.remote(other, 2))
            abstract_dask.remote(other, 2, timeout=1)
            pid = client.run_on_scheduler(os.getpid)
            os.kill(pid, signal.SIGSTOP)
            with pytest.raises(errors.BackendError, match="scheduler has not answered for 1 s"):
                (hasty + 1).tolist()
            with pytest.raises(errors.WaitError, match="scheduler has not answered"):
                abstract_dask.remote(other, 2, timeout=0.1)
            os.kill(pid, signal.SIGCONT)

        os.kill(pid, signal.SIGKILL)
        with pytest.raises(errors.BackendError, match="lost its scheduler"):
            (z + 1).tolist()


def test_a_move_between_workers_that_cannot_connect_raises(client, first, second):
    def cut(address, dask_worker):
        connect = dask_worker.rpc.connect

        async def refusing(to, *args, **kwargs):
            if to == address:
                await asyncio.sleep(0.1)
                raise ConnectionRefusedError
            return await connect(to, *args, **kwargs)

        dask_worker.rpc.connect = refusing

    def join(dask_worker):
        del dask_worker.rpc.connect

    x = ab.ones(61, device=first)
    source, target = (context.name.partition("@")[2] for context in (first, second))
    with impatient(client):
        client.run(cut, source, workers=[target])
        try:
            with pytest.raises(errors.BackendError, match=r"to_device: .* has not reached .* 1 s"):
                x.to_device(second).tolist()
        finally:
            client.run(join, workers=[target])
    assert x.to_device(second).tolist() == [1] * 61


def test_a_move_may_wait_longer_than_the_timeout(client, first, second):
    x = ab.ones(2, device=first)
    first.synchronize()
    with impatient(client):
        go_on = block(client, second)
        moved = x.to_device(second)
        time.sleep(2)
        go_on()
        assert moved.tolist() == [1, 1]


def test_a_move_whose_target_is_lost_leaves_nothing_behind(client, first):
    x = ab.ones(67, device=first)
    first.synchronize()
    go_on = block(client, first)
    try:
        with Client(client.scheduler.address, set_as_default=False) as other:
            x.to_device(abstract_dask.remote(other, 1))
            eventually(lambda: arrays_of_size(client, 67) == 2)
        eventually(lambda: arrays_of_size(client, 67) == 1)
    finally:
        go_on()


def test_an_op_may_take_longer_than_the_timeout(client, first):
    def slow_down(dask_worker):
        session = dask_worker.state.actors[key]
        call = session._call
        session._call = lambda *args: (time.sleep(2), vars(session).pop("_call"), call(*args))

    key, address = first._connection().link.key, first._connection().link.address
    client.run(slow_down, workers=[address])
    abstract_dask.remote(client, 0, timeout=1)
    try:
        assert ab.jit(ab.square)(ab.asarray(3, device=first)).item() == 9
    finally:
        abstract_dask.remote(client, 0, timeout=30)


def test_tls_admits_only_the_holders_of_its_certificate(first):
    security = Security.temporary()
    with abstract_dask.local_cluster(1, security=security) as client:
        address = client.scheduler.address
        assert address.startswith("tls://127.0.0.1:")
        with Client(address, security=security, set_as_default=False) as other:
            context = abstract_dask.remote(other)
            x = ab.asarray([1, 2], device=first).to_device(context)  # From another cluster.
            context.publish("x", x * x)
        assert abstract_dask.remote(client).lookup("x").tolist() == [1, 4]
        with pytest.raises(OSError, match="TLS"):
            Client(address, security=Security.temporary(), set_as_default=False, timeout=2)
