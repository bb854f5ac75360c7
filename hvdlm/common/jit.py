"""Loops that NumPy cannot express are compiled by Numba, once for each installation."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Indices are checked, so a damaged file cannot crash the process. Sums may be reordered, to use vectors."""
    options: dict[str, Any] = {"nogil": True, "boundscheck": True, "fastmath": {"reassoc", "contract"}}
    try:
        return cast(Function, numba.njit(function, cache=True, **options))
    except RuntimeError:  # neither the installation nor the user's home is writable
        return cast(Function, numba.njit(function, **options))
