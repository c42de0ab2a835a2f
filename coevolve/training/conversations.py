"""Turning a round's dataset into conversations, and those into batches."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from coevolve.rewards.options import METHODS
from coevolve.schema.errors import SetupError
from coevolve.schema.experiment import TrainMethod
from coevolve.training.options import Options

Message = dict[str, str]


class Turn(msgspec.Struct, frozen=True):
    """An assistant message to learn from."""

    message: int
    failed: bool = False
    advantage: float | None = None
    prompt_token_ids: list[int] = []
    token_ids: list[int] = []
    logprobs: list[float] = []


class _Message(msgspec.Struct):
    role: str
    content: str = ""
    reasoning_content: str = ""
    name: str = ""
    weight: int = 1
    tool_calls: list[Any] = []


class _Row(msgspec.Struct):
    task_id: str
    reward: float
    messages: list[_Message]
    turns: list[Turn]
    advantage: float = 0.0
    tags: list[str] = []


@dataclass(frozen=True)
class Conversation:
    system: list[Message]
    examples: list[Message]
    """Worked examples that the harness put ahead of the request."""
    dialogue: list[Message]
    turns: list[Turn]
    """Their `message` counts from the start of the dialogue."""
    group: str = ""

    @property
    def messages(self) -> list[Message]:
        return [*self.system, *self.examples, *self.dialogue]


def _conversation(row: _Row, method: TrainMethod, group: str) -> Conversation:
    """The chat as the model had it, with results as user turns. Rejection sampling also forgets failed calls."""
    conversation = Conversation([], [], [], [], group)
    turns = {turn.message: turn for turn in row.turns}
    forgetting = False
    for index, message in enumerate(row.messages):
        plain = {"role": "user" if message.role == "tool" else message.role, "content": message.content}
        if message.role == "assistant" and message.reasoning_content.strip():
            plain["reasoning_content"] = message.reasoning_content
        if message.role != "tool":
            forgetting = method == "rejection" and index in turns and turns[index].failed
        if message.name == "example":
            conversation.examples.append(plain)
        elif message.role in ("system", "developer"):
            conversation.system.extend([] if conversation.dialogue else [plain])
        elif not forgetting:
            if (turn := turns.get(index)) and message.weight:
                uses_token_ids = method not in METHODS["sft"] and bool(turn.token_ids)
                if message.tool_calls and not message.content and not uses_token_ids:
                    raise SetupError(
                        f"A turn of task {row.task_id} has native tool calls and no text. The built-in trainer learns "
                        'text, and would teach silence. Set tool_calls = "text" under [agent], or use your own trainer.'
                    )
                # A reply that was truncated while reasoning would, as text, teach an empty answer.
                if uses_token_ids or message.content or not message.reasoning_content:
                    advantage = row.advantage if turn.advantage is None else turn.advantage
                    position = len(conversation.dialogue)
                    conversation.turns.append(msgspec.structs.replace(turn, message=position, advantage=advantage))
            conversation.dialogue.append(plain)
    del conversation.dialogue[conversation.turns[-1].message + 1 if conversation.turns else 0 :]
    return conversation


def read_conversations(dataset: Path, method: TrainMethod, options: Options) -> list[Conversation]:
    with dataset.open("rb") as lines:
        rows = map(msgspec.json.Decoder(_Row).decode, lines)
        if method in METHODS["sft"]:
            conversations, wanted = _best_attempts(rows, method, options.balance), "a turn to imitate"
        else:
            everything = (_conversation(row, method, row.task_id) for row in rows)
            conversations = [each for each in everything if any(turn.advantage for turn in each.turns)]
            wanted = "an advantage other than 0, which takes attempts at one task that differ in reward"
    if conversations:
        print(f"Training by {method} on {len(conversations):,} rollouts.", flush=True)
    else:
        print(f"There is nothing to learn: no row of the dataset has {wanted}.", flush=True)
    return conversations


def _best_attempts(rows: Iterator[_Row], method: TrainMethod, balance: str | None) -> list[Conversation]:
    """One for each task, so that easy tasks do not crowd out the rest. Among equals, the shortest."""
    best: dict[str, tuple[tuple[float, int, int], Conversation]] = {}
    for row in rows:
        group = next((tag for tag in row.tags if tag.partition(":")[0] == balance), "")
        conversation = _conversation(row, method, group)
        if len(conversation.dialogue) < 2:
            continue
        # An attempt that was cut off never shows how to finish, so it is shorter only by accident.
        cut_off = row.messages[-1].role != "assistant"
        rank = (-row.reward, cut_off, sum(len(message["content"]) for message in conversation.dialogue))
        if row.task_id not in best or rank < best[row.task_id][0]:
            best[row.task_id] = rank, conversation
    return [best[task_id][1] for task_id in sorted(best)]


def batches(
    conversations: list[Conversation], size: int, rng: random.Random, *, imitating: bool
) -> Iterator[list[Conversation]]:
    """Endless batches. A policy method keeps a task's attempts together, since they share a prompt.

    When imitating, groups take turns, and a whole batch is shown its first member's examples. They are then computed
    once, and the model also meets examples of the wrong skill, which its successes would never teach it to overrule.
    """

    def shuffled_forever(items: list[Any]) -> Iterator[Any]:
        return itertools.chain.from_iterable(rng.sample(items, len(items)) for _ in itertools.count())

    groups: dict[str, list[Conversation]] = {}
    for conversation in conversations:
        groups.setdefault(conversation.group, []).append(conversation)
    order: Iterator[Conversation]
    if imitating:
        order = map(next, shuffled_forever([shuffled_forever(members) for members in groups.values()]))
    else:
        order = itertools.chain.from_iterable(shuffled_forever(list(groups.values())))
    while True:
        batch = list(itertools.islice(order, size))
        yield [replace(each, examples=batch[0].examples) for each in batch] if imitating else batch
