"""From a YAML file and `key=value` words to a checked Config.

Settings travel as flat dictionaries by dotted key, so that layering them is `{**lower, **higher}`.
"""

import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from pydantic import ValidationError

from hvdlm.config import Config, keys
from hvdlm.errors import UserError

Settings = dict[str, Any]

FIELDS = dict(keys())
_SECTIONS = {key.partition(".")[0] for key in FIELDS if "." in key}
_MOST_VALUES = 100_000
_RETURNN = {
    "partition_epoch": "data.epoch_split",
    "param_sync_step": "sync.sync_step",
    "horovod_param_sync_step": "sync.sync_step",
    "horovod_param_sync_time_diff": "sync.sync_step",
    "horovod_reduce_type": "sync.reduce_type",
    "use_horovod": "sync.backend",
    "batch_size": "train.batch_tokens",
    "accum_grad_multiple_step": "train.micro_batch_tokens",
    "learning_rate": "optim.lr",
    "learning_rate_control": "optim.schedule",
    "num_epochs": "train.epochs",
    "gradient_clip_global_norm": "optim.clip",
}


class _Loader(yaml.SafeLoader):
    """Leaves plain scalars as text, for the schema to convert: YAML's own rules make `2024_01` a number."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in rules if tag.endswith((":null", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        """Aliases may form a loop, or multiply without end."""
        unvisited, count = [node], 0
        while unvisited:
            value = unvisited.pop().value
            if isinstance(value, list):
                unvisited += [part for item in value for part in (item if isinstance(item, tuple) else [item])]
                count += len(value)
            if count > _MOST_VALUES:
                raise yaml.MarkedYAMLError(problem=f"its aliases loop, or give over {_MOST_VALUES:,} values")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name} is set twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def from_words(words: Sequence[str]) -> Settings:
    """The settings in a command line: an optional YAML file, then `key=value` words."""
    settings: Settings = {}
    for index, word in enumerate(words):
        key, equals, text = word.partition("=")
        if index == 0 and (not equals or os.path.isfile(word)):
            settings.update(from_file(Path(word)))
        elif not equals:
            raise UserError(f"'{word}' is not key=value; only the first argument may be a config file")
        elif text.lstrip().startswith(("[", "{")) and key not in ("run_dir", "init_from"):
            settings.update(from_mapping({key: _parse(text, word)}))
        else:
            settings.update(from_mapping({key: None if text in ("", "null", "~") else text}))
    return settings


def from_file(path: Path) -> Settings:
    try:
        content = _parse(path.read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"cannot read the config {path}: {error.strerror}; give a YAML file or key=value") from error
    if content is None:
        raise UserError(f"the config {path} is empty; write settings into it, or leave it out for the defaults")
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a config: it should hold `key: value` lines, as --print-config shows")
    return from_mapping(content, f" in {path}")


def from_mapping(mapping: Mapping[str, Any], where: str = "") -> Settings:
    """Flatten nested or dotted keys, refusing unknown ones."""
    return dict(_walk(mapping, "", where))


def _walk(mapping: Mapping[str, Any], prefix: str, where: str) -> Iterator[tuple[str, Any]]:
    for name, value in mapping.items():
        key = f"{prefix}{name}"
        if key in FIELDS:
            yield key, _plain(value)
        elif key not in _SECTIONS:
            raise UserError(f"unknown config key '{key}'{where}; {_suggest(key)}")
        elif isinstance(value, Mapping | None):
            yield from _walk(value or {}, f"{key}.", where)
        else:
            example = next(field for field in FIELDS if field.startswith(f"{key}."))
            raise UserError(f"'{key}'{where} is a section, not a value; set a key in it, such as {example}")


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse(text: str | bytes, name: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{name}{line}: {error.problem}; correct the YAML") from error
    except RecursionError as error:
        raise UserError(f"{name[:80]} is nested too deeply; correct the YAML") from error
    except yaml.YAMLError as error:
        raise UserError(f"{name} is not a YAML config: it is not UTF-8 text") from error


def _suggest(key: str) -> str:
    leaf = key.rpartition(".")[2]
    if leaf in _RETURNN:
        return f"that is RETURNN's name, and ours is {_RETURNN[leaf]}"
    if leaf.startswith("horovod_"):
        return "RETURNN's horovod_* options are sync.reduce_type and sync.sync_step here, and data is always sharded"

    def likeness(field: str) -> float:
        pairs = [(key, field), (leaf, field.rpartition(".")[2])]
        return sum(difflib.SequenceMatcher(None, ours, theirs).ratio() for ours, theirs in pairs)

    return f"did you mean {max(FIELDS, key=likeness)}? (--help lists every key)"


def build(settings: Mapping[str, Any]) -> Config:
    """The defaults, with `settings` on top."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(
            str(part) for part in first["loc"] if not re.search(r"\[|constrained", str(part))
        )  # without a union's branch
        problem = first["msg"].replace("Input should", "it should").partition(", unable to")[0]
        if key.startswith("data.") and first["type"] in ("extra_forbidden", "missing", "model_type"):
            problem = "an entry should be a path or {path: ..., weight: ...}"
        raise UserError(f"bad value {first['input']!r} for {key}: {problem}") from error


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def reference() -> list[tuple[str, str, str]]:
    """Each key with its default and meaning."""
    rows = []
    for key, field in FIELDS.items():
        meaning = field.description
        if get_origin(field.annotation) is Literal:
            meaning += f" One of: {', '.join(map(_as_typed, get_args(field.annotation)))}."
        rows.append((key, _as_typed(field.default), meaning))
    return rows


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
