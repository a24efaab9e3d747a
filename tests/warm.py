"""A ``python`` that starts with slow imports done, for tests that need a process but are not about its start.

`python` gives the first words of a command, and a script, ``-m`` or ``-c`` follows them as usual. The process that
the test starts is only a stand-in. It hands its streams, folder, environment and arguments to a server, which has
imported the modules and forks to run the code. The stand-in passes on signals, and ends as the fork does.

So the code has another pid and parent, no terminal, and the hash seed of all other forks. Python's own variables have
no effect. If the stand-in is killed, the code dies a moment later. A test to which any of that matters starts
``sys.executable``.
"""

import _signal
import _socket
import marshal
import os
import sys

# The stand-in imports only the above, as the modules that wrap them would double its cost.
_servers = {}

LIBRARY = ("dsh_sched.aio", "dsh_sched.cli", "rich.live")
MCP = (*LIBRARY, "mcp.client", "mcp.server", "uvicorn")


def python(modules=LIBRARY):
    """The server starts at the first call for these modules, and ends with this process."""
    import atexit
    import subprocess
    import tempfile

    if modules not in _servers:
        address = f"{tempfile.mkdtemp()}/socket"
        command = [sys.executable, "-P", __file__, "serve", address, *modules]
        server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        atexit.register(server.communicate)
        assert (server.wait(), server.stdout.readline()) == (0, b"ready\n")
        _servers[modules] = [sys.executable, "-I", "-S", __file__, "stand in", address]
    return _servers[modules]


def dsh_sched(modules=LIBRARY):
    """The ``dsh-sched`` command."""
    return [*python(modules), "-m", "dsh_sched.cli"]


def _stand_in(address, arguments):
    line = _socket.socket(_socket.AF_UNIX)
    line.connect(address)
    request = marshal.dumps((os.getcwd(), dict(os.environ), arguments))
    streams = b"".join(number.to_bytes(4, sys.byteorder) for number in range(3))
    line.sendmsg([len(request).to_bytes(4)], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
    line.sendall(request)
    for number in (_signal.SIGHUP, _signal.SIGINT, _signal.SIGTERM):
        _signal.signal(number, lambda number, frame: line.send(bytes([number])))
    code = int(line.recv(16))
    if code < 0:
        if -code != _signal.SIGKILL:
            _signal.signal(-code, _signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def _serve(address, modules):
    """Returns only in a fork, with a stand-in's connection."""
    import gc
    import select
    import socket

    if os.fork():  # Tests count their descendants, so this is none.
        os._exit(0)
    for module in modules:
        __import__(module)
    gc.freeze()
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        print("ready", flush=True)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            line = listener.accept()[0]
            if os.fork() == 0:
                _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
                return line
            line.close()
    os.remove(address)
    os.rmdir(os.path.dirname(address))
    os._exit(0)


def _supervise(line):
    """Returns only in a further fork, which is then in the stand-in's place, with the arguments."""
    import contextlib
    import socket
    import threading

    size, streams, _, _ = socket.recv_fds(line, 4, 3)
    folder, environment, arguments = marshal.loads(line.recv(int.from_bytes(size), socket.MSG_WAITALL))
    if (pid := os.fork()) == 0:
        line.close()
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        return arguments
    for stream in streams:
        os.close(stream)

    def pass_on_signals():
        with contextlib.suppress(OSError):
            while number := line.recv(1):
                os.kill(pid, number[0])
        with contextlib.suppress(OSError):
            os.kill(pid, _signal.SIGKILL)

    threading.Thread(target=pass_on_signals).start()
    with contextlib.suppress(OSError):
        line.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _run(arguments):
    import runpy
    import types

    main = sys.modules["__main__"] = types.ModuleType("__main__")
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = ["-m", *rest]
            sys.path.insert(0, os.getcwd())
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", source, *rest]:
            sys.argv = ["-c", *rest]
            sys.path.insert(0, "")
            exec(compile(source, "<string>", "exec"), vars(main))
        case [script, *_]:
            sys.argv = arguments
            main.__file__ = os.path.abspath(script)
            sys.path.insert(0, os.path.dirname(main.__file__))
            with open(script, "rb") as file:
                code = compile(file.read(), main.__file__, "exec")
            exec(code, vars(main))


if __name__ == "__main__":
    role, address, *rest = sys.argv[1:]
    _run(_supervise(_serve(address, rest))) if role == "serve" else _stand_in(address, rest)
