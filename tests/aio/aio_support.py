import asyncio

from dsh_sched import ToolCall, tool


def call(name, **arguments):
    return ToolCall("", name, arguments)


def codes(results):
    return [
        (result.error.info.code if result.error.info else result.text) if result.is_error else "ok"
        for result in results
    ]


@tool(is_concurrency_safe=True)
async def echo(text: str = "") -> str:
    """Give the text back."""
    return text


class Hang:
    """Waits until it is cancelled. Its clean-up then waits for ``may_finish``."""

    def __init__(self, *, slow=False, **options):
        self.started, self.cleaning, self.may_finish = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.cleaned = False
        self.tool = tool(self.wait, name="hang", description="Hang.", **options)
        if not slow:
            self.may_finish.set()

    async def wait(self) -> None:
        self.started.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.cleaning.set()
            await asyncio.sleep(0)
            await self.may_finish.wait()
            self.cleaned = True


async def round_trips(scope):
    """Give whatever could happen next the chance to."""
    for _ in range(3):
        await scope.run_batch([])
