"""In every Python process that has this folder on its path: note each attempt to reach another host, and fail it."""

import os
import sys

LOCAL = (None, "", "localhost", "127.0.0.1", "::1", b"127.0.0.1", os.uname().nodename)


def guard(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host not in LOCAL:
        with open(os.environ["NETWORK_GUARD_LOG"], "a") as log:  # noqa: PTH123
            print(host, *sys.argv[:1], file=log)
        raise ConnectionRefusedError(f"the test lets nothing reach {host}")


sys.addaudithook(guard)
