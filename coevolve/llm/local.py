"""Loading a checkpoint on this machine. Importing this module loads torch."""

import os
from pathlib import Path
from typing import Any

from coevolve.llm.turns import join_user_turns
from coevolve.schema.errors import SetupError

# By default an idle OpenMP thread spins for milliseconds, which starves its partner when another process takes a core.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")
# oneDNN keeps a kernel and its buffers for each shape, and here almost every batch has a new shape.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")

try:
    import peft
    import torch
    import transformers

    from coevolve.llm.adapters import fuse_adapter_addition
except ImportError as error:
    raise SetupError(f"Running a model locally needs {error.name}: pip install '.[local]' in the checkout") from error

__all__ = [
    "FULL_ATTENTION_ARCHITECTURES",
    "fuse_adapter_addition",
    "get_decoder_name",
    "hardware",
    "has_only_full_attention",
    "load_model",
    "load_tokenizer",
    "peft",
    "render_chat",
    "tokenize_text",
    "torch",
    "transformers",
]

# The tests compare the rollout engine and the trainer with a plain forward pass on each of these.
FULL_ATTENTION_ARCHITECTURES = ("llama", "qwen2", "qwen3")

transformers.logging.disable_progress_bar()
# Attention weights underflow all the time, and a CPU takes its slow path for each such number.
torch.set_flush_denormal(True)


def hardware() -> tuple[str, Any]:
    """The best device, and bfloat16 only where it is native: emulated, it is slower than float32."""
    if torch.cuda.is_available():
        return "cuda", torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return "cpu", torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def _adapter_base(checkpoint: str) -> str | None:
    if not (Path(checkpoint) / "adapter_config.json").is_file():
        return None
    return str(peft.PeftConfig.from_pretrained(checkpoint).base_model_name_or_path)


def _pretrained(loader: Any, name: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot load the model {name!r}: {error}") from error


def load_tokenizer(checkpoint: str) -> Any:
    tokenizer = _pretrained(transformers.AutoTokenizer, _adapter_base(checkpoint) or checkpoint)
    if not tokenizer.chat_template:
        raise SetupError(f"The model {checkpoint!r} has no chat template. Choose an instruction-tuned model.")
    return tokenizer


def load_model(checkpoint: str, *, trainable: bool = False) -> Any:
    """Load `checkpoint`, which is a model's name or directory, or a LoRA adapter's directory, without rounding it.

    An adapter is returned as a `PeftModel`, unless it is not `trainable` and merging it loses nothing.
    """
    base = _adapter_base(checkpoint)
    model = _load_base_model(base or checkpoint)
    if base is None:
        return model
    # An adapter that was trained on the text-only class of a multimodal model names its layers `model.layers`.
    key_mapping = {r"^model\.(?=layers\.)": f"{get_decoder_name(model)}."}
    try:
        adapted = peft.PeftModel.from_pretrained(
            model, checkpoint, is_trainable=trainable, key_mapping=key_mapping, strict_adapter_check="error"
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise SetupError(f"Cannot apply the adapter {checkpoint!r} to {base!r}: {error!s:.1000}") from error
    fuse_adapter_addition(adapted)
    return adapted.merge_and_unload() if _is_merge_lossless(model) and not trainable else adapted


def _is_merge_lossless(model: Any) -> bool:
    """bfloat16 would round most of a small update away. Tied embeddings would share one layer's update."""
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    adapts_embeddings = any(isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer) for layer in embeddings)
    return model.dtype == torch.float32 and not adapts_embeddings


def _load_base_model(name: str) -> Any:
    config = _pretrained(transformers.AutoConfig, name)
    # A multimodal model is loaded whole, so that an adapter's keys match the module names that vLLM serves it under.
    mappings = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    is_multimodal = all(type(config) in mapping for mapping in mappings)
    loader = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    device, native_dtype = hardware()
    # float32 holds every stored dtype exactly. Casting a fine-tuned model to bfloat16 would round its update away.
    stored_dtype = config.dtype or config.get_text_config().dtype
    dtype = native_dtype if stored_dtype in (native_dtype, None) else torch.float32
    return _pretrained(loader, name, dtype=dtype).to(device)


def get_decoder_name(model: Any) -> str:
    """The module name of the text decoder: `model` in Llama, `model.language_model` in Qwen3.5."""
    decoder = model.get_decoder()
    return str(next(name for name, module in model.named_modules() if module is decoder))


def has_only_full_attention(config: Any) -> bool:
    """Whether an attention mask and position ids fully determine a token's context, so sequences can share a row."""
    return config.model_type in FULL_ATTENTION_ARCHITECTURES and not getattr(config, "sliding_window", None)


def render_chat(tokenizer: Any, messages: list[dict[str, str]], **options: bool) -> str:
    """`options` are `add_generation_prompt` and any variables of the chat template."""
    return str(tokenizer.apply_chat_template(join_user_turns(messages), tokenize=False, **options))


def tokenize_text(tokenizer: Any, text: str) -> list[int]:
    """Token ids of rendered `text`, which already holds the chat template's special tokens."""
    return list(tokenizer.encode(text, add_special_tokens=False))
