"""The parts of `[train]` and `[flywheel]` that their types cannot check."""

from coevolve.rewards.options import PARAMETERS, read_options
from coevolve.rewards.schedule import BUFFERED, RETUNED
from coevolve.schema.errors import Invalid
from coevolve.schema.experiment import FlywheelSettings, Settings, TrainSettings

BUILT_IN_TRAINER = "coevolve.training:train"
REMOTE_TRAINER = "coevolve.training.remote:train"


def settle_training(settings: Settings) -> None:
    """Refuse what cannot work, name the function that `url` stands for, and let each job inherit its key."""
    if train := settings.train:
        _check_method(train)
        if train.url:
            if train.function or train.command:
                raise Invalid("[train] has a `url` beside a `function` or `command`; keep one.")
            train.function = REMOTE_TRAINER
    if settings.flywheel:
        if not train:
            raise Invalid("[flywheel] prepares training data, so it needs a [train] table.")
        _check_flywheel(settings.flywheel)
    rollout = settings.rollout
    for job, table in ((train, train), (settings.flywheel, settings.flywheel), (rollout, rollout.judge)):
        if job and table and table.api_key_env:
            job.env.append(table.api_key_env)
    if rollout.command and (rollout.judge or rollout.serve):
        raise Invalid("rollout.judge and rollout.serve do not apply to a `command`, which speaks to the server itself.")
    if rollout.judge and rollout.deterministic:
        raise Invalid("A judged rollout is not deterministic. Remove `deterministic`.")


def _check_method(train: TrainSettings) -> None:
    known = PARAMETERS[train.method]
    if unknown := train.parameters.keys() - set(known):
        raise Invalid(f"train.parameters has `{min(unknown)}`; {train.method} takes {', '.join(known)}.")
    options = read_options({**train.parameters, "method": train.method})
    if train.buffer and train.method not in BUFFERED:
        raise Invalid(f"train.buffer applies only to {' and '.join(BUFFERED)}.")
    if options.per_turn and train.function == BUILT_IN_TRAINER:
        raise Invalid("The built-in trainer reads whole conversations. Remove `per_turn` from train.parameters.")
    if options.vision and train.function == BUILT_IN_TRAINER:
        raise Invalid("The built-in trainer does not support images. Remove `vision` from train.parameters.")
    if train.retune and (train.method != "care" or not train.retune.keys() <= set(RETUNED)):
        raise Invalid(f"train.retune applies only to care, and to {', '.join(RETUNED)}.")
    for name, (low, high) in train.retune.items():
        if not low <= getattr(options, name) <= high:
            raise Invalid(f"train.retune.{name} must hold its starting value, {getattr(options, name):g}.")
    # Each parameter moves alone, so the ranges must be valid wherever in them the others stand.
    for low_end in (0, 1) if train.retune else ():
        corner = {name: ends[1 - low_end if name == "p_high" else low_end] for name, ends in train.retune.items()}
        read_options({**train.parameters, **corner, "method": "care"})


def _check_flywheel(flywheel: FlywheelSettings) -> None:
    if bool(flywheel.base_url) != bool(flywheel.model):
        raise Invalid("[flywheel] needs both `base_url` and `model`, or neither.")
    if flywheel.new_tasks and not (flywheel.function or flywheel.command or flywheel.model):
        raise Invalid("flywheel.new_tasks needs a generator: a `function`, or a `base_url` and `model`.")
