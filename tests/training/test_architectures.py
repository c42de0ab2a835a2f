"""The trainer against a plain forward pass, on a tiny random model of each kind of architecture."""

import random
from pathlib import Path

import peft
import pytest
import safetensors
import torch
import transformers

from coevolve import training
from coevolve.llm import local
from coevolve.training.encoding import Sample
from coevolve.training.packing import PackedBatch
from tests.agent.tiny import save_tiny_model
from tests.training.datasets import make_chat, write_dataset

# The window is shorter than every sample, so a mask that loses it changes the result.
WINDOW = {"sliding_window": 4}
SLIDING = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GEMMA4 = {
    **WINDOW,
    "num_hidden_layers": 4,
    "layer_types": SLIDING["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": 128,
    "hidden_size_per_layer_input": 8,
    "global_head_dim": 16,
}
VISION = {"hidden_size": 16, "intermediate_size": 16}
QWEN_VISION = {"vision_config": {**VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 64}}
GEMMA_VISION = {"vision_config": {**VISION, "num_hidden_layers": 1, "num_attention_heads": 2}}
LONG_ROPE = {"rope_type": "longrope", "factor": 8.0, "short_factor": [1.0] * 8, "long_factor": [8.0] * 8}
MODELS = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen2-sliding": ("qwen2", {**SLIDING, "use_sliding_window": True}),
    "llama-dynamic-rope": (
        "llama",
        {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    ),
    "phi3-longrope": (
        "phi3",
        {"pad_token_id": 0, "original_max_position_embeddings": 16, "rope_parameters": LONG_ROPE},
    ),
    "gpt-oss": ("gpt_oss", {**SLIDING, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "gemma2": ("gemma2", SLIDING),
    "gemma3-text": ("gemma3_text", SLIDING),
    "gemma3": ("gemma3", {**SLIDING, "composite": GEMMA_VISION}),
    "gemma4-text": ("gemma4_text", GEMMA4),
    "gemma4": ("gemma4", {**GEMMA4, "composite": GEMMA_VISION}),
    "mistral": ("mistral", WINDOW),
    "olmo3": ("olmo3", SLIDING),
    "qwen3.5-text": ("qwen3_5_text", LINEAR),
    "qwen3.5": ("qwen3_5", {**LINEAR, "composite": QWEN_VISION}),
    "qwen3-next": ("qwen3_next", {**LINEAR, **EXPERTS, "shared_expert_intermediate_size": 16}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
}


@pytest.fixture(autouse=True)
def use_float32(monkeypatch):
    monkeypatch.setattr(local, "hardware", lambda: ("cpu", torch.float32))


def save_model(directory, name, **overrides):
    architecture, fields = MODELS[name]
    return save_tiny_model(directory, architecture, **fields | overrides)


def make_samples():
    """Three rollouts of two turns. All share a prefix, and each second turn extends the first."""
    rng = random.Random(0)

    def draw_tokens(count):
        return rng.choices(range(2, 100), k=count)

    shared_prefix, samples = draw_tokens(6), []
    for request_length in (1, 3, 5):
        first = Sample(shared_prefix + draw_tokens(request_length), draw_tokens(3))
        samples += [first, Sample(first.prompt + first.reply + draw_tokens(4), draw_tokens(5))]
    return samples


def compute_plain_logprobs(model, samples):
    """One forward pass for each sample, with the model's own masks and defaults."""
    parts = []
    for sample in samples:
        logprobs = model(torch.tensor([sample.prompt + sample.reply[:-1]])).logits[0].log_softmax(-1)
        parts.append(logprobs[len(sample.prompt) - 1 :].gather(1, torch.tensor(sample.reply)[:, None])[:, 0])
    return torch.cat(parts)


def list_adapted_modules(adapter):
    with safetensors.safe_open(Path(adapter, "adapter_model.safetensors"), "pt") as file:
        keys = file.keys()
    return {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in keys}


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_and_gradients_equal_a_plain_forward_pass(tmp_path, name):
    checkpoint, samples = save_model(tmp_path, name), make_samples()
    model, reference = local.load_model(checkpoint).train(), local.load_model(checkpoint)

    actual, expected = PackedBatch(model, samples).compute_logprobs(), compute_plain_logprobs(reference, samples)
    actual.mean().backward()
    expected.mean().backward()

    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    gradients = [each.get_input_embeddings().weight.grad for each in (model, reference)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_saved_adapter_raises_the_likelihood_of_its_training_data(tmp_path, job, name):
    checkpoint = save_model(tmp_path / "base", name)
    dataset = write_dataset(tmp_path, ("1", 1, make_chat("a", "yes")), ("2", 1, make_chat("b", "no")))
    job.options = {"epochs": 3, "batch_size": 2, "learning_rate": 0.003}
    adapter = training.train(dataset, checkpoint, tmp_path / "first")
    loss_before = job.losses[0]

    job.options = {"max_steps": 1, "batch_size": 2}
    training.train(dataset, adapter, tmp_path / "second")

    assert job.losses[-1] < loss_before - 0.05


def test_tree_mask_is_correct_under_eager_attention(tmp_path):
    model, samples = local.load_model(save_model(tmp_path, "llama")), make_samples()
    model.set_attn_implementation("eager")
    torch.testing.assert_close(PackedBatch(model, samples).compute_logprobs(), compute_plain_logprobs(model, samples))


@pytest.mark.parametrize(("name", "expected_count"), [("llama", 48), ("mistral", 60), ("llama-dynamic-rope", 93)])
def test_prefixes_are_shared_as_far_as_the_architecture_allows(tmp_path, name, expected_count):
    assert PackedBatch(local.load_model(save_model(tmp_path, name)), make_samples()).token_count == expected_count


def test_qwen3_5_adapter_keys_match_the_base_models_weights(tmp_path, job):
    checkpoint = save_model(tmp_path / "base", "qwen3.5")
    adapter = training.train(write_dataset(tmp_path, ("1", 1, make_chat("a", "yes"))), checkpoint, tmp_path / "out")

    modules = list_adapted_modules(adapter)

    with safetensors.safe_open(Path(checkpoint, "model.safetensors"), "pt") as file:
        assert {f"{module}.weight" for module in modules} <= set(file.keys())
    assert modules and all(module.startswith("model.language_model.layers.") for module in modules)


def test_adapter_of_the_text_only_class_applies_to_the_multimodal_model(tmp_path):
    checkpoint = save_model(tmp_path / "base", "qwen3.5", num_hidden_layers=4, layer_types=LINEAR["layer_types"] * 2)
    text_only = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    adapted = peft.get_peft_model(text_only, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    samples = make_samples()

    actual = compute_plain_logprobs(local.load_model(str(tmp_path / "adapter")), samples)

    assert all(module.startswith("model.layers.") for module in list_adapted_modules(tmp_path / "adapter"))
    torch.testing.assert_close(actual, compute_plain_logprobs(adapted, samples), atol=1e-3, rtol=1e-3)
