"""The body of a ``@tool`` decodes the arguments, calls the function and encodes its value.

An async function runs on the loop, but a large argument or value of its is converted in a thread.
"""

import functools
import inspect
import sys
from typing import Any

from ..schema.encoding import Encoder
from ..values.json import LARGE, LargeDict, TooMuchWork
from .definition import Arguments, ContextFreeBody, off_loop_for
from .signature import Signature


class FunctionBody:
    def __init__(self, signature: Signature) -> None:
        self._signature = signature

    async def on_loop(self, arguments: Arguments, context: object) -> object:
        signature = self._signature
        try:
            values = None if isinstance(arguments, LargeDict) else signature.decode(arguments, promptly=True)
        except TooMuchWork:
            values = None
        if values is None:
            values = await off_loop_for(context, functools.partial(signature.decode, arguments, promptly=False))
        value = await signature.call(values, context)
        return value if signature.takes_as_it_is(value) else await self._encoded(value, context)

    def in_thread(self, arguments: Arguments, context: object) -> object:
        signature = self._signature
        value = signature.call(signature.decode(arguments, promptly=False), context)
        if inspect.isawaitable(value):  # An async function behind a plain decorator shows itself only now.
            return self._finish(value, context)
        return value if signature.takes_as_it_is(value) else signature.encode(value, Encoder(sys.maxsize))

    async def _finish(self, pending: Any, context: object) -> object:
        value = await pending
        return value if self._signature.takes_as_it_is(value) else await self._encoded(value, context)

    async def _encoded(self, value: object, context: object) -> object:
        encoder = Encoder(LARGE)
        try:
            return self._signature.encode(value, encoder)
        except TooMuchWork:
            encoder.limit = sys.maxsize
        return await off_loop_for(context, functools.partial(self._signature.encode, value, encoder), shield=True)


class _BodyWithoutContext(FunctionBody, ContextFreeBody):
    pass


def body_of(signature: Signature) -> FunctionBody:
    return FunctionBody(signature) if signature.takes_context else _BodyWithoutContext(signature)
