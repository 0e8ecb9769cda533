"""Lets the checker take both branches of a user's guard, which its tiny requests might never turn."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from pdfsm._request_view import RequestView
from pdfsm.check.properties import Property, Violation
from pdfsm.fsm.functions import UserFunction
from pdfsm.fsm.machine import Machine
from pdfsm.fsm.spec import is_python

INVERTED = "pdfsm.check"
"""The key in `shared` that names the guard whose answers are turned round, or that exits."""


def guard_names(machine: Machine) -> list[str]:
    spec = machine.spec
    names = [name for each in spec.transitions for name in each.if_ + each.unless]
    names += [name for each in spec.signals.values() for name in (each.when, each.while_) if name]
    return sorted(set(filter(is_python, names)))


def invertible(machines: Mapping[str, Machine]) -> dict[str, Machine]:
    def wrapped(name: str, function: UserFunction) -> UserFunction:
        def call(request: RequestView) -> bool:
            if request.shared.get(INVERTED) == f"exit {name}":
                sys.exit(INVERTED)
            return bool(function(request)) != (request.shared.get(INVERTED) == name)

        return call

    return {
        spec: Machine(each.spec, each.record, {name: wrapped(name, f) for name, f in each.functions.items()})
        for spec, each in machines.items()
    }


def raise_violation(name: str, error: BaseException) -> None:
    if error.args != (INVERTED,):
        raise Violation(Property.NO_EXCEPTION, f"{name} raised {error!r}") from error
