"""Measures how far the rollout engine reproduces the trainer's change in log-probabilities after GRPO steps."""

import asyncio
from typing import NamedTuple
from unittest import mock

import peft
import torch

from coevolve.agent import forward
from coevolve.agent.engine import Engine
from coevolve.agent.models import Sampling
from coevolve.agent.prefixes import PrefixTree
from coevolve.llm import local
from coevolve.training import lora
from coevolve.training.conversations import Conversation, Turn
from coevolve.training.encoding import Sample
from coevolve.training.options import Options
from coevolve.training.packing import PackedBatch

SAMPLES_PER_PASS = 8


class Parity(NamedTuple):
    """The first three are root mean squares over the sampled tokens, in nats."""

    trainer_change: float
    mismatch: float
    """Between the engine's change and the trainer's."""
    rounding_noise: float
    """Between the engine and the trainer before training, when they hold the same weights."""
    trainer_share: float
    """The slope of the trainer's change on the change that the same adapter makes in float32, which has no noise."""
    engine_share: float
    """The same slope for the engine's change."""
    dtype: torch.dtype


def sample_replies(requests):
    """Each request is a checkpoint, messages and a `Sampling`."""

    async def gather_replies():
        return await asyncio.gather(*(engine.reply(*request) for request in requests))

    engine = Engine()
    try:
        return asyncio.run(gather_replies())
    finally:
        engine.close()


def split_into_passes(samples):
    return [samples[start : start + SAMPLES_PER_PASS] for start in range(0, len(samples), SAMPLES_PER_PASS)]


def compute_engine_logprobs(checkpoint, samples):
    model = forward.load_pooled(checkpoint)
    pool, parts = forward.new_pool(model), []
    for group in split_into_passes(samples):
        tree = PrefixTree(pool.shape[1])
        contexts = [sample.prompt + sample.reply[:index] for sample in group for index in range(len(sample.reply))]
        batch = [forward.Placed(tokens, *tree.place("", tokens)) for tokens in contexts]
        labels = torch.tensor([token for sample in group for token in sample.reply])
        parts.append(forward.next_logits(model, pool, batch).log_softmax(-1).gather(1, labels[:, None])[:, 0])
    return torch.cat(parts)


@torch.no_grad()
def compute_trainer_logprobs(model, samples):
    return torch.cat([PackedBatch(model, group).compute_logprobs().cpu() for group in split_into_passes(samples)])


def compute_float32_logprobs(checkpoint, samples):
    with mock.patch.object(local, "hardware", return_value=(local.hardware()[0], torch.float32)):
        return compute_trainer_logprobs(local.load_model(checkpoint), samples)


def train_by_grpo(checkpoint, output, replies, options):
    """Train with alternating advantages. Returns the model that the trainer holds in memory afterwards."""
    turns = [
        Turn(1, False, (-1.0) ** index, reply.prompt_token_ids, reply.token_ids, reply.logprobs)
        for index, reply in enumerate(replies)
    ]
    dialogue = [{"role": "user", "content": ""}, {"role": "assistant", "content": ""}]
    conversations = [Conversation([], [], dialogue, [turn], group=str(index)) for index, turn in enumerate(turns)]
    save_adapter = peft.PeftModel.save_pretrained
    with mock.patch.object(peft.PeftModel, "save_pretrained", autospec=True, side_effect=save_adapter) as save:
        list(lora.fit(conversations, checkpoint, output, "grpo", options, seed="0"))
    return save.call_args.args[0]


def measure_parity(checkpoint, output, chats, options: Options, reply_tokens=16):
    """Sample one reply to each of `chats`, train on them, and score them before and after, in both implementations."""
    replies = sample_replies([(checkpoint, chat, Sampling(reply_tokens, 1.0, seed)) for seed, chat in enumerate(chats)])
    samples = [Sample(reply.prompt_token_ids, reply.token_ids) for reply in replies]
    trainer_before = compute_trainer_logprobs(local.load_model(checkpoint), samples)
    engine_before = compute_engine_logprobs(checkpoint, samples)
    trained = train_by_grpo(checkpoint, output, replies, options)
    trainer_change = compute_trainer_logprobs(trained, samples) - trainer_before
    engine_change = compute_engine_logprobs(str(output), samples) - engine_before
    differences = (trainer_change, engine_change - trainer_change, engine_before - trainer_before)
    root_mean_squares = [values.square().mean().sqrt().item() for values in differences]
    exact_change = compute_float32_logprobs(str(output), samples) - compute_float32_logprobs(checkpoint, samples)
    slopes = [float(change @ exact_change / exact_change.square().sum()) for change in (trainer_change, engine_change)]
    return Parity(*root_mean_squares, *slopes, trained.dtype)
