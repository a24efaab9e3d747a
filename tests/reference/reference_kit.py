"""Small tools and listeners that the tests of the pipeline share."""

from dsh_sched import ToolCall, ToolDefinition, ToolOutputDefinition

PRE, AROUND, POST, RESULT = "tools/pre-execute", "tools/execute", "tools/post-execute", "tools/result"


def make(name="t", value="ok", *, body=None, parameters=None, output=None, **options):
    """A tool that gives ``value``, or whatever the async ``body(args, ctx)`` does."""
    output = output or ToolOutputDefinition({})
    return ToolDefinition(
        name, "A tool.", parameters or {"type": "object"}, output, body or answering(value), **options
    )


def answering(answer):
    async def listener(*args):
        return answer

    return listener


def raising(error):
    """Stands for a plain or an async callback: it raises as soon as it is called."""

    def callback(*args):
        raise error

    return callback


def failing(error):
    async def body(*args):
        raise error

    return body


def noting(trace, label):
    """A waterfall listener that notes its turn and passes the call on."""

    async def listener(*args):
        trace.append(label)
        return await args[-1]()

    return listener


def recording(trace, label="body"):
    async def body(args, ctx):
        trace.append(label)
        return "ok"

    return body


async def call(scope, name="t", arguments=None, **options):
    return await scope.execute(ToolCall("c", name, {} if arguments is None else arguments), **options)


def program(code):
    return ToolCall("p", "run_code", {"description": "A program", "code": code})


def code_of(result):
    return result.error.info.code if result.is_error and result.error.info else None


def names(schemas):
    return [schema.name for schema in schemas]


def logged(events, kind):
    return [event["data"] for event in events if event["type"] == kind]
