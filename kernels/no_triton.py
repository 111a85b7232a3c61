"""Stands in for Triton where it is not installed, so that the kernel modules still import."""

from types import SimpleNamespace
from typing import Any


def _jit(function: Any = None, **options: Any) -> Any:
    return function or _jit


triton: Any = SimpleNamespace(jit=_jit)
tl: Any = SimpleNamespace(constexpr=lambda value: SimpleNamespace(value=value))
