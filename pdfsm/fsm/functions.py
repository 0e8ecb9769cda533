"""Loads the guards and actions that a spec names as `module.function`, from `module.py` beside it."""

from __future__ import annotations

import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from pdfsm.fsm.spec import SpecError, unknown

UserFunction: TypeAlias = Callable[[Any], object]
_DEFERRING = inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction
_NEVER_RUNS = "is async or a generator, so its body would never run. Write it as a plain function"


def _run(function: UserFunction, request: object) -> object:
    """A decorator can hide from the loader what a function is."""
    result = function(request)
    if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        getattr(result, "close", bool)()
        raise TypeError(f"it {_NEVER_RUNS}")
    return result


class Functions:
    def __init__(self, folder: Path) -> None:
        self.found: dict[str, UserFunction] = {}
        self.sources: dict[str, bytes] = {}
        self._folder, self._modules = folder, dict[str, types.ModuleType]()

    def problem(self, name: str) -> str | None:
        """Loads it, or says why not."""
        stem, _, attribute = name.partition(".")
        files = [path.stem for path in self._folder.glob("[!.]*.py")]
        if stem not in files:
            return f"{unknown('module', stem, files)}. {name!r} needs {stem}.py in {self._folder}"
        members = vars(self._modules.get(stem) or self._load(stem))
        known = [each for each, member in members.items() if inspect.isfunction(member)]
        if not callable(function := members.get(attribute)):
            return f"in {stem}.py, {unknown('function', attribute, known)}"
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            return f"{name} must take one argument, a pdfsm.RequestView"
        if any(test(each) for test in _DEFERRING for each in (function, type(function).__call__)):
            return f"{name} {_NEVER_RUNS}"
        self.found[name] = functools.partial(_run, function)
        return None

    def _load(self, stem: str) -> types.ModuleType:
        """What runs is exactly what the ranks compare, so no cached bytecode is used."""
        path = self._folder / f"{stem}.py"
        try:
            source = self.sources[stem] = b"\n".join(path.read_bytes().splitlines())
            module = types.ModuleType(f"pdfsm_spec_{stem}_{hashlib.sha256(source).hexdigest()[:12]}")
            module.__file__, sys.modules[module.__name__] = str(path), module
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except Exception as error:
            raise SpecError(path, "file", f"cannot be loaded: {error!r}") from error
        self._modules[stem] = module
        return module
