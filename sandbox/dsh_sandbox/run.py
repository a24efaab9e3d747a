"""The namespace that a program runs in, and how its end is reported. A session runs many in one."""

import ast
import asyncio
import builtins
import contextlib
import io
import sys
import types
from collections.abc import Callable
from typing import Any

from . import bindings, files, graft, identity, notebook, own_code, pictures, policy, report
from .library import Library
from .link import LimitExceeded, Link
from .loop import ProgramLoop
from .lossless import NotJsonError
from .plain import as_result, is_plain
from .wire import Settings, encoded

# A script that awaits nothing starts, as in CPython, with no loop running, unless it may count on ours.
_SIGNS_OF_OWN_LOOP = ("event_loop", "asyncio.run", "Runner")


class Run:
    """All that can be made before the program is known is made here, so that a spare has it ready."""

    def __init__(self, link: Link, library: Library, settings: Settings) -> None:
        self._link = link
        self._library = library if settings["language_layer"] else None
        self._max_output_bytes = settings["max_output_bytes"]
        self._max_frame_bytes = settings["max_frame_bytes"]
        self._caller = bindings.Caller(link)
        self._loop = ProgramLoop()
        ProgramLoop.link = link
        self._builtins = policy.restricted_builtins(library) if self._library else dict(vars(builtins))
        given = {
            "tools": bindings.Tools(self._caller),
            "ToolCallError": bindings.ToolCallError,
            "asyncio": asyncio,
        }
        self._builtins |= {
            **given,
            "print": bindings.print,
            "display": notebook.display,
            "show_image": pictures.show_image,
            "exit": sys.exit,
            "quit": sys.exit,
            graft.IMPORT_STAR: self._import_star,
            graft.SHOW: self._show,
        }
        module = sys.modules["__main__"] = types.ModuleType("__main__")
        self._names = vars(module)
        self._names["__builtins__"] = self._builtins
        sys.modules["tools"] = given["tools"]  # type: ignore[assignment]
        files.attach(
            link.request,
            self._call_blocking,
            lambda: link.activity,
            self._is_first_version,
            own_code.is_own,
            link.print,
        )
        self._output = bindings.Output(link)
        self._place: int | None = None
        self._filename = graft.FILENAME
        self._is_pinned = False
        self.is_showing = False
        self._begin()

    def pin_identities(self) -> None:
        if not self._is_pinned:
            self._is_pinned = True
            self._builtins |= {"id": identity.serial_of, graft.PIN_CLASS: identity.pin_class}
            identity.pin_asyncio()

    def set_values(self, values: dict[str, Any]) -> None:
        self._names.update(values)

    def get_value(self, name: str, *, may_run_code: bool) -> bytes:
        """The payload of a last frame with the variable as its result.

        Converting any but the built-in types can run the program's own code, which could change its variables.
        """
        if name not in self._names:
            return encoded(("fail", "exception", ""))
        value = self._names[name]
        if not (may_run_code or is_plain(value)):
            return encoded(("fail", "invalid-output", ""))
        try:
            body = encoded(as_result(value))
        except NotJsonError as error:
            return encoded(("fail", "invalid-output", error.describe(name)))
        except Exception as error:
            return encoded(("fail", "invalid-output", f"converting {name} raised {type(error).__name__}"))
        if len(body) > self._max_frame_bytes:
            return encoded(("fail", "output-limit", f"{name} is {len(body):,} bytes of JSON"))
        return b'["done",0,%b]' % body

    def warm_up(self) -> None:
        """After a wait the processor's caches are cold, and compiling takes several times as long."""
        if self._place is None:
            self._compile("return 0")

    def execute(self, source: str, on_end: Callable[[bytes], None]) -> None:
        """Give the last frame's payload to ``on_end``, or raise what the program raises."""
        self._is_concurrent = "async" in source
        asyncio.set_event_loop(self._loop)  # Not before, as asyncio forgets it at a fork.
        code = self._compile(graft.without_fence(source.removeprefix("\ufeff")))
        main = self._main(types.FunctionType(code, self._names), on_end)
        if graft.awaits(code) or ("asyncio" in source and not any(sign in source for sign in _SIGNS_OF_OWN_LOOP)):
            self._loop.run_until_complete(main)
        else:
            next(main.__await__(), None)

    def execute_in_session(self, source: str, place: int) -> bytes:
        """The last frame's payload. No task or timer is left, so the next program finds only the variables."""
        self._place, self._filename = place, graft.filename_of(place)
        self._loop.is_kept = True
        self._link.begin_program()
        self._begin()
        payloads = []

        def end(payload: bytes) -> None:
            payloads.append(payload)
            self._link.end_program()
            current = asyncio.current_task(self._loop)
            for task in list(identity.unfinished_tasks):
                if task is not current and not task.get_loop().is_closed():
                    task.cancel()

        try:
            self.execute(source, end)
        except BaseException as error:
            if report.is_out_of_memory(error):
                raise
            end(self.failure(error))
        self._loop.wind_down(identity.unfinished_tasks)
        return payloads[0]

    def failure(self, error: BaseException) -> bytes:
        if isinstance(error, SystemExit) and error.code in (None, 0):  # Raised in a task.
            return self._with_files_finished(encoded(("done", 0)))
        kind = "memory" if report.is_out_of_memory(error) else "exception"
        text = report.describe(error, in_session=self._place is not None)
        lost = self._finish(failed=True, has_memory=kind != "memory")
        return encoded(("fail", kind, f"{lost}\n{text}" if lost else text))

    def _with_files_finished(self, payload: bytes) -> bytes:
        lost = self._finish(failed=False)
        return encoded(("fail", "exception", f"{lost}\nThe rest of the program did run.")) if lost else payload

    def _finish(self, *, failed: bool, has_memory: bool = True) -> str:
        """Deal with what the program has left open, and say which of its writes were lost."""
        # In a session that version 0.1.0 recorded, the next program may go on with a figure.
        if has_memory and not self._is_first_version():
            self.is_showing = True
            pictures.show_what_is_open()
            self.is_showing = False
        if self._place is not None:  # A commit in the session's next program would succeed, and keep nothing.
            for path in files.uncommitted_databases():
                self._link.print(f"[The open transaction on {path} was rolled back: commit in the same program.]\n")
        lost = files.finish(failed=failed, in_session=self._place is not None)
        self._link.send_last_printed()
        return lost

    def _is_first_version(self) -> bool:
        """Whether this is the replay of what version 0.1.0 recorded."""
        return self._link.tape is not None and self._link.tape.old is not None

    def _call_blocking(self, name: str, arguments: object) -> tuple[bool, Any]:
        try:
            return self._link.call_blocking(name, arguments)
        except LimitExceeded as error:
            return False, error.args

    def _begin(self) -> None:
        """Set up what is each program's own."""
        self._caller.begin_program()
        pictures.attach(self._link.send)
        notebook.begin_program()
        own_code.begin_program(self._check_module, self._builtins)
        output = self._output
        vars(sys).update(stdout=output, stderr=output, __stdout__=output, __stderr__=output, argv=[graft.FILENAME])

    def _compile(self, source: str) -> types.CodeType:
        report.remember_source(source, self._filename)
        tree = graft.parse(source, self._filename)
        if self._library is not None:
            policy.check(tree, self._library, self._names)
        if tree.body and isinstance(tree.body[0], ast.Expr):
            self._names["__doc__"] = ast.get_docstring(tree, clean=False)
        if not source.rstrip().endswith(";"):  # Which hides the value in a notebook too.
            graft.show_last_expression(tree.body)
        if self._is_pinned and "class" in source:
            graft.pin_classes(tree)
        return graft.compile_program(tree, self._filename, keep_all=self._place is not None)

    def _check_module(self, tree: ast.Module) -> None:
        if self._library is not None:
            policy.check_module(tree, self._library)

    def _show(self, value: object) -> None:
        if value is None or notebook.show_if_picture(value):
            return
        self.is_showing = True
        # What a __repr__ prints would become part of the run's value.
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            text = report.describe_value(value, self._max_output_bytes)
        self.is_showing = False
        if text:
            self._link.queue("shown", text)

    async def _main(self, function: Any, on_end: Callable[[bytes], None]) -> None:
        try:
            result = await function()
        except SystemExit as exit_:
            if exit_.code not in (None, 0):
                raise
            result = None
        # From in here, so that tasks that the program left behind take no further step.
        on_end(self._with_files_finished(self._ending(result)))

    def _ending(self, result: object) -> bytes:
        try:
            body = b"" if result is None else b"," + encoded(as_result(result))
        except NotJsonError as error:
            awaitable = any(word in error.problem for word in ("coroutine", "Future", "Task"))
            advice = report.FORGOTTEN_AWAIT if awaitable else "Return None, bools, numbers, strings, lists and dicts."
            return encoded(("fail", "invalid-output", f"{error.describe('result')}. {advice}"))
        if len(body) - 1 > self._max_output_bytes:
            return encoded(("fail", "output-limit", f"The result has {len(body) - 1:,} bytes."))
        forgotten = self._caller.forgotten()
        # Where tasks are left, one of them may have been about to await the call.
        if forgotten and not asyncio.all_tasks(self._loop) - {asyncio.current_task(self._loop)}:
            return encoded(("fail", "exception", report.describe_unawaited(self._filename, *forgotten)))
        if self._is_concurrent and (loose_ends := report.describe_loose_ends()):
            self._link.send("unfinished", loose_ends)
        return b'["done",%d%b]' % (len(self._caller.unstarted()) + self._link.unsent, body)

    def _import_star(self, name: str) -> None:
        if name == "tools":
            raise ImportError("tools cannot be listed; call them as `await tools.name(...)`")
        module = self._builtins["__import__"](name, None, None, ("*",), 0)
        names = getattr(module, "__all__", None) or [name for name in vars(module) if not name.startswith("_")]
        self._names.update({name: getattr(module, name) for name in names})
