"""One forward pass over many sequences that share a pool of keys and values.

The model is stock transformers with one part replaced: attention. The new tokens of all sequences travel as a single
row, without padding, and each attends to the pool slots of its own ancestors.
"""

from dataclasses import dataclass, field
from typing import Any

from coevolve.llm.local import (
    FULL_ATTENTION_ARCHITECTURES,
    has_only_full_attention,
    load_model,
    peft,
    torch,
    transformers,
)
from coevolve.schema.errors import SetupError

POOL_BYTES = 600_000_000
MIN_SLOTS = 4_096
# Sequences attend in groups: small ones cost calls, and large ones cost work on masked slots.
GROUP_SLOTS = 384


@dataclass(frozen=True)
class Placed:
    """A sequence, the pool slot of each token, and how many of those slots are filled or about to be."""

    tokens: list[int]
    slots: list[int]
    held: int


@dataclass
class _Group:
    columns: dict[int, int] = field(default_factory=dict)
    members: list[tuple[Placed, list[int]]] = field(default_factory=list)


class _PackedLinear(torch.nn.Module):
    """oneDNN with weights laid out once: 1.5 to 2 times as fast as torch's default at 8 to 64 rows."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 64)
        self.bias = linear.bias

    def forward(self, rows: Any) -> Any:
        return torch.ops.mkldnn._linear_pointwise(rows, self.packed, self.bias, "none", [], "")


def _attend(
    module: Any, query: Any, key: Any, value: Any, _mask: Any, *, scaling: float, pooled: Any, **_: Any
) -> tuple[Any, None]:
    pool, written, groups = pooled
    layer = pool[module.layer_idx]
    layer[written] = torch.stack([key[0], value[0]]).permute(2, 0, 1, 3)
    outputs = []
    for rows, slots, mask in groups:
        keys, values = layer.index_select(0, slots).permute(1, 2, 0, 3)
        # Query heads that share a key head are folded into rows, so the keys are read once.
        folded = query[0, :, rows].reshape(1, len(keys), -1, query.shape[-1])
        output = torch.nn.functional.scaled_dot_product_attention(folded, keys[None], values[None], mask, scale=scaling)
        outputs.append(output.reshape(1, query.shape[1], -1, query.shape[-1]))
    return torch.cat(outputs, dim=2).transpose(1, 2), None


transformers.AttentionInterface.register("pooled", _attend)


def load_pooled(checkpoint: str) -> Any:
    model = load_model(checkpoint).eval().requires_grad_(False)
    if not has_only_full_attention(model.config):
        raise SetupError(
            f"The built-in agent runs {', '.join(FULL_ATTENTION_ARCHITECTURES)} models with full attention, and "
            f"{checkpoint!r} is {model.config.model_type}. Serve it with an OpenAI-compatible server and set base_url "
            "under [agent]."
        )
    model.set_attn_implementation("pooled")
    if _supports_packed_linear(model):
        _pack_linear_layers(model)
    return model


def _supports_packed_linear(model: Any) -> bool:
    if model.device.type != "cpu" or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    return bool(model.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _pack_linear_layers(module: Any) -> None:
    """Replace the linear layers under `module` by `_PackedLinear`, except adapted ones, which read their `weight`."""
    for name, child in module.named_children():
        if isinstance(child, torch.nn.Linear):
            setattr(module, name, _PackedLinear(child))
        elif not isinstance(child, peft.tuners.tuners_utils.BaseTunerLayer):
            _pack_linear_layers(child)


def get_pool_layout(model: Any) -> tuple[int, ...]:
    """The shape of the pool: keys and values by layer, slot, kind, head and dimension."""
    config = model.config
    layers, heads = config.num_hidden_layers, config.num_key_value_heads
    width = model.get_decoder().layers[0].self_attn.head_dim
    slots = min(max(POOL_BYTES // (layers * 2 * heads * width * model.dtype.itemsize), MIN_SLOTS), 65_536)
    return layers, slots, 2, heads, width


def new_pool(model: Any) -> Any:
    return torch.empty(get_pool_layout(model), dtype=model.dtype, device=model.device)


def _grouped(batch: list[Placed]) -> list[_Group]:
    """Give each slot that needs computing to one sequence, and put sequences with a common prefix together."""
    groups: list[_Group] = []
    taken: set[int] = set()
    for placed in sorted(batch, key=lambda placed: placed.tokens):
        # The last token runs even when it is held, because the pool keeps no logits.
        first = min(placed.held, len(placed.slots) - 1)
        positions = [index for index in range(first, len(placed.slots)) if placed.slots[index] not in taken]
        if not positions:
            continue
        taken.update(placed.slots[index] for index in positions)
        if not groups or len(groups[-1].columns.keys() | placed.slots) > max(GROUP_SLOTS, 1.5 * len(placed.slots)):
            groups.append(_Group())
        columns = groups[-1].columns
        for slot in placed.slots:
            columns.setdefault(slot, len(columns))
        groups[-1].members.append((placed, positions))
    return groups


def _mask(group: _Group) -> Any:
    blocks = []
    for placed, positions in group.members:
        depth = torch.full((len(group.columns),), len(placed.slots))
        depth[[group.columns[slot] for slot in placed.slots]] = torch.arange(len(placed.slots))
        blocks.append(torch.where(depth <= torch.tensor(positions)[:, None], 0.0, -torch.inf))
    return torch.cat(blocks)


def next_logits(model: Any, pool: Any, batch: list[Placed]) -> Any:
    """Fill the batch's new slots, and return the logits that follow each sequence."""

    def tensor(values: Any) -> Any:
        return torch.tensor(list(values), device=pool.device)

    folds = model.config.num_attention_heads // model.config.num_key_value_heads
    rows: list[tuple[int, int, int]] = []
    plans = []
    for group in _grouped(batch):
        start = len(rows)
        rows += [(placed.tokens[at], at, placed.slots[at]) for placed, positions in group.members for at in positions]
        plans.append((slice(start, len(rows)), tensor(group.columns), _mask(group).repeat(folds, 1).to(pool)))
    tokens, positions, slots = zip(*rows, strict=True)
    row_of = {slot: row for row, slot in enumerate(slots)}
    with torch.inference_mode():
        output = model(
            input_ids=tensor(tokens)[None],
            position_ids=tensor(positions)[None],
            use_cache=False,
            logits_to_keep=tensor(row_of[placed.slots[-1]] for placed in batch),
            pooled=(pool, tensor(slots), plans),
        )
    return output.logits[0].float().cpu()
