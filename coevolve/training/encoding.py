"""Encoding a conversation's assistant turns as prompt and reply tokens, through the model's chat template."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from coevolve.llm.local import render_chat, tokenize_text
from coevolve.training.conversations import Conversation, Message, Turn

# Chat templates read reasoning from different keys: Qwen and GLM, gpt-oss and LFM2.5, and Gemma 4, in this order.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Template variables that select thinking mode, where a model has two modes.
THINKING_VARIABLES = ("enable_thinking", "thinking")
THINK_TAGS = ("<think>\n", "\n</think>\n\n")
GEMMA_THINK_TAGS = ("<|channel>thought\n", "\n<channel|>")
# A private-use character, rendered in place of a turn's content to find where the template puts it.
CONTENT_SENTINEL = "\U000f0000"


@dataclass
class Sample:
    """One turn, in the context that it was written in."""

    prompt: list[int]
    reply: list[int]
    advantage: float = 0.0
    sampled: list[float] = field(default_factory=list)


def encode_conversation(tokenizer: Any, conversation: Conversation, *, imitating: bool) -> list[Sample]:
    """A policy method keeps the recorded token ids. Imitation learns the text, worked examples included."""
    messages = conversation.messages
    offset = len(messages) - len(conversation.dialogue)
    turns = {offset + turn.message: turn for turn in conversation.turns}
    if imitating:
        turns = {index: Turn(index) for index in range(offset) if messages[index]["role"] == "assistant"} | turns
    samples = []
    for index, turn in turns.items():
        if not imitating and turn.prompt_token_ids and turn.token_ids:
            sampled = turn.logprobs if len(turn.logprobs) == len(turn.token_ids) else []
            samples.append(Sample(turn.prompt_token_ids, turn.token_ids, turn.advantage or 0.0, sampled))
        elif index:
            prompt, reply = _encode_turn(tokenizer, messages[:index], messages[index])
            samples.append(Sample(prompt, reply, turn.advantage or 0.0))
    return samples


def _encode_turn(tokenizer: Any, context: list[Message], turn: Message) -> tuple[list[int], list[int]]:
    """The prompt's tokens, and the reply's up to and including the end-of-sequence token."""
    prompt_text, full_text = _render_turn(tokenizer, context, turn)
    tokens = tokenize_text(tokenizer, full_text)
    # A token that spans the boundary belongs to the reply.
    start = _count_common_prefix(tokens, tokenize_text(tokenizer, prompt_text))
    reply = tokens[start:]
    if tokenizer.eos_token_id in reply:
        reply = reply[: reply.index(tokenizer.eos_token_id) + 1]
    return tokens[:start], reply


def _render_turn(tokenizer: Any, context: list[Message], turn: Message) -> tuple[str, str]:
    """The text that is context for `turn`, and the whole text including `turn`.

    Earlier turns are rendered without their reasoning, which the built-in agent does not send back to the model.
    """
    history = [{"role": message["role"], "content": message["content"]} for message in context]
    reasoning = turn.get("reasoning_content", "")
    variables = dict.fromkeys(THINKING_VARIABLES, True) if reasoning else {}

    def render_reply(content: str, **fields: str) -> str:
        return render_chat(tokenizer, [*history, {"role": "assistant", "content": content, **fields}], **variables)

    plain_text = render_reply(turn["content"])
    content_start = _count_common_prefix(plain_text, render_reply(CONTENT_SENTINEL))
    if not reasoning:
        # The empty think block that a template may add stays in the context: as a target it would teach not to think.
        return plain_text[:content_start], plain_text

    generation_prompt = render_chat(tokenizer, history, add_generation_prompt=True, **variables)
    full_text = render_reply(turn["content"], **dict.fromkeys(REASONING_KEYS, reasoning))
    if full_text != plain_text:
        return generation_prompt, full_text
    # The template omits reasoning, as DeepSeek-R1's does, so it is written as the model would have generated it.
    opening, closing = GEMMA_THINK_TAGS if "<channel|>" in tokenizer.get_chat_template() else THINK_TAGS
    if generation_prompt.rstrip().endswith(opening.rstrip()):
        opening = ""
    return generation_prompt, f"{generation_prompt}{opening}{reasoning.strip()}{closing}{plain_text[content_start:]}"


def _count_common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    mismatches = (index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(mismatches, min(len(first), len(second)))
