"""Reading a large dict, written as JSON or as a Python literal, without executing anything."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

#: Strings and comments, so that the brackets inside them are passed over, then brackets.
_TOKEN = re.compile(r"""'[^'\\\n]*(?:\\.[^'\\\n]*)*'|"[^"\\\n]*(?:\\.[^"\\\n]*)*"|#.*|([\[({])|([\])}])""")


def dict_items(text: str) -> Iterator[tuple[Any, Any]]:
    """Yield the items of a dict whose values are lists or dicts. Raises ValueError for any other text."""
    try:
        yield from json.loads(text, object_pairs_hook=_unique).items()
    except json.JSONDecodeError:
        yield from _python_items(text)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key} comes twice")
        found[key] = value
    return found


def _python_items(text: str) -> Iterator[tuple[Any, Any]]:
    """Parse one item at a time, since a syntax tree of the whole text would take 40 times its size."""
    depth, start = 0, text.index("{") + 1
    for token in _TOKEN.finditer(text):
        depth += bool(token[1]) - bool(token[2])
        if token[2] and depth == 1:
            yield from _parsed(text[start : token.end()]).items()
            start = token.end()
    if text[start:].strip().lstrip(",").strip() != "}":
        raise ValueError("it is cut short, or does not end with a list and a closing brace")


def _parsed(item: str) -> dict[Any, Any]:
    item = item.lstrip().removeprefix(",").replace("\n(-inf,", "\n(-1e999,")  # RETURNN prints scores with %f
    try:
        return ast.literal_eval("{" + item + "}")
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"{' '.join(item[:200].split())[:40]!r} is not a literal") from error
