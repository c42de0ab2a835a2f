"""The rollout engine runs the weights that were trained, in bfloat16 as in float32, whatever this CPU has."""

import peft
import pytest
import torch
import transformers

from coevolve.agent import forward
from coevolve.agent.models import Sampling
from coevolve.llm import local
from coevolve.schema.errors import SetupError
from coevolve.training.encoding import Sample
from coevolve.training.options import Options
from tests.agent.tiny import save_tiny_model
from tests.training.datasets import make_chat
from tests.training.parity import compute_engine_logprobs, compute_trainer_logprobs, measure_parity, sample_replies


@pytest.fixture(autouse=True)
def force_native_bfloat16(monkeypatch):
    monkeypatch.setattr(local, "hardware", lambda: ("cpu", torch.bfloat16))


def save_random_adapter(base, directory, **config):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    lora_config = peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False, **config})
    peft.get_peft_model(model, lora_config).save_pretrained(directory, save_embedding_layers=False)
    return str(directory)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_engine_and_trainer_logprobs_change_alike_after_a_grpo_step(tmp_path, dtype):
    base = save_tiny_model(tmp_path / "base", dtype=dtype, initializer_range=0.1)
    options = Options(max_steps=1, batch_size=64, learning_rate=2e-4)

    parity = measure_parity(base, tmp_path / "adapter", [make_chat("hi")] * 64, options)

    assert parity.dtype == dtype
    assert parity.trainer_change > 0.003
    # A change is the difference of two rounded values. `rounding_noise` is 0 where both run the same kernels.
    assert parity.mismatch < 3 * parity.rounding_noise + 0.25 * parity.trainer_change
    # A merged adapter, or one that is added to a rounded output, keeps under half of this update.
    assert (parity.trainer_share, parity.engine_share) == pytest.approx((1, 1), abs=0.3)


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
@torch.no_grad()
def test_update_below_half_a_bfloat16_step_is_preserved_on_average(tmp_path, architecture):
    base = save_tiny_model(tmp_path / "base", architecture, dtype=torch.bfloat16)
    model = forward.load_pooled(save_random_adapter(base, tmp_path / "adapter"))
    layer = model.get_decoder().layers[0].self_attn.q_proj
    layer.lora_B["default"].weight *= 1e-3
    inputs = torch.randn(2_000, layer.in_features).bfloat16()
    expected = inputs.float() @ layer.get_delta_weight("default").T

    actual = layer(inputs).float() - layer.base_layer(inputs).float()

    assert expected.abs().max() < 0.01
    assert ((actual * expected).sum() / expected.square().sum()).item() == pytest.approx(1, abs=0.1)


def test_engine_holds_a_bfloat16_models_adapter_unmerged_in_float32(tmp_path):
    base = save_tiny_model(tmp_path / "base", dtype=torch.bfloat16)
    adapter = save_random_adapter(base, tmp_path / "adapter")

    loaded = peft.get_peft_model_state_dict(forward.load_pooled(adapter), save_embedding_layers=False)

    torch.testing.assert_close(loaded, peft.load_peft_weights(adapter, device="cpu"), atol=0, rtol=0)


@pytest.mark.parametrize("config", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_engine_applies_an_unmerged_adapter_as_peft_does(tmp_path, config):
    base = save_tiny_model(tmp_path / "base", dtype=torch.bfloat16, initializer_range=0.05)
    adapter = save_random_adapter(base, tmp_path / "adapter", **config)
    samples = [Sample([5, 6, 7], list(range(10, 30)))]

    reference = peft.PeftModel.from_pretrained(local.load_model(base), adapter)
    expected = compute_trainer_logprobs(reference, samples)

    torch.testing.assert_close(compute_engine_logprobs(adapter, samples), expected, atol=0.05, rtol=0)
    assert (compute_engine_logprobs(base, samples) - expected).abs().max() > 0.2


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
@pytest.mark.parametrize("module_name", ["lm_head", "embed_tokens"])
def test_engine_applies_an_adapter_of_a_tied_embedding_to_that_layer_alone(tmp_path, module_name):
    base = save_tiny_model(tmp_path / "base", tie_word_embeddings=True)
    adapter = save_random_adapter(base, tmp_path / "adapter", target_modules=[module_name])
    samples = [Sample([5, 6, 7], list(range(10, 30)))]

    expected = compute_trainer_logprobs(local.load_model(adapter, trainable=True), samples)

    torch.testing.assert_close(compute_engine_logprobs(adapter, samples), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("stored_dtype", [torch.float32, torch.float16], ids=str)
def test_full_checkpoint_is_not_rounded_to_bfloat16(tmp_path, stored_dtype):
    checkpoint = save_tiny_model(tmp_path, dtype=stored_dtype)
    stored = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=stored_dtype).state_dict()
    torch.testing.assert_close(local.load_model(checkpoint).state_dict(), stored, atol=0, rtol=0, check_dtype=False)


def test_engine_alternates_between_checkpoints_of_different_dtypes(tmp_path):
    checkpoints = [save_tiny_model(tmp_path / str(dtype), dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]
    requests = [(checkpoint, make_chat("hi"), Sampling(4)) for checkpoint in checkpoints]

    replies = sample_replies(requests)

    assert replies == [sample_replies([request])[0] for request in requests]


def test_adapter_with_keys_that_match_no_module_is_refused(tmp_path):
    base = save_tiny_model(tmp_path / "base", num_hidden_layers=4)
    adapter = save_random_adapter(base, tmp_path / "adapter")
    save_tiny_model(tmp_path / "base", num_hidden_layers=3)

    with pytest.raises(SetupError, match=r"Cannot apply the adapter.*unexpected adapter keys"):
        local.load_model(adapter)
