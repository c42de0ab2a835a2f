"""A randomly initialised chat model, small enough to build and train inside a test."""

import string

import tokenizers
import torch
import transformers

# With tensors this small, a second thread is only waited for, and on a busy machine for minutes.
torch.set_num_threads(1)

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "head_dim": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def save_tiny_model(directory, architecture="llama", *, dtype=torch.float32, composite=None, **overrides):
    """`overrides` go into the text config. `composite` holds the other fields of a multimodal model's config."""
    vocabulary = {token: index for index, token in enumerate(["<s>", "</s>", *string.printable])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(directory)
    fields = {**SIZES, "vocab_size": len(vocabulary), **overrides}
    if composite is not None:
        fields = {"text_config": fields, **composite}
    loader = transformers.AutoModelForCausalLM if composite is None else transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    loader.from_config(transformers.AutoConfig.for_model(architecture, **fields)).to(dtype).save_pretrained(directory)
    return str(directory)
