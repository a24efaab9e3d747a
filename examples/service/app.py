"""The routes, and the one runtime that each worker process has."""

import contextlib
import json
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Body, Depends, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from dsh_sched import AnswerConflictError, Scope
from dsh_sched.aio import open_runtime
from dsh_sched.integrations.otel import instrument

from .database import ConflictError, Conversation, open_database
from .model import open_model
from .tools import set_up
from .turns import Turns


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    folder = Path(os.environ.get("DESK_DATA", "desk-data"))
    folder.mkdir(parents=True, exist_ok=True)
    async with (
        open_database(folder / "desk.db") as database,
        open_model() as model,
        open_runtime(mode="both", store=folder / "runs.db", log=folder / "calls-{pid}.jsonl") as runtime,
    ):
        set_up(runtime)
        instrument(runtime)
        async with Turns(runtime, database, model) as turns:
            app.state.runtime, app.state.database, app.state.turns = runtime, database, turns
            yield


app = FastAPI(title="Support desk", lifespan=lifespan)


class AsciiResponse(JSONResponse):
    """A model may write a lone surrogate, which UTF-8 cannot carry."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


@app.exception_handler(RequestValidationError)
async def refuse(request: Request, error: RequestValidationError) -> JSONResponse:
    return JSONResponse({"detail": "; ".join(problem["msg"] for problem in error.errors())}, 422)


async def find_conversation(id: str) -> Conversation:
    """A real service would also check here that the conversation belongs to whoever is signed in."""
    conversation = await app.state.database.conversation(id)
    if conversation is None:
        raise HTTPException(404, "There is no such conversation.")
    return conversation


Found = Annotated[Conversation, Depends(find_conversation)]
Text = Annotated[str, Body(embed=True, min_length=1, max_length=2_000)]
Answer = Annotated[Literal["allowed-once", "rejected"], Body(embed=True)]


@app.post("/conversations")
async def create(shop: Text, clerk: Text) -> dict[str, str]:
    return {"id": await app.state.database.new_conversation(shop, clerk)}


@app.get("/conversations/{id}")
async def read(conversation: Found) -> AsciiResponse:
    return AsciiResponse(await app.state.turns.describe(conversation))


@app.put("/conversations/{id}/messages/{position}", status_code=204)
async def send(conversation: Found, position: int, text: Text) -> None:
    """A message names its place in the history, so one that is sent again after a failure is taken only once."""
    message = {"role": "user", "content": text}
    if conversation.history[position : position + 1] == [message]:
        return
    moved_on = HTTPException(409, "The conversation has moved on. Read it, and send your message again.")
    if position != len(conversation.history) or not conversation.is_answered:
        raise moved_on
    conversation.history.append(message)
    try:
        await app.state.database.save(conversation)
    except ConflictError:
        raise moved_on from None
    app.state.turns.start(conversation)


@app.post("/conversations/{id}/continue", status_code=204)
async def go_on(conversation: Found) -> None:
    app.state.turns.start(conversation)


@app.post("/conversations/{id}/stop", status_code=204)
async def stop(conversation: Found) -> None:
    """A worker that has the turn finds the flag. If none has, the turn that starts here only ends it."""
    await app.state.database.request_stop(conversation)
    app.state.turns.start(conversation)


@app.put("/conversations/{id}/answers/{pending_id}", status_code=204)
async def answer_as_clerk(conversation: Found, pending_id: str, answer: Answer) -> None:
    with app.state.turns.agent(conversation) as agent:
        await take_answer(agent, pending_id, answer, conversation.clerk)


@app.get("/inbox")
async def inbox() -> AsciiResponse:
    """The oldest questions of all shops. A real service would offer this to its operators alone."""
    return AsciiResponse([item.to_json() for item in await app.state.runtime.inbox()])


@app.put("/inbox/{pending_id}", status_code=204)
async def answer_as_operator(pending_id: str, answer: Answer, by: Text) -> None:
    await take_answer(app.state.runtime, pending_id, answer, by)


async def take_answer(scope: Scope, pending_id: str, answer: str, by: str) -> None:
    try:
        await scope.answer(pending_id, answer, by=by)
    except AnswerConflictError:
        raise HTTPException(409, "That question has another answer already, or has expired.") from None
    except LookupError:
        raise HTTPException(404, "There is no such question.") from None
    await app.state.turns.recover()


app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
