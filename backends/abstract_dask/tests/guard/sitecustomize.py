"""Refuses every socket address but loopback, before it is used, and writes down the attempt.

Python imports this at its start if the folder is on its path, so it guards a cluster's nodes too.
"""

import os
import sys

LOG_VARIABLE = "ABSTRACT_DASK_TEST_STRAYS"


def refuse_strays(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        address = arguments[1]
        host = address[0] if isinstance(address, tuple) else "127.0.0.1"  # Else it is a file.
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host != "127.0.0.1":
        with open(os.environ[LOG_VARIABLE], "a") as log:
            print(event, repr(host), file=log)
        raise RuntimeError(f"{event} for {host!r}, which is not loopback")


sys.addaudithook(refuse_strays)
