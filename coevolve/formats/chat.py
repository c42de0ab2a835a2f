"""Steps as chat messages, one for one, in the OpenAI shape."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from coevolve.formats.messages import read_arguments
from coevolve.schema.errors import Invalid
from coevolve.schema.trajectories import Step

Message = dict[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool")


def to_messages(steps: Sequence[Step], *, parse_arguments: bool = True) -> list[Message]:
    """A call without an id is given one, and a result without one answers the oldest open call to its tool.

    With `parse_arguments`, arguments recorded as the JSON text of an object become that object, which is what chat
    templates expect. Other arguments are unchanged.
    """
    messages = []
    open_calls: dict[str, str] = {}
    for index, step in enumerate(steps):
        known = step.role in ROLES
        message: Message = {"role": step.role if known else "user", "content": step.content}
        if name := step.name or ("" if known else step.role):
            message["name"] = name
        if step.reasoning:
            message["reasoning_content"] = step.reasoning
        if step.images:
            message["images"] = step.images
        if step.role == "assistant":
            open_calls = {}
        for number, call in enumerate(step.tool_calls):
            call_id = call.id or f"call_{index}_{number}"
            open_calls[call_id] = call.name
            function = {"name": call.name, "arguments": {} if call.arguments is None else call.arguments}
            if parse_arguments and isinstance(call.arguments, str):
                with suppress(Invalid):  # Text nested deeper than MAX_DEPTH stays text.
                    function["arguments"] = read_arguments(call.arguments)
            message.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
        if step.role == "tool":
            waiting = (call_id for call_id, tool in open_calls.items() if step.name in ("", tool))
            if answered := step.tool_call_id or next(waiting, ""):
                message["tool_call_id"] = answered
                open_calls.pop(answered, None)
        messages.append(message)
    return messages


def offered_tools(steps: Sequence[Step]) -> list[Any]:
    """The first tool definitions that a step recorded. They cannot be told from the calls."""
    return next((tools for step in steps if isinstance(tools := step.meta.get("tools"), list)), [])
