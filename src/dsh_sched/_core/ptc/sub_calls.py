"""A program's calls on the host: each passes the whole pipeline, and its commit becomes the reply."""

from collections.abc import Callable, Iterator, Mapping

from dsh_sandbox.wire import host_frame

from ..backends.interface import Tasks
from ..pipeline.call import Call, call_of
from ..pipeline.execution import ToolRunContext
from ..scheduler.driver import Driver
from ..scheduler.order import Place
from ..scheduler.rules import Owner, Rules
from ..tools.definition import ToolDefinition, schema_of
from ..tools.registry import RUN_CODE
from ..values.content import ImageBlock, UserMessage
from ..values.json import NEVER_LARGE, kept_texts
from ..values.results import ToolExecutionResult
from .changed_files import ChangedFiles
from .connection import Connection, Replies
from .durable import STOPPED, SUSPENDED, DurableProgram
from .frames import Called, Waiting
from .outcome import Outcome
from .recording import Recording

_QUESTION = host_frame()
_MAX_IMAGES = 100
_MAX_IMAGE_CHARS = 20 * 10**6  # In base64.


class Attachments:
    """What sub-calls add to the program's own result, in the order of the calls.

    Images are kept as they come until there are as many as one request to a model can carry.
    """

    def __init__(self, context: ToolRunContext, durable: DurableProgram | None) -> None:
        self._context = context
        self.files = ChangedFiles()
        self._messages: dict[int, list[UserMessage]] = {}
        self._images_kept = self._image_chars = self._images_left_out = 0
        if durable is not None:
            for number, result in durable.results.items():
                self.add(number, result)

    def add(self, number: int, result: ToolExecutionResult) -> None:
        images = [block for block in result.content if type(block) is ImageBlock]
        if images or result.additional_contexts:
            shown = [UserMessage(images, source=_id_of(self._context, number))] if images else []
            self._messages[number] = list(self._within_cap([*shown, *result.additional_contexts]))
        if result.meta is not None and not result.is_error:
            self.files.add(result.meta)
        if result.concludes_turn:
            self._context.conclude_turn()

    def pass_on(self) -> None:
        for number in sorted(self._messages):
            for message in self._messages[number]:
                self._context.defer_context(message)
        if self._images_left_out:
            note = (
                f"[{self._images_left_out:,} of the images from this program's tool calls are left out: a program can"
                f" show {_MAX_IMAGES} images or {_MAX_IMAGE_CHARS // 10**6} MB. The calls themselves ran.]"
            )
            self._context.defer_context(UserMessage(note, source=self._context.call_id))

    def _within_cap(self, messages: list[UserMessage]) -> Iterator[UserMessage]:
        for message in messages:
            kept = [block for block in message.content if type(block) is not ImageBlock or self._admit(block)]
            if len(kept) == len(message.content):
                yield message
            elif kept:
                yield UserMessage(kept, source=message.source)

    def _admit(self, image: ImageBlock) -> bool:
        if self._images_kept == _MAX_IMAGES or self._image_chars + len(image.data) > _MAX_IMAGE_CHARS:
            self._images_left_out += 1
            return False
        self._images_kept += 1
        self._image_chars += len(image.data)
        return True


class SubCalls(Owner):
    """``bindings`` are the tools that were visible when the program started.

    A durable program is suspended once the driver has stalled and the child waits. Only the child knows that it
    waits, so at a stall it is asked. Its answer holds if the stall still does, and no reply is on its way.
    """

    def __init__(
        self,
        context: ToolRunContext,
        rules: Rules,
        bindings: Mapping[str, ToolDefinition],
        attachments: Attachments,
        on_answered: Callable[[int], None],
        recording: Recording | None,
        durable: DurableProgram | None,
    ) -> None:
        program = call_of(context.token)
        run = None if durable is None else durable.record.run
        self.driver = Driver(program.scope_state, rules, self, program, context.signal, run)
        self._context = context
        self._bindings = bindings
        self._attachments = attachments
        self._on_answered = on_answered
        self._recording = recording
        self._durable = durable
        self._places: dict[int, Place] = {}
        self._numbers: dict[Call, int] = {}
        self._is_stalled = False
        self._has_finished = False

    def start(self, connection: Connection, tasks: Tasks) -> None:
        self._replies = Replies(connection, tasks, self.driver.hold)
        self._replies.send(b"", more_coming=False)  # For what is left of a replay's replies.

    def submit(self, frame: Called) -> bool:
        """False if a durable run has recorded another call under this number."""
        number, name, arguments = frame
        if name == RUN_CODE:
            message = f"{RUN_CODE} cannot be called from a program; write the code in this program"
            self._reply(number, False, ("UNKNOWN_TOOL", message))
            return True
        if self._durable is not None and number in self._durable.results:  # It committed, and was never answered.
            self._reply_with(number, self._durable.results[number])
            return True
        batch_state = self.driver.batch_state
        definition = self._bindings.get(name) or batch_state.scope_state.layer.resolve(name)
        schema = schema_of(definition) if definition else None
        call = Call(batch_state, _id_of(self._context, number), name, arguments, schema)
        if self._durable is not None and not self._durable.record.attach(call, number):
            return False
        self._is_stalled = False
        self._numbers[call] = number
        (self._places[number],) = self.driver.add([call])
        return True

    def cancel(self, number: int) -> None:
        place = self._places.get(number)
        if place is not None and not place.call.signal.aborted:
            self._is_stalled = False
            self.driver.stopping.abort_one(place, "the program cancelled the call")

    def leave_it_waiting(self, frame: Waiting) -> bool:
        """Whether the program waits for what cannot come before its run is resumed."""
        return self._is_stalled and self._recording is not None and self._recording.has_every_reply(frame)

    def count_unfinished(self) -> tuple[int, int]:
        """How many calls that the program still wants are running, and how many queued."""
        wanted = [place for place in self._places.values() if not place.call.signal.aborted]
        running = sum(place.has_started for place in wanted)
        return running, len(wanted) - running

    def finish(self, outcome: Outcome | None) -> None:
        """The program has ended, or without an ``outcome`` has been stopped. Nothing more is replied or recorded."""
        self._has_finished = True
        self._replies.close()
        if not self._places:
            return
        if outcome is not None and outcome.ending is SUSPENDED:
            return self.driver.stopping.suspend()
        if self._durable is not None and not self._durable.record.run.is_interrupted:
            self._durable.end(outcome or Outcome(STOPPED))
        self.driver.stopping.abort("the program ended")

    def on_commit(self, call: Call) -> None:
        number = self._numbers.pop(call)
        del self._places[number]
        self._is_stalled = False
        self._reply_with(number, call.result)
        self._attachments.add(number, call.result)

    def on_stall(self) -> None:
        self._is_stalled = True
        self._replies.send(_QUESTION, more_coming=False)

    def _reply_with(self, number: int, result: ToolExecutionResult) -> None:
        if result.error is None:
            self._reply(number, True, result.value)
        else:
            self._reply(number, False, (result.error.info and result.error.info.code, result.error.message))

    def _reply(self, number: int, succeeded: bool, outcome: object) -> None:
        if self._has_finished:
            return
        self._on_answered(number)
        kept = kept_texts.get(id(outcome)) if type(outcome) not in NEVER_LARGE else None
        frame = host_frame(number, succeeded, outcome, json_text=None if kept is None else kept.utf8)
        if self._recording is not None:
            self._recording.replied(number, succeeded, outcome)
        self._replies.send(frame, more_coming=bool(self._places))


def _id_of(program: ToolRunContext, number: int) -> str:
    return f"{program.call_id}:ptc:{number}"
