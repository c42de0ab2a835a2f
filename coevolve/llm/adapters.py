"""Applying a LoRA adapter to a bfloat16 model with one rounding of each layer's output.

peft rounds the base layer's output to bfloat16, adds the update and rounds again. An update below half a bfloat16 step,
0.2% to 0.4% of the output, is then always lost. Added before the only rounding, it is preserved on average.
"""

import functools
from typing import Any

import peft
import torch


def fuse_adapter_addition(model: Any) -> None:
    """Make the LoRA layers of `model` add their update inside the base layer's bfloat16 matrix product.

    Quantised layers and variants such as DoRA keep peft's forward pass.
    """
    for layer in model.modules():
        is_plain_lora = type(layer) is peft.tuners.lora.Linear and not layer.lora_variant
        if is_plain_lora and type(layer.base_layer) is torch.nn.Linear and layer.weight.dtype == torch.bfloat16:
            layer.forward = functools.partial(_forward_fused, layer)


def _forward_fused(layer: Any, inputs: Any, **options: Any) -> Any:
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or layer.disable_adapters or layer.merged or options:
        return type(layer).forward(layer, inputs, **options)
    (name,) = names
    base, down, up = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    rows = inputs.reshape(-1, base.in_features)
    update = up(down(layer.lora_dropout[name](rows.to(down.weight.dtype)))) * layer.scaling[name]
    # `addmm` adds its first argument to the float32 accumulator.
    outputs = torch.addmm(update.to(rows.dtype), rows, base.weight.T).reshape(*inputs.shape[:-1], base.out_features)
    return outputs if base.bias is None else outputs + base.bias
