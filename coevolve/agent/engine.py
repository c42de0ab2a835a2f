"""Continuous batching for a local model: callers await replies while one thread advances them all a token at a time."""

import asyncio
import ctypes
import gc
import platform
import queue
import random
import threading
from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from coevolve.agent.forward import Placed, get_pool_layout, load_pooled, new_pool, next_logits
from coevolve.agent.models import Message, Sampling
from coevolve.agent.prefixes import PrefixTree
from coevolve.llm import ContextFull, Reply
from coevolve.llm.local import load_tokenizer, render_chat, tokenize_text
from coevolve.schema.hashing import content_hash

# A gate alternates between two checkpoints.
LOADED_CHECKPOINTS = 2
REMEMBERED_REPLIES = 20_000
NEW_TOKENS_PER_STEP = 512
TOP_K = 20


@dataclass
class _Request:
    checkpoint: str
    messages: list[Message]
    sampling: Sampling
    key: str
    future: Future[Reply] = field(default_factory=Future)
    prompt: list[int] = field(default_factory=list)
    output: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def reply(self, text: str) -> Reply:
        tokens = (self.prompt, self.output, self.logprobs) if self.logprobs else ([], [], [])
        return Reply(text, len(self.prompt), len(self.output), False, False, *tokens)


class Engine:
    """Serves checkpoints of one base model."""

    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._loaded: OrderedDict[str, tuple[Any, Any]] = OrderedDict()
        self._replies: OrderedDict[str, Reply] = OrderedDict()
        self._pool: Any = None
        self._tree = PrefixTree(0)
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._thread.start()

    async def reply(self, checkpoint: str, messages: list[Message], sampling: Sampling) -> Reply:
        key = content_hash([checkpoint, messages, sampling])
        # Two harnesses often send the same prompt, for instance when they differ in a processor that did not fire.
        if (known := self._replies.get(key)) is not None:
            return known
        request = _Request(checkpoint, list(messages), sampling, key)
        self._inbox.put(request)
        reply = await asyncio.wrap_future(request.future)
        if not sampling.temperature:
            self._replies[key] = reply
        if len(self._replies) > REMEMBERED_REPLIES:
            self._replies.popitem(last=False)
        return reply

    def close(self) -> None:
        """Stop the thread: torch aborts a process that exits in the middle of a forward pass."""
        self._inbox.put(None)
        self._thread.join()

    def _serve(self) -> None:
        active: list[_Request] = []
        while True:
            while not active or not self._inbox.empty():
                if (request := self._inbox.get()) is None:
                    return
                if request.future.set_running_or_notify_cancel():
                    active.append(request)
            batch = [request for request in active if request.checkpoint == active[0].checkpoint]
            try:
                self._step(batch)
            except Exception as error:  # noqa: BLE001 - raised again in every caller that it concerns
                self._tree = PrefixTree(self._tree.capacity)  # The failed pass left slots unfilled.
                for request in batch:
                    if not request.future.done():
                        request.future.set_exception(error)
            active = [request for request in active if not request.future.done()]

    def _load(self, checkpoint: str) -> tuple[Any, Any]:
        if checkpoint not in self._loaded:
            if len(self._loaded) == LOADED_CHECKPOINTS:
                self._loaded.popitem(last=False)
            _release_memory()
            tokenizer, model = load_tokenizer(checkpoint), load_pooled(checkpoint)
            self._loaded[checkpoint] = model, tokenizer
            _release_memory()
            print(f"Model ready: {checkpoint} on {model.device} in {model.dtype}", flush=True)
        self._loaded.move_to_end(checkpoint)
        return self._loaded[checkpoint]

    def _prepare_pool(self, model: Any) -> None:
        """Replace the pool if `model` cannot use it, as when a float32 fine-tune follows its bfloat16 base model."""
        layout = get_pool_layout(model)
        if self._pool is None or (self._pool.shape, self._pool.dtype) != (layout, model.dtype):
            self._pool, self._tree = new_pool(model), PrefixTree(layout[1])

    def _step(self, requests: list[_Request]) -> None:
        model, tokenizer = self._load(requests[0].checkpoint)
        self._prepare_pool(model)
        batch = self._admit(requests, tokenizer)
        if not batch:
            return
        logits = next_logits(model, self._pool, [placed for _, placed in batch])
        for (request, _), row in zip(batch, logits, strict=True):
            token = _choose(row, request.sampling, len(request.output))
            request.output.append(token)
            if request.sampling.temperature:
                request.logprobs.append(float(row[token] - row.logsumexp(0)))
            if token == tokenizer.eos_token_id or len(request.output) == request.sampling.max_tokens:
                request.future.set_result(request.reply(tokenizer.decode(request.output, skip_special_tokens=True)))

    def _admit(self, requests: list[_Request], tokenizer: Any) -> list[tuple[_Request, Placed]]:
        """The oldest requests that fit in this step; the others wait."""
        self._tree.tick()
        batch = []
        new_tokens = 0
        for request in requests:
            if not request.prompt:
                text = render_chat(tokenizer, request.messages, add_generation_prompt=True)
                request.prompt = tokenize_text(tokenizer, text)
            if (needed := len(request.prompt) + request.sampling.max_tokens) > self._tree.capacity:
                message = f"The prompt and reply need {needed:,} tokens, and the cache holds {self._tree.capacity:,}."
                request.future.set_exception(ContextFull(message))
                continue
            tokens = request.prompt + request.output
            if new_tokens >= NEW_TOKENS_PER_STEP or not (found := self._tree.place(request.checkpoint, tokens)):
                break
            batch.append((request, Placed(tokens, *found)))
            new_tokens += len(tokens) - found[1]
        return batch


def _release_memory() -> None:
    """glibc keeps freed weights for itself: 1 GB after three loads of a 135M model."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _choose(logits: Any, sampling: Sampling, position: int) -> int:
    if sampling.temperature == 0:
        return int(logits.numpy().argmax())
    values, tokens = logits.topk(TOP_K)
    weights = (values / sampling.temperature).softmax(0).tolist()
    # Seeded by request and position, so that a sample does not depend on what else is in the batch.
    return int(random.Random(f"{sampling.seed}/{position}").choices(tokens.tolist(), weights)[0])
