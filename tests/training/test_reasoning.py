"""Reasoning as a training target, under the chat templates of real models that TRL ships."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from coevolve.formats.training_rows import Source, sft_rows
from coevolve.llm import local
from coevolve.rewards import options as methods
from coevolve.rewards.attempts import Attempt
from coevolve.rewards.selection import Pick
from coevolve.schema.trajectories import Step
from coevolve.training.conversations import read_conversations
from coevolve.training.encoding import encode_conversation
from coevolve.training.options import Options
from tests.agent.tiny import save_tiny_model
from tests.training.datasets import write_rows

TEMPLATE_DIRECTORY = Path(find_spec("trl").origin).with_name("chat_templates")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


def read_exported_conversation(directory, steps):
    source, pick = Source("task", "run", "key", None, None, steps), Pick(Attempt(0, 1, True))
    dataset = write_rows(directory, sft_rows(source, pick, methods.Options(method="rejection")))
    (conversation,) = read_conversations(dataset, "rejection", Options())
    return conversation


def encode_last_turn(checkpoint, directory, template, reasoning):
    """The decoded prompt and reply of the last turn of an exported trajectory."""
    steps = [
        Step(0, "user", "Question"),
        Step(1, "assistant", "look()", reasoning="Earlier"),
        Step(2, "tool", "Result"),
        Step(3, "assistant", "Answer", reasoning=reasoning),
    ]
    conversation = read_exported_conversation(directory, steps)
    tokenizer = local.load_tokenizer(checkpoint)
    tokenizer.chat_template = (TEMPLATE_DIRECTORY / f"{template}.jinja").read_text()
    sample = encode_conversation(tokenizer, conversation, imitating=True)[-1]
    return tokenizer.decode(sample.prompt), tokenizer.decode(sample.reply)


@pytest.mark.parametrize(
    ("template", "expected_prompt_end", "expected_reply_start"),
    [
        ("qwen3", "assistant\n", "<think>\nBecause\n</think>\n\nAnswer<|im_end|>"),
        ("qwen3_5_think", "assistant\n<think>\n", "Because\n</think>\n\nAnswer<|im_end|>"),
        ("gptoss", "assistant", "<|channel|>analysis<|message|>Because<|end|>"),
        ("gemma4_v5", "model\n", "<|channel>thought\nBecause\n<channel|>Answer"),
        ("lfm2_2_5_v4", "Result<|im_end|>\n<|im_start|>assistant\n", "<think>Because</think>Answer"),
        ("deepseek_r1_distill", "<think>\n", "Because\n</think>\n\nAnswer"),
        ("deepseekv3_v5", "<think>", "Because\n</think>\n\nAnswer"),
        ("qwen2_5", "assistant\n", "<think>\nBecause\n</think>\n\nAnswer"),
        ("gemma4", "model\n", "<|channel>thought\nBecause\n<channel|>Answer"),
        ("glm5_3", "<think>", "Because</think>Answer"),
    ],
)
def test_reply_holds_reasoning_in_the_models_format(
    checkpoint, tmp_path, template, expected_prompt_end, expected_reply_start
):
    prompt, reply = encode_last_turn(checkpoint, tmp_path, template, "Because")
    assert prompt.endswith(expected_prompt_end) and "Earlier" not in prompt
    assert reply.startswith(expected_reply_start)


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])
def test_empty_think_block_is_context_and_not_a_target(checkpoint, tmp_path, template):
    prompt, reply = encode_last_turn(checkpoint, tmp_path, template, "")
    assert prompt.endswith("<think>\n\n</think>\n\n")
    assert reply.startswith("Answer<|im_end|>")


def test_reply_truncated_while_reasoning_is_not_a_target(tmp_path):
    steps = [
        Step(0, "user", "Question"),
        Step(1, "assistant", reasoning="Truncated"),
        Step(2, "user", "Try again"),
        Step(3, "assistant", "Answer"),
    ]
    assert [turn.message for turn in read_exported_conversation(tmp_path, steps).turns] == [3]
