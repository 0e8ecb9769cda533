"""Merges a spec file with those it extends, and remembers where each part was written."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from pdfsm.fsm.spec import Hook, Spec, SpecError, Transition, unknown
from pdfsm.fsm.spec_file import SpecFile


class Row(NamedTuple):
    """A transition out of one state, and its place in its file."""

    source: str
    transition: Transition
    path: Path
    key: str
    hooks: Mapping[str, tuple[Path, str]] = {}
    """Where the hook stands that added each `.do=name` or `.emit=name`."""

    @property
    def case(self) -> tuple[str, str, frozenset[str], frozenset[str]]:
        each = self.transition
        return self.source, each.on, frozenset(each.if_), frozenset(each.unless)


class Merged:
    def __init__(self, files: Sequence[SpecFile]) -> None:
        """`files` begins with the base that extends nothing."""
        self.files, self.path = files, files[-1].path
        self.table: dict[str, Any] = {"sets": {}, "signals": {}, "states": {}, "timeouts": {}, "events": []}
        self.rows: list[Row] = []
        self.origins: dict[str, Path] = {}
        self.ignored_elsewhere: list[str] = []
        self.hooks = [
            (path, f"hooks[{number}]", hook)
            for path, table in files
            for number, hook in enumerate(msgspec.convert(table.get("hooks", []), list[Hook]))
        ]
        # Sets come first, so that a child's set also applies to the transitions of its base.
        for path, table in files:
            self._replace(path, table)
        signals: set[str] = set()
        for path, table in files:
            signals.update(table.get("signals", {}))
            rows = self._rows_of(path, table)
            self._add_rows(rows)
            self._drop_handled_ignores(rows)
            self._add_states(path, table.get("states", {}))
            self._add_ignores(path, table.get("ignore", {}))
            self._note_cases(path, signals)

    def spec(self) -> Spec:
        for key in ("name", "initial"):
            if key not in self.table:
                raise SpecError(self.path, "top level", f"Object missing required field `{key}`")
        transitions = tuple(
            msgspec.structs.replace(rows[0].transition, sources=tuple(row.source for row in rows))
            for rows in self.grouped()
        )
        spec = msgspec.convert({**self.table, "transitions": ()}, Spec)
        spec = msgspec.structs.replace(spec, transitions=transitions)
        for name, state in spec.states.items():
            more = [
                each for each in self.ignored_elsewhere if not (state.final or spec.always_takes(name, each))
            ]
            spec.states[name] = msgspec.structs.replace(state, ignore=tuple(sorted({*state.ignore, *more})))
        return spec

    def locate(self, key: str) -> tuple[Path, str]:
        """The file and key behind a key of the merged spec, as `validation.problems` gives them."""
        plain = key.partition("=")[0]
        if found := re.fullmatch(r"transitions\[(\d+)\](.*)", plain):
            row = self.grouped()[int(found[1])][0]
            if hook := row.hooks.get(key.partition("]")[2]):
                return hook
            return row.path, row.key + found[2]
        candidates = (key, plain, plain.rpartition(".")[0])
        path = next((self.origins[each] for each in candidates if each in self.origins), self.path)
        has_table = any(file.path == path and "ignore" in file.table for file in self.files)
        return path, "ignore" if has_table and plain.endswith(".ignore") else plain

    def grouped(self) -> list[list[Row]]:
        return [list(rows) for _, rows in itertools.groupby(self._hooked_rows(), lambda row: row[1:])]

    def _hooked_rows(self) -> list[Row]:
        """Hooks come last, so that they also reach what a later file adds or replaces."""
        rows = list(self.rows)
        for path, key, hook in self.hooks:
            for index in self._matches(hook, path, key):
                each = (row := rows[index]).transition
                # The request's final event must be its last.
                emit = each.emit if hook.emit is None else (hook.emit, *each.events)
                added = {f".do={name}": (path, f"{key}.do") for name in hook.do}
                rows[index] = row._replace(
                    transition=msgspec.structs.replace(each, do=each.do + hook.do, emit=emit),
                    hooks={**row.hooks, **added, f".emit={hook.emit}": (path, f"{key}.emit")},
                )
        return rows

    def _matches(self, hook: Hook, path: Path, key: str) -> list[int]:
        sources = [source for name in hook.sources for source in self.table["sets"].get(name, [name])]
        for field, kind, names in (
            ("from", "state", sources),
            ("to", "state", [hook.to]),
            ("on", "signal", [hook.on]),
        ):
            for name in names:
                if name is not None and name not in self.table[f"{kind}s"]:
                    raise SpecError(path, f"{key}.{field}", unknown(kind, name, self.table[f"{kind}s"]))
        found = [
            index
            for index, row in enumerate(self.rows)
            if row.source in (sources or [row.source])
            and hook.on in (None, row.transition.on)
            and hook.to in (None, row.transition.to)
        ]
        if not found:
            raise SpecError(path, key, f"matches no transition of {self.table['name']}")
        return found

    def _replace(self, path: Path, table: dict[str, Any]) -> None:
        for key in table.keys() & {"version", "name", "about", "initial"}:
            self.table[key], self.origins[key] = table[key], path
        self.table["events"] += table.get("events", [])
        for section in ("sets", "signals", "timeouts"):
            for name, entry in table.get(section, {}).items():
                self.table[section][name], self.origins[f"{section}.{name}"] = entry, path

    def _rows_of(self, path: Path, table: dict[str, Any]) -> list[Row]:
        return [
            Row(source, each, path, f"transitions[{index}]")
            for index, each in enumerate(msgspec.convert(table.get("transitions", []), list[Transition]))
            for name in each.sources
            for source in self.table["sets"].get(name, [name])
        ]

    def _add_rows(self, rows: list[Row]) -> None:
        inherited = {row.case: index for index, row in reversed(list(enumerate(self.rows)))}
        contested = {case[:2] for case in inherited}
        first: list[Row] = []
        last: list[Row] = []
        for row in rows:
            self.origins.setdefault(f"signals.{row.transition.on}", row.path)
            if row.case in inherited:
                self.rows[inherited.pop(row.case)] = row
            elif row.transition.guarded and row.case[:2] in contested:
                first.append(row)
            else:
                last.append(row)
        self.rows = [*first, *self.rows, *last]

    def _drop_handled_ignores(self, rows: list[Row]) -> None:
        for row in rows:
            state = self.table["states"].get(row.source, {})
            if not row.transition.guarded and "ignore" in state:
                state["ignore"] = [name for name in state["ignore"] if name != row.transition.on]

    def _add_ignores(self, path: Path, given: dict[str, list[str]]) -> None:
        for key, signals in given.items():
            if key == "elsewhere":
                self.ignored_elsewhere += signals
                self.origins |= {
                    f"states.{state}.ignore={each}": path
                    for state in self.table["states"]
                    for each in signals
                }
            elif key in (known := [*self.table["states"], *self.table["sets"]]):
                self._add_states(path, {key: {"ignore": signals}})
            else:
                raise SpecError(path, f"ignore.{key}", unknown("state", key, [*known, "elsewhere"]))

    def _add_states(self, path: Path, given: dict[str, Any]) -> None:
        sets = self.table["sets"]
        for name, entry in [(each, given[key]) for key in given for each in sets.get(key, [key])]:
            state, key = self.table["states"].setdefault(name, {}), f"states.{name}"
            if key not in self.origins or entry.get("final", state.get("final")):
                self.origins[key] = path
            for field, value in entry.items():
                if isinstance(value, list):
                    state[field] = list(dict.fromkeys([*state.get(field, []), *value]))
                    self.origins |= {f"{key}.{field}={item}": path for item in value}
                else:
                    state[field], self.origins[f"{key}.{field}"] = value, path
            for signal in filter(None, [entry.get("lease"), *entry.get("deadlines", [])]):
                self.origins[f"{key}={signal}"] = path

    def _note_cases(self, path: Path, signals: set[str]) -> None:
        """What a state does with a signal is up to the first file that knows both."""
        for state, signal in itertools.product(self.table["states"], signals):
            self.origins.setdefault(f"states.{state}={signal}", path)
