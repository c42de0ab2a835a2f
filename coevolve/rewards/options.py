"""Choosing a method and its parameters. The command line, the API and the dataset page all take these."""

from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from coevolve.schema.errors import Invalid
from coevolve.schema.experiment import Natural, TrainMethod

Format = Literal["advantages", "sft", "preferences"]
Method = Literal[TrainMethod, "best-worst"]
METHODS: dict[Format, tuple[Method, ...]] = {
    "advantages": ("grpo", "cross-harness-grpo", "care", "trajectory-aware", "mira"),
    "sft": ("rejection", "cold-start"),
    "preferences": ("best-worst",),
}
"""A format's first method is its default."""
PARAMETERS: dict[Method, tuple[str, ...]] = {
    "grpo": ("tokens", "usable_only"),
    "cross-harness-grpo": ("tokens", "usable_only"),
    "care": ("p_low", "p_high", "progress_weight", "efficiency_weight", "token_budget", "tokens", "usable_only"),
    "trajectory-aware": ("format_penalty", "seed", "tokens", "usable_only"),
    "mira": ("shaping", "mix", "discount", "tokens", "usable_only"),
    "rejection": ("min_reward", "tokens", "per_turn"),
    "cold-start": ("min_reward", "tokens", "per_turn"),
    "best-worst": ("tokens",),
}
PARAMETERS = {method: (*names, "vision") for method, names in PARAMETERS.items()}
Share = Annotated[float, Meta(ge=0, le=1)]
Weight = Annotated[float, Meta(ge=0, le=100)]


class Options(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    format: Format | None = None
    """By default, the method's."""
    method: Method | None = None
    """By default, the format's first; with neither, grpo."""
    tokens: Annotated[bool, Meta(description="Only trajectories with token ids and log-probabilities")] = False
    usable_only: Annotated[bool, Meta(description="Leave out groups whose advantages are all 0")] = False
    per_turn: Annotated[bool, Meta(description="A prompt and completion row for each unmasked turn")] = False
    vision: Annotated[bool, Meta(description="An images column and placeholders, for a vision model")] = False
    min_reward: Annotated[float, Meta(ge=-1e100, le=1e100, description="Least reward to imitate")] = 1.0
    p_low: Annotated[Share, Meta(description="Success rate below which progress counts")] = 0.25
    p_high: Annotated[Share, Meta(description="Success rate from which cost counts")] = 0.8
    progress_weight: Annotated[Weight, Meta(description="Weight of progress")] = 0.2
    efficiency_weight: Annotated[Weight, Meta(description="Weight of cost")] = 0.1
    token_budget: Annotated[Natural, Meta(description="Token budget (0: the group's longest)")] = 0
    format_penalty: Annotated[Weight, Meta(description="Penalty for a malformed action")] = 0.5
    seed: Annotated[Natural, Meta(description="Seed of success replay")] = 0
    shaping: Annotated[Weight, Meta(description="Weight of shaping, α")] = 0.3
    mix: Annotated[Share, Meta(description="Share of the one-step estimate, λ")] = 0.5
    discount: Annotated[Share, Meta(description="Discount, γ")] = 0.9

    def __post_init__(self) -> None:
        if self.format and self.method and self.method not in METHODS[self.format]:
            raise Invalid(f"The {self.format} format takes {', '.join(METHODS[self.format])}; not {self.method}.")
        if not self.p_low < self.p_high < 1:
            raise Invalid(f"CARE needs p_low < p_high < 1, not {self.p_low:g} and {self.p_high:g}.")
        for field in msgspec.structs.fields(Options):
            changed = field.name in DESCRIPTIONS and getattr(self, field.name) != field.default
            if changed and field.name not in PARAMETERS[self.chosen_method]:
                raise Invalid(f"{field.name} does not apply to the {self.chosen_method} method.")

    @property
    def chosen_method(self) -> Method:
        return self.method or METHODS[self.format or "advantages"][0]

    @property
    def chosen_format(self) -> Format:
        return next(name for name, methods in METHODS.items() if self.chosen_method in methods)


DESCRIPTIONS: dict[str, str] = {
    name: hint.__metadata__[-1].description
    for name, hint in Options.__annotations__.items()
    if hasattr(hint, "__metadata__")
}


def read_options(values: Mapping[str, object]) -> Options:
    """Numbers and flags may be given as text."""
    try:
        return msgspec.convert(values, Options, strict=False)
    except msgspec.ValidationError as error:
        raise Invalid(f"The method's options are not valid: {error}") from error
