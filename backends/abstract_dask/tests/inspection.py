"""What the tests ask a cluster about itself."""

import gc
import time


def eventually(condition, patience=30):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def arrays_of_size(client, size):
    """How many arrays of this many elements the sessions of all workers hold."""

    def count(dask_worker):
        sessions = dask_worker.state.actors.values()
        held = [x for s in sessions for x in (*s._values.values(), *s.parcels.values())]
        return sum(getattr(x, "shape", None) == (size,) for x in held)

    gc.collect()
    return sum(client.run(count).values())


def tasks_run(client):
    eventually(lambda: tasks_known(client) == 0)
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def tasks_known(client):
    def count(dask_scheduler):
        return sum(not task.actor for task in dask_scheduler.tasks.values())

    return client.run_on_scheduler(count)


def block(client, context):
    """Keep the context's worker from running any task. Gives a function that lets it go on."""

    def wait(event):
        event.wait()

    from distributed import Event

    address, event = context.name.partition("@")[2], Event(client=client)
    threads = client.nthreads()[address]
    futures = [client.submit(wait, event, workers=[address], pure=False) for _ in range(threads)]

    def executing(dask_worker):
        return dask_worker.state.executing_count

    eventually(lambda: client.run(executing, workers=[address])[address] == threads)
    return lambda: (event.set(), client.gather(futures))
