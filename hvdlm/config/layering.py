"""From what a user gives and what a run has stored to one complete config. It reads no file.

`Layer` lists where a value can come from, and the last layer that has a key decides it. `resolve` fills the layers,
and then refuses settings that do not fit together, or that would make another run of the one in `run_dir`.
"""

import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from hvdlm.common.errors import UserError
from hvdlm.config.conflicts import refuse_conflicts, refuse_contradictions, require_distinct_sentences
from hvdlm.config.overrides import Settings, as_typed, build, without_open_keys
from hvdlm.config.schema import Config, KeyScope, flatten, is_chosen, is_per_host, scope_of
from hvdlm.config.sizing.defaults import SOME_CORPUS, defaults
from hvdlm.config.sizing.rules import CorpusSize
from hvdlm.config.sizing.syncing import LINK_KEYS, OUTER_KEYS, outer_settings
from hvdlm.config.upgrade import LATER_KEYS

#: Their values mean nothing for another optimizer.
_OF_THE_OPTIMIZER = ("optim.lr", "optim.weight_decay", "optim.momentum")
#: Python code sets them, and `OwnCode` refuses a start that lacks it.
_OF_OWN_CODE = ("model.block", "train.loss")
#: Unless they were asked for, a run that is made longer chooses them again.
_OF_THE_LENGTH = ("optim.lr", "optim.weight_decay", "optim.average")


class Layer(Enum):
    """From the weakest to the strongest. Each value is the reason that is printed."""

    DEFAULT = "the default"
    RULES = "chosen for the corpus and the other settings"
    BUDGET = "chosen for the budget"
    INIT_FROM = "the shape of init_from"
    EARLIER_START = "given in an earlier start"
    #: `sync.sync_step=auto`. It is below the checkpoint, whose period stands until the link is measured.
    LEFT_TO_LINK = "left to the measurement of the link"
    #: What shapes the result keeps its stored value, even where a later release has another default.
    CHECKPOINT = "kept from the checkpoint"
    UNSAVED_START = "given in a start that saved no checkpoint"
    THIS_START = "given in this start"
    #: These two hold only keys that the user has left out, or set to `auto`.
    LAUNCHER = "chosen for the launcher"
    LINK = "chosen for the link"
    DERIVED = "derived from the other settings"


_ASKED = (Layer.EARLIER_START, Layer.LEFT_TO_LINK, Layer.UNSAVED_START, Layer.THIS_START)
_PINNED = tuple(layer for layer in Layer if layer not in (Layer.DEFAULT, Layer.RULES, Layer.DERIVED))

Layers = Mapping[Layer, Settings]


def _merged(layers: Layers, among: tuple[Layer, ...] = tuple(Layer)) -> Settings:
    settings: Settings = {}
    for layer in among:
        settings.update(layers.get(layer, {}))
    return settings


@dataclass(frozen=True)
class Stored:
    """What is on disk for a run. The default describes a new run."""

    #: The config of its newest checkpoint, and which of those settings were asked for.
    trained: Settings = field(default_factory=dict)
    asked: Settings = field(default_factory=dict)
    step: int = 0
    finished: bool = False
    #: Whether the clock sets its length.
    follows_clock: bool = False
    #: If so, the clock's values in its config.yaml, which a failure may have left older or newer than the checkpoint.
    clock: Settings = field(default_factory=dict)
    #: What its latest start asked for, if that start saved no checkpoint.
    unsaved: Settings = field(default_factory=dict)
    starts: int = 0
    #: For a new run with `init_from`, the config of that model.
    init: Settings = field(default_factory=dict)
    #: False if `asked` holds every setting, since the run does not say which were given.
    knows_asked: bool = True
    #: For `init_from` and `train.teacher`: whether this start names the run's own models, judging by their digests.
    same_models: dict[str, bool] = field(default_factory=dict)

    def has_chosen(self, key: str, value: object) -> bool:
        """Whether hvdlm has set `key` to `value` for this run, without being asked to."""
        if key in self.asked or scope_of(key) is KeyScope.ONE_START:
            return False
        return any(key in own and own[key] == value for own in (self.trained, self.clock))


@dataclass(frozen=True)
class Machine:
    rank: int = 0
    #: None for a command that only describes a run.
    ranks: int | None = None
    #: What suits the launcher.
    defaults: Settings = field(default_factory=dict)


@dataclass(frozen=True)
class Resolved:
    config: Config
    layers: Layers

    def layer_of(self, key: str) -> Layer:
        return next((layer for layer in reversed(Layer) if key in self.layers.get(layer, {})), Layer.DEFAULT)

    @property
    def asked(self) -> Settings:
        """All that the user has given, in this start or an earlier one. The run stores it beside the config."""
        return lasting(_merged(self.layers, _ASKED))

    @property
    def pinned(self) -> Settings:
        """The settings that the rules for sizes must keep, and fit the others to."""
        return _merged(self.layers, _PINNED)


class AnotherRun(UserError):
    """The settings describe another run than the one that is in `run_dir`."""

    def __init__(self, run_dir: str, what: str, to_go_on: str = "") -> None:
        new_run = f"choose a new run_dir, with init_from={run_dir} to keep the weights"
        remedy = f"to go on with that run, {to_go_on}. For another, {new_run}" if to_go_on else new_run
        super().__init__(f"{run_dir} {what}; {remedy}")


def resolve(
    given: Settings,
    stored: Stored | None = None,
    machine: Machine | None = None,
    corpus: CorpusSize | None = None,
    timed: Settings | None = None,
) -> Resolved:
    """`timed` is what was chosen from timings: the sizes for a budget, and the `sync` keys for the link."""
    stored, machine, timed = stored or Stored(), machine or Machine(), timed or {}
    layers = _layers_of_the_user(given, stored)
    asked = _merged(layers)

    for_link = {key: value for key, value in timed.items() if key.startswith("sync.")}
    layers[Layer.BUDGET] = {key: value for key, value in timed.items() if key not in for_link}
    layers[Layer.INIT_FROM] = _shape_of_init(stored, has_adapters=bool(asked.get("lora.rank")))
    layers[Layer.CHECKPOINT] = _kept_from_checkpoint(stored, asked)
    layers[Layer.LAUNCHER] = _where_left_open(machine.defaults, asked)
    layers[Layer.LINK] = _where_left_open(for_link, asked)

    pinned = _merged(layers)
    so_far = build(pinned)
    layers[Layer.RULES] = defaults(so_far, pinned, corpus or SOME_CORPUS)
    layers[Layer.DERIVED] = {**_learnt_context(so_far, stored), **_outer_for_new_period(so_far, asked, stored)}

    config = build(_merged(layers))
    _require_sound(config, asked, stored, machine, corpus)
    return Resolved(config, layers)


@dataclass(frozen=True)
class Inputs:
    """The arguments of `resolve` that a start knows before it has opened the corpus or timed anything."""

    given: Settings
    stored: Stored
    machine: Machine = Machine()

    def resolve(self, corpus: CorpusSize | None = None, timed: Settings | None = None) -> Resolved:
        return resolve(self.given, self.stored, self.machine, corpus, timed)


def names_corpus(given: Settings) -> bool:
    """Such a command describes a whole run. Any other only amends the one in `run_dir`."""
    return bool(given.get("data.train"))


def is_timed(config: Config, asked: Settings) -> bool:
    """Whether the length is left to the budget."""
    return bool(config.train.budget_minutes) and "train.epochs" not in asked


def lasting(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if scope_of(key) is not KeyScope.ONE_START}


def changes(config: Config, stored: Stored) -> Settings:
    """The settings that differ from those of the newest checkpoint. For a new run, that is all of them."""
    before = flatten(build(stored.trained)) if stored.trained else {}
    return {key: value for key, value in flatten(config).items() if key not in before or value != before[key]}


def for_all_ranks(config: Config) -> Settings:
    """The settings that must be the same on every rank."""
    return {key: value for key, value in flatten(config).items() if not is_per_host(key)}


def _layers_of_the_user(given: Settings, stored: Stored) -> dict[Layer, Settings]:
    """What has been asked for, as the schema's types."""
    unsaved = stored.unsaved
    optimizer = unsaved.get("optim.name", stored.trained.get("optim.name"))
    if given.get("optim.name", optimizer) != optimizer:
        unsaved = {key: value for key, value in unsaved.items() if key not in _OF_THE_OPTIMIZER}
    untyped = without_open_keys({**unsaved, **given})
    typed = flatten(build(untyped))
    new = {key: typed[key] for key in untyped}

    # A config that lists every key, as the run's config.yaml does, leaves hvdlm's choices in their own layers.
    lists_every_key = lasting(stored.trained).keys() - LATER_KEYS <= given.keys()
    if lists_every_key:
        new = {key: value for key, value in new.items() if not stored.has_chosen(key, value)}

    # Without this mark, a run that turns to `param` would look like one that has always had a fixed period.
    switches_to_param = new.get("sync.reduce_type") == "param" and stored.trained.get("sync.reduce_type") != "param"
    period = new.get("sync.sync_step", stored.asked.get("sync.sync_step"))
    leaves_period = new.get("sync.sync_step") == "auto" or (switches_to_param and period is None)
    if leaves_period:
        new.pop("sync.sync_step", None)

    return {
        Layer.EARLIER_START: stored.asked,
        Layer.LEFT_TO_LINK: {"sync.sync_step": "auto"} if leaves_period else {},
        Layer.UNSAVED_START: {key: value for key, value in new.items() if key not in given},
        Layer.THIS_START: {key: value for key, value in new.items() if key in given},
    }


def _shape_of_init(stored: Stored, has_adapters: bool) -> Settings:
    sections = ("model.", "lora.") if has_adapters else ("model.",)
    return {key: value for key, value in stored.init.items() if key.startswith(sections)}


def _kept_from_checkpoint(stored: Stored, asked: Settings) -> Settings:
    """What was chosen ends when the user takes over a part of its group, or changes what it was chosen for."""
    ended: set[str] = set()
    follows_link = asked.get("sync.reduce_type") == "param" and asked.get("sync.sync_step") == "auto"
    if stored.asked.get("sync.sync_step") == "auto" and not follows_link:
        ended.update(LINK_KEYS)
    if asked.keys() & set(OUTER_KEYS):
        ended.update(OUTER_KEYS)
    if asked.get("train.epochs", 0) > stored.trained.get("train.epochs", math.inf):
        ended.update(_OF_THE_LENGTH)
        if not stored.trained.get("train.budget_minutes"):  # a budget's batch suits the machine, whatever the length
            ended.add("train.batch_tokens")

    scopes = KeyScope.FIXED, KeyScope.RECIPE
    return {key: value for key, value in stored.trained.items() if scope_of(key) in scopes and key not in ended}


def _where_left_open(suggested: Settings, asked: Settings) -> Settings:
    return {key: value for key, value in suggested.items() if asked.get(key, "auto") == "auto"}


def _learnt_context(config: Config, stored: Stored) -> Settings:
    before = (stored.trained or stored.init).get("model.context", 0)
    return {"model.context": config.data.context or before}


def _outer_for_new_period(config: Config, asked: Settings, stored: Stored) -> Settings:
    """The outer settings work together, so none is chosen if one is given."""
    period = config.sync.sync_step
    is_new = (stored.trained.get("sync.reduce_type"), stored.trained.get("sync.sync_step")) != ("param", period)
    if config.sync.is_local_sgd and period != "auto" and is_new and not asked.keys() & set(OUTER_KEYS):
        return outer_settings(period)
    return {}


def _require_sound(
    config: Config, asked: Settings, stored: Stored, machine: Machine, corpus: CorpusSize | None
) -> None:
    if machine.rank == 0 and stored.trained:  # the other ranks are compared with rank 0
        _require_same_run(config, stored)
    if stored.init:
        _require_shape_of_init(config, build(stored.init))
    if corpus and config.learns_table and not stored.trained:
        require_distinct_sentences(corpus.repeated)
    refuse_conflicts(config, follows_clock=stored.follows_clock and is_timed(config, asked))
    changed = changes(config, stored)
    refuse_contradictions(asked, changed)
    _require_sound_changes(config, changed, machine)


def _require_same_run(config: Config, stored: Stored) -> None:
    before = build(stored.trained)
    stop = config.train.stop_after_steps
    is_longer = config.train.epochs > before.train.epochs
    has_nothing_to_do = not is_longer and (stored.finished or (stop is not None and stop <= stored.step))
    for key, change in _differences(config, stored).items():
        if scope_of(key) is KeyScope.FIXED or (key == "train.epochs" and not is_longer):
            to_go_on = "name the weights that it began from, or give only run_dir" if key == "init_from" else ""
            raise AnotherRun(config.run_dir, f"cannot resume with {change}", to_go_on)
        if scope_of(key) is KeyScope.RECIPE and has_nothing_to_do:
            raise AnotherRun(config.run_dir, f"has no steps left, and is not a run with {change}")


def _differences(config: Config, stored: Stored) -> dict[str, str]:
    """How this start differs from the run, in words. A model counts by its weights, whatever its path."""
    before, now = flatten(build(stored.trained)), flatten(config)
    found = {key: f"{key}={now[key]}, since it was trained with {before[key]}" for key in changes(config, stored)}
    for key, is_same in stored.same_models.items():
        if is_same:
            found.pop(key, None)
        else:
            found.setdefault(key, f"{key}={now[key]}, which has other weights than when this run used it")
    return found


def require_whole_run(given: Settings, stored: Stored) -> None:
    """A command that names a corpus inherits nothing that shapes the result, or a baseline would be the first run."""
    if not (names_corpus(given) and stored.trained and stored.knows_asked):
        return
    given = without_open_keys(given)
    left_out = {key: value for key, value in stored.asked.items() if key not in given and _shapes_result(key)}
    if not left_out:
        return
    usual = _without_choices(given)
    words = [shlex.quote(f"{key}={as_typed(value)}") for key, value in left_out.items() if usual.get(key, ...) != value]
    if words:
        what = f"was trained with {' '.join(words)}, which this command leaves out"
        raise AnotherRun(build(given).run_dir, what, to_go_on="add that to the command")


def _shapes_result(key: str) -> bool:
    """The dev set does, since it picks the best checkpoint."""
    return key not in _OF_OWN_CODE and (scope_of(key) in (KeyScope.FIXED, KeyScope.RECIPE) or key == "data.dev")


def _without_choices(given: Settings) -> Settings:
    """The settings of a new run, but for those that depend on its corpus or its machine."""
    usual = flatten(build({**defaults(build(given), given, SOME_CORPUS), **given}))
    depends = {"optim.average", *(OUTER_KEYS if usual["sync.reduce_type"] == "param" else ())}
    return {key: value for key, value in usual.items() if not (is_chosen(key) or key in depends)}


def _require_shape_of_init(config: Config, init: Config) -> None:
    """A block of the user's own may be new, since it can add weights to those that are there."""
    shape = config.model.model_copy(update={"block": init.model.block})
    if difference := shape.shape_difference(init.model):
        raise UserError(f"{difference} in init_from={config.init_from}; leave the model's shape out, to inherit it")
    ours, theirs = config.lora, init.lora
    if ours.rank and theirs.rank and (ours.rank, ours.alpha) != (theirs.rank, theirs.alpha):
        raise UserError(
            f"init_from={config.init_from} has adapters already; to train them further, set lora.rank={theirs.rank} "
            f"and lora.alpha={theirs.alpha:g}, or to get new ones, export that model and import it"
        )


def _require_sound_changes(config: Config, changed: Settings, machine: Machine) -> None:
    """These are refused only when they are new, so that a run can always go on as it was."""
    optim, weights = config.optim, config.sync.rank_weights
    overlaps = optim.schedule == "wsd" and optim.warmup + optim.cooldown > 1
    if overlaps and changed.keys() & {"optim.schedule", "optim.warmup", "optim.cooldown"}:
        raise UserError(
            f"optim.warmup={optim.warmup} and optim.cooldown={optim.cooldown} are shares of the run, and add up to "
            "more than 1, so the rate would jump; lower one"
        )
    is_misfit = isinstance(weights, list) and weights and machine.ranks not in (None, len(weights))
    if is_misfit and "sync.rank_weights" in changed:
        raise UserError(f"sync.rank_weights has {len(weights)} entries for {machine.ranks} ranks; give one per rank")
