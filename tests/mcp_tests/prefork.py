"""Spares each fixture server the import of the SDK, which is most of a test's time.

``python prefork.py SOCKET`` imports it and waits. ``python prefork.py SOCKET SCRIPT ARGS...`` has that process fork
and run the script on this one's standard streams. Each of the two then ends when the other does.
"""

import json
import os
import runpy
import signal
import socket
import sys
import threading


def launch(line, command):
    socket.send_fds(line, [json.dumps(command).encode()], [0, 1, 2])
    line.recv(1)


def run_script(line):
    command, descriptors, _, _ = socket.recv_fds(line, 65536, 3)
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
    threading.Thread(target=lambda: (line.recv(1), os._exit(1)), daemon=True).start()
    sys.argv = json.loads(command)
    runpy.run_path(sys.argv[0])
    os._exit(0)


def fork_for_each(listener):
    for module in ("mcp.server", "uvicorn"):
        __import__(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener.listen()
    print("ready", flush=True)
    while True:
        with listener.accept()[0] as line:
            if os.fork() == 0:
                run_script(line)


with socket.socket(socket.AF_UNIX) as end:
    if sys.argv[2:]:
        end.connect(sys.argv[1])
        launch(end, sys.argv[2:])
    else:
        end.bind(sys.argv[1])
        fork_for_each(end)
