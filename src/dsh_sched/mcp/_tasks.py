"""Background tasks that leave a caller's exceptions as they were."""

import contextlib
from collections.abc import AsyncIterator, Iterator

import anyio
import anyio.abc


@contextlib.asynccontextmanager
async def open_task_group() -> AsyncIterator[anyio.abc.TaskGroup]:
    """Its tasks are cancelled when the block ends."""
    with ungrouped():
        async with anyio.create_task_group() as tasks:
            yield tasks
            tasks.cancel_scope.cancel()


def first_of(error: BaseException) -> BaseException:
    """The error itself, or the first one in a group."""
    return first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


@contextlib.contextmanager
def ungrouped() -> Iterator[None]:
    """A group of one exception, cancellations aside, comes out as that exception."""
    try:
        yield
        return
    except BaseExceptionGroup as group:
        real = group.split(anyio.get_cancelled_exc_class())[1]
        if real is None or len(real.exceptions) > 1:
            raise
        (error,) = real.exceptions
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
