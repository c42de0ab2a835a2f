"""Fitting a LoRA adapter."""

import math
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from coevolve.llm.local import fuse_adapter_addition, get_decoder_name, load_model, load_tokenizer, peft, torch
from coevolve.rewards import losses
from coevolve.rewards.options import METHODS
from coevolve.schema.errors import SetupError
from coevolve.schema.experiment import TrainMethod
from coevolve.training.conversations import Conversation, batches
from coevolve.training.encoding import Sample, encode_conversation
from coevolve.training.options import Options
from coevolve.training.packing import PackedBatch

WARM_UP_STEPS = 3
Batch = list[list[Sample]]


@dataclass(frozen=True)
class Progress:
    number: int
    total: int
    metrics: dict[str, float]


def _with_adapter(model: Any, options: Options) -> Any:
    """Add an adapter to the linear layers of the text decoder's last `options.layers` blocks."""
    layer_count = model.config.get_text_config().num_hidden_layers
    adapted_indexes = range(layer_count)[-(options.layers or layer_count) :]
    adapted_prefix = rf"{re.escape(get_decoder_name(model))}\.\w+\.({'|'.join(map(str, adapted_indexes))})\."
    config = peft.LoraConfig(
        r=options.rank,
        lora_alpha=2 * options.rank,
        target_modules="all-linear",
        exclude_modules=f"(?!{adapted_prefix}).*",
    )
    adapted = peft.get_peft_model(model, config)
    fuse_adapter_addition(adapted)
    return adapted


def _flat(batch: Batch) -> list[Sample]:
    return [sample for rollout in batch for sample in rollout]


def _by_sample(logprobs: Any, samples: Sequence[Sample]) -> Iterator[list[float]]:
    return (part.tolist() for part in logprobs.split([len(sample.reply) for sample in samples]))


def _plan(
    conversations: list[Conversation],
    model: Any,
    tokenizer: Any,
    options: Options,
    rng: random.Random,
    *,
    imitating: bool,
) -> list[Batch]:
    steps = math.ceil(options.epochs * len(conversations) / options.batch_size)
    order = batches(conversations, options.batch_size, rng, imitating=imitating)
    planned: list[Batch] = []
    tokens = 0
    for drawn in islice(order, min(steps, options.max_steps or steps)):
        batch = [samples for each in drawn if (samples := encode_conversation(tokenizer, each, imitating=imitating))]
        if imitating:
            # The examples that the batch shares count once.
            batch = [list({(*sample.prompt, *sample.reply): sample for sample in _flat(batch)}.values())]
        tokens += PackedBatch(model, _flat(batch)).token_count
        if planned and tokens > (options.max_tokens or tokens):
            break
        planned.append(batch)
    return planned


def _score_unrecorded(model: Any, planned: list[Batch]) -> None:
    """Without recorded log-probabilities, the checkpoint being trained stands in for the one that sampled."""
    for batch in planned:
        if missing := [sample for sample in _flat(batch) if not sample.sampled]:
            with torch.no_grad():
                logprobs = PackedBatch(model, missing).compute_logprobs()
            for sample, values in zip(missing, _by_sample(logprobs, missing), strict=True):
                sample.sampled = values


def _backward(model: Any, batch: Batch, objective: losses.Objective) -> dict[str, float]:
    samples = _flat(batch)
    packed = PackedBatch(model, samples)
    initial: Iterator[list[float]] = iter(())
    if objective.kl:
        with torch.no_grad(), model.disable_adapter():
            initial = _by_sample(packed.compute_logprobs(), samples)
    logprobs = packed.compute_logprobs()
    now = _by_sample(logprobs, samples)
    scored = [
        [losses.Turn(next(now), sample.sampled, sample.advantage, next(initial, ())) for sample in rollout]
        for rollout in batch
    ]
    loss = losses.loss(scored, objective)
    logprobs.backward(torch.tensor(loss.gradient, dtype=torch.float64).to(logprobs))
    metrics = {"loss": loss.value, "tokens": packed.token_count}
    return metrics | {"kl": losses.divergence(scored).value} if objective.kl else metrics


def fit(
    conversations: list[Conversation],
    checkpoint: str,
    output: Path,
    method: TrainMethod,
    options: Options,
    *,
    seed: str,
) -> Iterator[Progress]:
    """Train a new adapter, or go on with the checkpoint's own, and save it once the last step has been taken."""
    rng = random.Random(seed)
    torch.manual_seed(rng.getrandbits(63))
    tokenizer, model = load_tokenizer(checkpoint), load_model(checkpoint, trainable=True)
    continued, imitating = isinstance(model, peft.PeftModel), method in METHODS["sft"]
    model = model if continued else _with_adapter(model, options)
    # Dropout would make a token's probability differ from the one that it was sampled with.
    model.train(imitating)
    planned = _plan(conversations, model, tokenizer, options, rng, imitating=imitating)
    if not imitating:
        _score_unrecorded(model, planned)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, weight_decay=0.0, fused=True)
    peak, total = options.peak_rate(method, continued=continued), len(planned)
    for number, batch in enumerate(planned, start=1):
        rate = optimizer.param_groups[0]["lr"] = peak * min(number / WARM_UP_STEPS, 1) * (1 - (number - 1) / total)
        metrics = _backward(model, batch, options.objective(method))
        norm = torch.nn.utils.clip_grad_norm_(weights, 1.0).item()
        yield Progress(number, total, metrics | {"learning_rate": rate, "grad_norm": norm})
        if not math.isfinite(metrics["loss"] + norm):
            raise SetupError(
                f"Training diverged at step {number}: the loss is {metrics['loss']:g} and the gradient's norm "
                f"{norm:g}. Nothing was saved. Lower learning_rate under [train.options]."
            )
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(output, save_embedding_layers=False)
