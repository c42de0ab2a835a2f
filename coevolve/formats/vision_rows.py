"""Training rows in TRL's vision layout: an `images` column, and one placeholder in the messages for each image."""

from collections.abc import Sequence

from coevolve.formats.chat import Message
from coevolve.formats.training_rows import Row


def convert_to_vision_row(row: Row) -> Row:
    """Return a copy of `row` whose `images` column holds the images of `messages` or `prompt`, in order.

    TRL accepts no placeholder in `completion`, `chosen` or `rejected`, so images there stay on their message.
    """
    column = "messages" if "messages" in row else "prompt"
    messages, new_indexes = _move_images_to_user_messages(row[column])
    inserted_count = len(messages) - len(row[column])

    def remap_index(index: int) -> int:
        return new_indexes[index] if index < len(new_indexes) else index + inserted_count

    vision_row = {**row, "images": [image for message in messages for image in message.get("images", ())]}
    vision_row[column] = [_convert_message(message) for message in messages]
    for name in row.keys() & {"completion", "chosen", "rejected"}:
        vision_row[name] = [_convert_role(message) for message in row[name]]
    for name in row.keys() & {"turns", "rejected_turns"}:
        vision_row[name] = [{**turn, "message": remap_index(turn["message"])} for turn in row[name]]
    return vision_row


def _move_images_to_user_messages(messages: Sequence[Message]) -> tuple[list[Message], list[int]]:
    """Return copies of `messages` in which only user messages have `images`, and the new index of each message.

    TRL fills no placeholder in a tool message, and templates reject or skip images in system and assistant messages.
    Their images move to the next user message, which is inserted if an assistant message or the end comes first.
    """
    result: list[Message] = []
    new_indexes: list[int] = []
    pending_images: list[str] = []
    for message in map(dict, messages):
        if message["role"] == "assistant" and pending_images:
            result.append({"role": "user", "content": "", "images": pending_images})
            pending_images = []
        pending_images += message.pop("images", ())
        if message["role"] == "user":
            message["images"], pending_images = pending_images, []
        new_indexes.append(len(result))
        result.append(message)
    if pending_images:
        result.append({"role": "user", "content": "", "images": pending_images})
    return result, new_indexes


def _convert_message(message: Message) -> Message:
    """Replace the `content` and `images` of `message` with content parts.

    Messages without images are converted too: TRL puts every image in the first user message that has string content.
    """
    converted = _convert_role(message)
    placeholders = [{"type": "image"} for _ in converted.pop("images", ())]
    text_parts = [{"type": "text", "text": message["content"]}] if message["content"] or not placeholders else []
    return converted | {"content": text_parts + placeholders}


def _convert_role(message: Message) -> Message:
    """Return a copy of `message` with role `system` in place of `developer`, which TRL's vision collators reject."""
    return {**message, "role": "system" if message["role"] == "developer" else message["role"]}
