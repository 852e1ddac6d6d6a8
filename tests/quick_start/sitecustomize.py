"""On the path of every process that the tests start. A rank hands its work to a fork of warm_ranks.py.

Importing torch, transformers and DeepSpeed is most of a tiny run's time, and the suite starts over a hundred ranks.
The process that was started stays, as a stand-in: it passes signals on, and ends in the same way as the fork.
"""

import contextlib
import json
import os
import signal
import socket
import sys

RANKS = {"launcher.execution.worker", "submitit.core._submit", "launcher.doctor.probe", "algorithms.rehearsal"}
RANKS.add("launcher.execution.packs.runner")
PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP)


def hand_over(address):
    signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    line = socket.socket(socket.AF_UNIX)
    line.connect(address)
    socket.send_fds(line, [b"."], [0, 1, 2])
    words = sys.orig_argv[sys.orig_argv.index("-m") + 1 :]
    order = {"words": words, "path": sys.path, "environment": dict(os.environ), "cwd": os.getcwd(), "pid": os.getpid()}  # noqa: PTH109
    line.sendall(json.dumps(order).encode() + b"\n")
    replies = line.makefile()
    fork = int(replies.readline())

    def pass_on(number, _):
        with contextlib.suppress(ProcessLookupError):
            os.kill(fork, number)

    for number in PASSED_ON:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
    code = int(replies.readline() or 1)
    if code < 0:
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


if os.environ.get("RL_LAUNCH_TEST_WARM") and RANKS.intersection(sys.orig_argv):
    hand_over(os.environ["RL_LAUNCH_TEST_WARM"])
