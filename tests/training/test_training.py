import asyncio
import itertools
import random
from collections import Counter

import pytest
import torch

from coevolve import training
from coevolve.agent.engine import Engine
from coevolve.agent.models import Sampling
from coevolve.formats.training_rows import Source, advantage_row, sft_rows
from coevolve.llm import local
from coevolve.rewards import options as methods
from coevolve.rewards.attempts import Attempt
from coevolve.rewards.selection import Pick
from coevolve.schema.trajectories import Step
from coevolve.sdk import SetupError
from coevolve.training.conversations import Conversation, Turn, batches, read_conversations
from coevolve.training.encoding import encode_conversation
from coevolve.training.options import Options
from coevolve.training.packing import PackedBatch
from tests.agent.scripted import FIND, SEND, ScriptedModel, attempt, with_processors
from tests.agent.tiny import save_tiny_model
from tests.training.datasets import make_chat, write_dataset, write_rows


@pytest.fixture(autouse=True)
def float32(monkeypatch):
    """So that every machine computes the same."""
    monkeypatch.setattr(local, "hardware", lambda: ("cpu", torch.float32))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


def exported(folder, method, attempts):
    options, pick = methods.Options(method=method), Pick(Attempt(0, 1, True))
    sources = [Source("t", "run", "key", None, None, each.steps) for each in attempts]
    dataset = write_rows(folder, (row for source in sources for row in sft_rows(source, pick, options)))
    return read_conversations(dataset, method, Options())


def dialogue(*texts):
    return Conversation([], [], make_chat(*texts), [Turn(index) for index in range(1, len(texts), 2)])


def test_a_success_is_imitated_as_the_model_saw_it_less_its_failed_calls(tmp_path):
    files, clean = with_processors("retrieve_examples"), ScriptedModel(FIND, SEND, "Done.")
    attempt(clean, files)
    attempts = [
        attempt(ScriptedModel('find_contact(name="Text")', FIND, SEND, "Done."), files),
        attempt(ScriptedModel("f(", "f(", FIND, SEND), files),
    ]
    assert [trajectory.reward for trajectory in attempts] == [1, 1]
    (conversation,) = exported(tmp_path, "rejection", attempts)
    assert conversation.messages == [*clean.requests[-1][0], {"role": "assistant", "content": "Done."}]


def test_cold_start_keeps_a_mistake_in_the_context_and_out_of_the_loss(tmp_path):
    model = ScriptedModel('find_contact(name="Text")', FIND, SEND, "Done.")
    (conversation,) = exported(tmp_path, "cold-start", [attempt(model, with_processors("retrieve_examples"))])
    assert conversation.messages[:-1] == model.requests[-1][0]
    assert [conversation.dialogue[turn.message]["content"] for turn in conversation.turns] == [FIND, SEND, "Done."]


def test_a_policy_method_trains_on_the_recorded_ids_even_where_turns_do_not_extend_each_other(tmp_path):
    steps = [
        Step(0, "user", "ask"),
        Step(1, "assistant", "one", prompt_token_ids=[1, 2], token_ids=[3], logprobs=[-0.5]),
        Step(2, "assistant", "two", prompt_token_ids=[9, 2], token_ids=[4, 5], logprobs=[-1.0, -2.0]),
    ]
    row = advantage_row(Source("t", "run", "key", None, None, steps), Pick(Attempt(0, 1, True), 0.7), None)
    (conversation,) = read_conversations(write_rows(tmp_path, [row]), "grpo", Options())
    samples = [
        (each.prompt, each.reply, each.sampled, each.advantage)
        for each in encode_conversation(None, conversation, imitating=False)
    ]
    assert samples == [([1, 2], [3], [-0.5], 0.7), ([9, 2], [4, 5], [-1.0, -2.0], 0.7)]


def test_groups_take_turns_and_a_batch_shares_its_examples():
    conversations = [
        Conversation([], make_chat(str(n), "x"), make_chat(str(n), "y"), [], "ab"[n == 0]) for n in range(6)
    ]
    drawn = list(itertools.islice(batches(conversations, 4, random.Random(0), imitating=True), 5))
    assert all(member.examples[0] == batch[0].dialogue[0] for batch in drawn for member in batch)
    counts = Counter(member.dialogue[0]["content"] for batch in drawn for member in batch)
    assert counts == {"0": 10, "1": 2, "2": 2, "3": 2, "4": 2, "5": 2}


def test_only_the_assistants_tokens_are_targets(tiny):
    tokenizer = local.load_tokenizer(tiny)
    samples = encode_conversation(tokenizer, dialogue("ask", "call", "result", "done"), imitating=True)
    assert [tokenizer.decode(sample.reply) for sample in samples] == ["call</s>", "done</s>"]


@pytest.mark.parametrize("method", methods.METHODS["advantages"])
def test_each_policy_method_favours_the_better_attempt(tiny, job, tmp_path, method):
    job.options, job.info.settings["method"] = {"epochs": 4, "learning_rate": 0.003}, method
    dataset = write_dataset(
        tmp_path, ("1", 1, make_chat("a", "yes")), ("1", -1, make_chat("a", "no")), ("2", 0, make_chat("b", "x"))
    )
    tokenizer = local.load_tokenizer(tiny)

    def likelihoods(checkpoint):
        model = local.load_model(checkpoint)
        encoded = [encode_conversation(tokenizer, dialogue("a", reply), imitating=True) for reply in ("yes", "no")]
        return [PackedBatch(model, samples).compute_logprobs().sum().item() for samples in encoded]

    before, after = likelihoods(tiny), likelihoods(training.train(dataset, tiny, tmp_path / "out"))
    assert after[0] - after[1] > before[0] - before[1] + 0.05


def test_a_diverged_training_saves_nothing_and_says_why(tiny, job, tmp_path):
    job.options, job.info.settings["method"] = {}, "mira"
    with pytest.raises(SetupError, match="diverged at step 1"):
        training.train(write_dataset(tmp_path, ("1", 1e200, make_chat("a", "yes"))), tiny, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_training_teaches_the_engine_a_reply_and_can_go_on_from_its_adapter(tiny, job, tmp_path):
    dataset = write_dataset(tmp_path, ("1", 1, make_chat("a", "yes")), ("2", 1, make_chat("b", "no")))
    job.options = {"epochs": 40, "batch_size": 2, "learning_rate": 0.01}
    first = training.train(dataset, tiny, tmp_path / "first")
    assert job.losses[-1] < job.losses[0] / 5
    assert job.done[-1] == (40, 40)
    job.options = {"max_steps": 1, "batch_size": 2}
    second = training.train(dataset, first, tmp_path / "second")
    assert job.losses[-1] < job.losses[0] / 5

    async def ask(engine):
        questions = [(checkpoint, make_chat(text)) for checkpoint in (first, tiny, second) for text in "ab"]
        return [reply.text for reply in await asyncio.gather(*(engine.reply(*q, Sampling(5)) for q in questions))]

    engine = Engine()
    texts = asyncio.run(ask(engine))
    engine.close()
    assert texts[:2] == texts[4:] == ["yes", "no"] != texts[2:4]


def test_only_the_last_layers_can_be_adapted(tiny, job, tmp_path):
    job.options = {"layers": 1}
    output = training.train(write_dataset(tmp_path, ("1", 1, make_chat("a", "yes"))), tiny, tmp_path / "out")
    names = [name for name, _ in local.load_model(output, trainable=True).named_parameters() if "lora" in name]
    assert names and all(".layers.1." in name for name in names)


@pytest.mark.parametrize(("options", "cause"), [({"epoch": 1}, "epoch"), ({}, "native tool calls")])
def test_a_hopeless_job_names_its_cause(job, tmp_path, options, cause):
    job.options, messages = options, make_chat("a", "")
    messages[1]["tool_calls"] = [{"function": {"name": "search"}}]
    with pytest.raises(SetupError, match=cause):
        training.train(write_dataset(tmp_path, ("1", 0, messages)), "unused", tmp_path)


def test_with_nothing_to_learn_the_checkpoint_is_handed_back(job, tmp_path, capsys):
    job.info.settings["method"] = "grpo"
    assert training.train(write_dataset(tmp_path, ("1", 0, make_chat("a", "b"))), "given", tmp_path) == "given"
    assert "an advantage other than 0" in capsys.readouterr().out
