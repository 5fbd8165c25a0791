"""A group of one rank on loopback: NCCL on a GPU, and gloo in a rehearsal."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from unittest import mock

import loopback
import numpy as np
import torch

import abstract_api as ab
from abstract_conformance._checks.modes import raising
from abstract_torch._distributed.process_groups import world
from abstract_torch._distributed.transport import Transport
from gpu_check.stages.cases import cases
from gpu_check.worker import Checks


def checks(device: str) -> Checks:
    return {
        **cases(device, tensors_travel_on_their_own_device),
        **cases(device, running_out_of_memory_is_not_a_dead_rank),
    }


@contextlib.contextmanager
def _group() -> Iterator[Transport]:
    """As a launcher that sets no LOCAL_RANK would start it."""
    store = loopback.tcp_store("127.0.0.1", 0, is_master=True)
    variables = {
        **loopback.ENVIRONMENT,
        "NCCL_SOCKET_IFNAME": loopback.ENVIRONMENT["GLOO_SOCKET_IFNAME"],
        "NCCL_IB_DISABLE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "RANK": "0",
        "WORLD_SIZE": "1",
    }
    with mock.patch.dict(os.environ, variables):
        try:
            ab.distributed.init(timeout=30)
            transport = world()
            assert transport is not None
            yield transport
        finally:
            ab.distributed.shutdown()


def tensors_travel_on_their_own_device(device: str) -> str:
    """The public functions send nothing in a group of one, so this drives the transport too."""
    with _group() as transport:
        carriers = torch.distributed.get_backend_config()
        assert device == "cpu" or "cuda:nccl" in carriers, carriers
        assert bytes(transport.exchange(b"abc", 4)[0]) == b"abc\0"
        values = np.random.default_rng(0).integers(100, size=(1, 3, 70_001))
        added = ab.float32, ab.float64, ab.int32, ab.int64
        for dtype in (*added, ab.bfloat16, ab.bool, ab.uint16, ab.complex64):
            x = ab.astype(ab.asarray(values), dtype).mT
            assert transport.route(x.device) is x.device
            with transport.using("check"):
                results = [
                    transport.all_gather(x)[0],
                    transport.all_to_all(x),
                    transport.broadcast(x, 0),
                ]
                results += [transport.all_reduce(x, 1)] if dtype in added else []
            results += ab.distributed.all_gather(x), ab.jit(ab.distributed.broadcast)(x)
            for y in results:
                assert (y.device, y.dtype) == (x.device, x.dtype)
                np.testing.assert_array_equal(y, x)
        ab.distributed.barrier()
    return str(carriers)


def running_out_of_memory_is_not_a_dead_rank(device: str) -> None:
    with _group() as transport, raising(RuntimeError, "memory"):
        try:
            with transport.using("check"):
                transport.call(lambda group: torch.empty(1 << 50, device=device))
        except ab.errors.WaitError as error:
            raise AssertionError(f"another rank was blamed: {error}") from None
