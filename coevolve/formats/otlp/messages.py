"""The messages of a model call, however a convention spells them. What is read is taken out of the attributes."""

from typing import Any

import msgspec

from coevolve.formats.messages import to_steps
from coevolve.formats.otlp.spans import Attributes, Event
from coevolve.formats.values import as_text
from coevolve.schema.errors import Invalid
from coevolve.schema.nesting import check_nesting
from coevolve.schema.trajectories import Step

MESSAGE_EVENTS = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
CHOICE_EVENT = "gen_ai.choice"
# GenAI, OpenInference, and GenAI before it had messages. Each is one structured value, or flattened by index.
PROMPTS = ("gen_ai.input.messages", "llm.input_messages", "gen_ai.prompt")
REPLIES = ("gen_ai.output.messages", "llm.output_messages", "gen_ai.completion")
_PART_TYPES = (
    *("text", "input_text", "output_text", "reasoning", "thinking", "image", "image_url", "blob"),
    *("tool_call", "tool_use", "tool_call_response", "tool_result"),
)
_LONGEST_KEY = 12


def take_prompt(attributes: Attributes, events: list[Event]) -> list[Step]:
    instructions = _steps({"content": parsed(attributes.pop("gen_ai.system_instructions", None))}, "system")
    prompt = _take(attributes, PROMPTS, "user") or _from_events(events[: _first_choice(events)])
    return prompt if not instructions or (prompt and prompt[0].role == "system") else instructions + prompt


def take_reply(attributes: Attributes, events: list[Event]) -> list[Step]:
    """What the model said, then any messages recorded after it, such as the results of its calls."""
    return _take(attributes, REPLIES, "assistant") or _from_events(events[_first_choice(events) :])


def take_tools(attributes: Attributes) -> list[Any]:
    """The definitions of the tools on offer, in the OpenAI shape."""
    tools = []
    for name in ("gen_ai.tool.definitions", "llm.tools", "llm.request.functions"):
        for entry in _records(_take_value(attributes, name)):
            tool = parsed(entry["tool"].get("json_schema")) if isinstance(entry.get("tool"), dict) else entry
            if isinstance(tool, dict) and "function" not in tool:
                tool = {"type": "function", "function": {k: parsed(v) for k, v in tool.items() if k != "type"}}
            tools.append(tool)
    return tools


def from_value(value: Any, role: str) -> list[Step]:
    """A call that records only its raw input or output: an OpenAI request or response, or else text."""
    body = parsed(value)
    listed = (body.get("messages") or body.get("choices")) if isinstance(body, dict) else None
    return [step for message in _records(listed) for step in _steps(message, role)] or _steps({"content": value}, role)


def parsed(value: Any) -> Any:
    """Attributes cannot hold structure in most SDKs, so they hold its JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            structure = msgspec.json.decode(value)
            check_nesting([[[[[structure]]]]], "An attribute")  # As deep as a step's metadata may put it.
        except msgspec.DecodeError, RecursionError, Invalid:
            return value
        return structure
    return value


def _take(attributes: Attributes, names: tuple[str, ...], role: str) -> list[Step]:
    # An instrumentation may write several conventions at once.
    found = [value for name in names if (value := _take_value(attributes, name))]
    messages = _records(found[0]) or [{"content": found[0]}] if found else []
    return [step for message in messages for step in _steps(message, role)]


def _take_value(attributes: Attributes, name: str) -> Any:
    if name in attributes:
        return parsed(attributes.pop(name))
    tree: dict[str, Any] = {}
    for key in [key for key in attributes if key.startswith(name) and key[len(name) + 1 :][:1].isdecimal()]:
        *path, last = key[len(name) + 1 :].split(".", _LONGEST_KEY)
        node = tree
        for part in path:
            if not isinstance(node.get(part), dict):
                node[part] = {}
            node = node[part]
        node[last] = attributes.pop(key)
    return tree


def _records(value: Any) -> list[dict[str, Any]]:
    """The objects in a list, or in what flattening made of one."""
    if isinstance(value, dict):
        indexed = all(key.isdecimal() for key in value)
        value = [value[key] for key in sorted(value, key=lambda key: (len(key), key))] if indexed else [value]
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _first_choice(events: list[Event]) -> int:
    return next((at for at, event in enumerate(events) if event.name == CHOICE_EVENT), len(events))


def _from_events(events: list[Event]) -> list[Step]:
    steps = []
    for event in events:
        if event.name in MESSAGE_EVENTS or event.name == CHOICE_EVENT:
            body = parsed(event.attributes.get("gen_ai.event.content"))
            message = body if isinstance(body, dict) else event.attributes
            steps += _steps(message, MESSAGE_EVENTS.get(event.name, "assistant"))
    return steps


def _steps(message: dict[str, Any], role: str) -> list[Step]:
    """Respell a message in OpenAI's shape, and read that."""
    inner = parsed(message.get("message"))
    message = inner if isinstance(inner, dict) else message if inner is None else {"content": inner}
    calls = [_unwrap(call, "tool_call") for call in _records(parsed(message.get("tool_calls")))]
    if name := message.get("function_call_name"):
        calls.append({"name": name, "arguments": message.get("function_call_arguments_json")})
    respelt = {
        "role": as_text(message.get("role")).strip()[:100] or role,
        "content": _content(message),
        "name": message.get("name"),
        "tool_call_id": message.get("tool_call_id") or message.get("id"),
        "tool_calls": calls,
    }
    return [s for s in to_steps([respelt]) if s.content or s.tool_calls or s.reasoning or s.images or s.tool_call_id]


def _content(message: dict[str, Any]) -> Any:
    content = message.get("content")
    if not (parts := _records(message.get("parts") or message.get("contents"))):
        # A tool's result may well be a JSON list, which is not a list of parts.
        parts = _records(listed) if isinstance(listed := parsed(content), list) else []
        if not parts or not all(part.get("type") in _PART_TYPES for part in parts):
            return as_text(content)
    return [_part(_unwrap(part, "message_content")) for part in parts]


def _part(part: dict[str, Any]) -> dict[str, Any]:
    text = part.get("text", part.get("content"))
    match part.get("type", "text"):
        case "text":
            return {"type": "text", "text": text}
        case "reasoning":
            return {"type": "reasoning", "reasoning": text}
        case "tool_call":
            return {**part, "type": "tool_use"}
        case "tool_call_response":
            output = as_text(part.get("response", part.get("result")))
            return {"type": "tool_result", "call_id": part.get("id"), "output": output}
        case "blob" if as_text(part.get("mime_type")).startswith("image/"):
            return {"type": "image", "data": text, "media_type": part["mime_type"]}
        case "image":
            return {**part, "image": _unwrap(part, "image", "image").get("url")}
    return part


def _unwrap(record: dict[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        if isinstance(record.get(key), dict):
            record = record[key]
    return record
