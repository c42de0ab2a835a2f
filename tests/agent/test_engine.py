import asyncio
import random

import pytest
import torch

from coevolve.agent import engine as engine_module
from coevolve.agent import forward
from coevolve.agent.engine import Engine
from coevolve.agent.models import Sampling
from coevolve.agent.prefixes import PrefixTree
from coevolve.llm import ContextFull, local
from coevolve.schema.errors import SetupError
from tests.agent.scripted import ROWS, attempt, task_of, with_processors
from tests.agent.tiny import save_tiny_model


@pytest.fixture(autouse=True)
def float32(monkeypatch):
    """Exact agreement is a property of float32; bfloat16 rounds differently in every batch."""
    monkeypatch.setattr(local, "hardware", lambda: ("cpu", torch.float32))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def engine():
    engine = Engine()
    yield engine
    engine.close()


def chat(text):
    return [{"role": "system", "content": "A shared prefix."}, {"role": "user", "content": text}]


def replies(engine, requests):
    async def ask():
        return await asyncio.gather(*(engine.reply(*request) for request in requests), return_exceptions=True)

    return asyncio.run(ask())


def stock_reply(model, tokenizer, messages, max_tokens):
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, max_new_tokens=max_tokens)
    return tokenizer.decode(output[0, prompt.shape[1] :], skip_special_tokens=True)


def test_a_slot_that_is_reported_as_held_holds_that_prefix():
    rng, tree, contents, hits = random.Random(0), PrefixTree(40), {}, 0
    for _ in range(500):
        tree.tick()
        batch = {}
        for _ in range(rng.randint(1, 6)):
            root, tokens = rng.choice("ab"), rng.choices(range(2), k=rng.randint(1, 12))
            if (found := tree.place(root, tokens)) is None:
                assert batch
                continue
            for depth, slot in enumerate(found[0]):
                prefix = (root, tokens[: depth + 1])
                assert depth >= found[1] or contents[slot] == prefix
                assert batch.setdefault(slot, prefix) == prefix
                contents[slot] = prefix
            hits += found[1]
    assert hits > 1_000


@pytest.mark.parametrize("architecture", local.FULL_ATTENTION_ARCHITECTURES)
def test_logits_agree_with_transformers(tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(forward, "GROUP_SLOTS", 12)
    checkpoint = save_tiny_model(tmp_path, architecture)
    stock, model = local.load_model(checkpoint), forward.load_pooled(checkpoint)
    pool, tree, rng = forward.new_pool(model), PrefixTree(100), random.Random(0)
    for _ in range(6):
        tree.tick()
        sequences = [rng.choices([5, 6], k=rng.randint(1, 12)) for _ in range(7)]
        batch = [forward.Placed(tokens, *tree.place("", tokens)) for tokens in [*sequences, sequences[0]]]
        expected = torch.stack([stock(torch.tensor([placed.tokens])).logits[0, -1] for placed in batch])
        torch.testing.assert_close(forward.next_logits(model, pool, batch), expected, atol=1e-3, rtol=1e-3)


def test_greedy_replies_agree_with_transformers_when_the_cache_overflows(engine, tiny, monkeypatch):
    monkeypatch.setattr(forward, "POOL_BYTES", 0)
    monkeypatch.setattr(forward, "MIN_SLOTS", 150)
    chats = [chat(f"request {number} " * (1 + number % 3)) for number in range(12)]
    *answers, too_long = replies(engine, [(tiny, messages, Sampling(6)) for messages in [*chats, chat("x" * 200)]])
    stock, tokenizer = local.load_model(tiny), local.load_tokenizer(tiny)
    assert [reply.text for reply in answers] == [stock_reply(stock, tokenizer, messages, 6) for messages in chats]
    assert isinstance(too_long, ContextFull)


def test_a_sample_depends_on_its_seed_and_not_on_the_batch(engine, tiny):
    requests = [(tiny, chat("hi"), Sampling(8, 1.0, seed)) for seed in range(6)]
    together = replies(engine, requests)
    fresh = Engine()
    (alone,) = replies(fresh, requests[3:4])
    assert alone.token_ids == together[3].token_ids
    assert alone.logprobs == pytest.approx(together[3].logprobs, abs=0.1)
    fresh.close()
    assert len({reply.text for reply in together}) > 3


def test_nothing_is_computed_twice(engine, tiny, monkeypatch):
    computed = []

    def counting(model, pool, batch):
        computed.extend(len(placed.tokens) - placed.held for placed in batch)
        return forward.next_logits(model, pool, batch)

    monkeypatch.setattr(engine_module, "next_logits", counting)
    first, _, _ = (replies(engine, [(tiny, chat(text), Sampling(1))])[0] for text in "aab")
    assert computed == [first.tokens_in, len("b") + 2 + len("assistant\n")]


def test_a_bad_checkpoint_fails_only_its_own_requests(engine, tiny, tmp_path):
    other = save_tiny_model(tmp_path / "gemma", "gemma")
    missing, unsupported, sound = replies(engine, [(c, chat("hi"), Sampling(2)) for c in (str(tmp_path), other, tiny)])
    assert isinstance(missing, SetupError) and str(tmp_path) in str(missing)
    assert isinstance(unsupported, SetupError) and "base_url" in str(unsupported)
    assert sound.tokens_out == 2


def test_the_real_model_sets_an_alarm_when_shown_examples(engine):
    task = task_of(next(row for row in ROWS if row["id"] == "alarm_set-train-01"))
    checkpoint = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert attempt(engine, with_processors("retrieve_examples"), task, checkpoint=checkpoint).reward == 1
