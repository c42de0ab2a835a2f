"""Packing a batch of samples into rows, so that a shared prefix is computed once wherever the architecture allows it.

The log-probabilities always equal those of a plain forward pass over each sample.
"""

from collections.abc import Sequence
from typing import Any

from coevolve.llm.local import has_only_full_attention, torch
from coevolve.training.encoding import Sample

# These rescale every position by the length of the whole row, so a prefix of a row differs from that prefix alone.
LENGTH_DEPENDENT_ROPE_TYPES = ("dynamic", "longrope")


class PackedBatch:
    """The rows that `model` runs to score `samples`.

    With full attention alone, all samples form one tree. A sliding window, a convolution or a recurrent layer ignores
    the tree's mask, so elsewhere a sample shares a row only with the sample that it extends.
    """

    def __init__(self, model: Any, samples: Sequence[Sample]) -> None:
        self._model = model
        can_share = not _has_length_dependent_rope(model.config.get_text_config())
        can_branch = has_only_full_attention(model.config)
        self._rows: list[_TokenTree] = []
        previous_tokens: list[int] = []
        for sample in samples:
            tokens = sample.prompt + sample.reply[:-1]
            extends_previous = tokens[: len(previous_tokens)] == previous_tokens
            if not (self._rows and can_share and (can_branch or extends_previous)):
                self._rows.append(_TokenTree())
            self._rows[-1].add_sample(sample)
            previous_tokens = tokens

    @property
    def token_count(self) -> int:
        return sum(len(row) for row in self._rows)

    def compute_logprobs(self) -> Any:
        """The log-probability of every reply token, in the order of the samples."""
        return torch.cat([row.compute_logprobs(self._model) for row in self._rows])


def _has_length_dependent_rope(config: Any) -> bool:
    parameters = getattr(config, "rope_parameters", None) or {}
    # The parameters are given either once or for each layer type.
    tables = [parameters, *(value for value in parameters.values() if isinstance(value, dict))]
    return any(table.get("rope_type") in LENGTH_DEPENDENT_ROPE_TYPES for table in tables)


class _TokenTree:
    """A trie of tokens that runs as one row. Each node attends to its ancestors alone."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[int, int], int] = {}
        self._depths: list[int] = []
        self._predictors: list[int] = []
        self._labels: list[int] = []

    def __len__(self) -> int:
        return len(self._nodes)

    def add_sample(self, sample: Sample) -> None:
        self._labels += sample.reply
        node = -1
        for depth, token in enumerate(sample.prompt + sample.reply[:-1]):
            node = self._nodes.setdefault((node, token), len(self._nodes))
            if node == len(self._depths):
                self._depths.append(depth)
            if depth >= len(sample.prompt) - 1:
                self._predictors.append(node)

    def compute_logprobs(self, model: Any) -> Any:
        def make_tensor(values: list[int]) -> Any:
            return torch.tensor(values, device=model.device)

        inputs = {"input_ids": make_tensor([token for _, token in self._nodes])[None]}
        # A tree without branches is an ordinary sequence, for which the model builds its own masks.
        if self._depths[-1] < len(self) - 1:
            inputs["position_ids"] = make_tensor(self._depths)[None]
            inputs["attention_mask"] = self._build_mask(model.dtype).to(model.device)[None, None]
        predictors, logit_indexes = make_tensor(self._predictors).unique(return_inverse=True)
        logits = model(**inputs, logits_to_keep=predictors, use_cache=False).logits[0]
        if len(logits) > len(predictors):  # xLSTM ignores `logits_to_keep`.
            logits = logits[predictors]
        return logits.float().log_softmax(-1)[logit_indexes, make_tensor(self._labels)]

    def _build_mask(self, dtype: Any) -> Any:
        """An additive mask. Eager attention would add a boolean one to the scores, and so mask nothing."""
        visible = torch.eye(len(self), dtype=torch.bool)
        for (parent, _), node in self._nodes.items():
            if parent >= 0:
                visible[node] |= visible[parent]
        return torch.full(visible.shape, -torch.inf, dtype=dtype).masked_fill_(visible, 0.0)
