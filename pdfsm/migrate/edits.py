"""Carries a user's edits of a spec over to the next version's, or names one that has no counterpart.

It is a three-way merge of the released spec, the user's copy and the current spec.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec

from pdfsm.fsm.loader import is_shipped
from pdfsm.fsm.merging import Merged, Row
from pdfsm.fsm.spec import VERSION, Hook, SpecError, State, Transition
from pdfsm.fsm.spec_file import SpecFile
from pdfsm.migrate.names import ADDED_UNLESS, RENAMES

_T = TypeVar("_T", bound=Hashable)
_Table = dict[str, Any]
_GONE = " (of an older version)"
_PLAIN_STATE = msgspec.to_builtins(State())
# The kind of name that each key holds.
_KINDS = {
    **dict.fromkeys(["on", "restart", "deadlines", "lease", "ignore"], "signal"),
    **dict.fromkeys(["if", "unless", "when", "while"], "guard"),
    "do": "action",
    "holds": "resource",
}


def carry_over(released: Merged, edited: Merged, current: Merged) -> Merged:
    # An edited set is applied to both, so that it also reaches the transitions that the old version lacks.
    old_sets, own_sets, new_sets = (each.table["sets"] for each in (released, edited, current))
    sets = {
        name: _merge_lists(old_sets[name], states, new_sets.get(name, states)) or states
        for name, states in own_sets.items()
        if states != old_sets.get(name, states)
    }
    layers = [
        SpecFile(edited.files[-1].path, {"sets": each})
        for each in (sets, {name: own_sets[name] for name in sets})
    ]
    return _WithEdits([*current.files, layers[0]], Merged([*released.files, layers[1]]), edited)


class _WithEdits(Merged):
    def __init__(self, layers: Sequence[SpecFile], released: Merged, edited: Merged) -> None:
        super().__init__(layers)
        self._released, self._edited, self._version = released, edited, released.table["version"]
        self._names = {
            kind: dict(names) for kind, names in RENAMES[self._version][released.table["name"]].items()
        }
        for name in edited.table["signals"].keys() - released.table["signals"].keys():
            if name in self.table["signals"]:  # The user had this name first.
                self._names.setdefault("signal", {})[name] = f"own_{name}"
        self.files = [*layers[:-1], *(file for file in edited.files if not is_shipped(file.path))]
        self._taken = Merged(layers[:-1]).table["states"]
        self._apply()
        self._add_own()

    def locate(self, key: str) -> tuple[Path, str]:
        """The shipped files are valid, so a mistake that shows in them stands in an edited file."""
        path, place = super().locate(key)
        if not is_shipped(path) and not place.startswith(("signals", "states")):
            return path, place
        section, *rest = key.split(".")
        if section == "signals":
            names = self._edited.table["signals"]
            rest[0] = next((name for name in names if self._name("signal", name) == rest[0]), rest[0])
        elif section.startswith("transitions"):
            section = place.partition(".")[0]
            cases = {row.case for row in self.rows if (row.path, row.key) == (path, section)}
            found = (
                at
                for at, rows in enumerate(self._edited.grouped())
                for row in rows
                if self._translated(row).case in cases
            )
            if (index := next(found, None)) is None:
                return self._own_file(), f"in this release's {path.name}, {place}"
            section = f"transitions[{index}]"
        path, place = self._edited.locate(".".join([section, *rest]))
        return self._own_file() if is_shipped(path) else path, place

    def _own_file(self) -> Path:
        return self.files[-1].path

    def _add_own(self) -> None:
        """What only a user's files have."""
        own, sets = self._edited.table, self._edited.table["sets"]
        self.table["timeouts"] |= own["timeouts"]
        self.table["events"] += own["events"]
        self.origins |= {
            key: path for key, path in self._edited.origins.items() if key.startswith("timeouts.")
        }
        for path, key, hook in self._edited.hooks:
            sources = tuple(source for name in hook.sources for source in sets.get(name, [name]))
            table = self._renamed(msgspec.to_builtins(hook)) | {"from": sources}
            if str(table["on"]).endswith(_GONE):
                self._refuse(key, f"the signal {hook.on!r} is gone", path)
            self.hooks.append((path, key, msgspec.convert(table, Hook)))
        for name, state in self.table["states"].items():
            taken = {
                row.transition.on for row in self.rows if row.source == name and not row.transition.guarded
            }
            listed = own["states"].get(name, {}).get("ignore", ())
            state["ignore"] = [each for each in state["ignore"] if each not in taken or each in listed]

    def _apply(self) -> None:
        old, own, new = (msgspec.to_builtins(each.spec()) for each in (self._released, self._edited, self))
        if own["name"] != old["name"]:
            raise SpecError(self._own_file(), "name", f"must be {old['name']!r}")
        table = self.table
        tops = [{key: each[key] for key in ("about", "initial")} for each in (old, own, new)]
        table |= self._fields("", tops[0], tops[1], tops[2])
        table["signals"] = self._section("signals", "signal", old, own, new)
        table["states"] = self._section("states", "state", old, own, new)
        self._order_votes(old["signals"], own["signals"])
        old_rows, own_rows = _by_cause(self._released.rows), _by_cause(self._edited.rows)
        for cause in old_rows | own_rows:
            if _effects(old_rows[cause]) != _effects(own_rows[cause]):
                self._transitions(*cause, old_rows[cause], own_rows[cause])

    def _refuse(self, key: str, why: str, path: Path | None = None) -> NoReturn:
        problem = f"this edit has no counterpart in this release: {why}"
        path = path or self._edited.locate(key)[0]
        raise SpecError(
            self._own_file() if is_shipped(path) else path,
            key,
            f"{problem}. Undo it, or write it for format version {VERSION}",
        )

    def _name(self, kind: str, name: Any) -> Any:
        names = self._names.get(kind, {})
        return (names[name] or name + _GONE) if name in names else name

    def _renamed(self, table: _Table) -> _Table:
        renamed = {
            field: tuple(self._name(_KINDS.get(field, ""), each) for each in value)
            if isinstance(value, list | tuple)
            else self._name(_KINDS.get(field, ""), value)
            for field, value in table.items()
        }
        if "ignore" in renamed:
            renamed["ignore"] = tuple(name for name in renamed["ignore"] if not name.endswith(_GONE))
        return renamed

    def _section(self, section: str, kind: str, *specs: _Table) -> _Table:
        old, own, new = (spec[section] for spec in specs)
        merged = dict(new)
        for name in old | own:
            key, new_name = f"{section}.{name}", self._name(kind, name)
            if old.get(name) == own.get(name):
                continue
            if name not in old and kind == "state" and new_name in new and name not in self._taken:
                merged[name] = self._fields(f"{key}.", _PLAIN_STATE, own[name], new[name])  # It joined a set.
            elif name not in old:
                if new_name in new:
                    self._refuse(key, f"it has a {kind} {new_name!r} of its own")
                merged[new_name] = self._renamed(own[name])
            elif new_name not in new:
                if name not in own or {**own[name], "about": ""} != {**old[name], "about": ""}:
                    self._refuse(key, f"the {kind} {name!r} is gone")
            elif name not in own:
                del merged[new_name]
            else:
                merged[new_name] = self._fields(f"{key}.", old[name], own[name], new[new_name])
        return merged

    def _order_votes(self, *signals: _Table) -> None:
        """Of the votes that are agreed in one poll, the first one listed fires first."""
        table = self.table
        old, own = ([self._name("signal", name) for name in each if each[name]["agree"]] for each in signals)
        if old != own:
            kept = [name for name, signal in table["signals"].items() if signal["agree"] and name in own]
            # Votes that only this release has keep their places.
            order = iter(name for name in own if name in kept)
            names = [next(order) if name in kept else name for name in table["signals"]]
            table["signals"] = {name: table["signals"][name] for name in names}

    def _fields(self, prefix: str, old: _Table, own: _Table, new: _Table, path: Path | None = None) -> _Table:
        merged, old, own = dict(new), self._renamed(old), self._renamed(own)
        for field in own:
            if field == "from" or own[field] == old[field]:
                continue
            if field in ("holds", "may_hold", "deadlines", "ignore", "restart"):
                kept = (name for name in new[field] if name in own[field] or name not in old[field])
                added = (name for name in own[field] if name not in old[field])
                merged[field] = tuple(dict.fromkeys([*kept, *added]))
                if field in ("deadlines", "restart") and (gone := {*old[field]} - {*own[field], *new[field]}):
                    self._refuse(prefix + field, f"it does not list {min(gone)!r} here", path)
            elif field == "do":
                merged[field] = _merge_lists(old[field], own[field], new[field])
                if merged[field] is None:
                    self._refuse(prefix + field, f"its actions here are {list(new[field])}", path)
            elif field == "about" or new[field] in (old[field], own[field]):
                merged[field] = own[field]
            else:
                self._refuse(
                    prefix + field,
                    f"it has {new[field]!r} here, where version {self._version} had {old[field]!r}",
                    path,
                )
        return merged

    def _transitions(self, source: str, signal: str, old: list[Row], own: list[Row]) -> None:
        """Merges the transitions on one signal out of one state."""
        changed = [row for row in own if _effects([row])[0] not in _effects(old)]
        key = changed[0].key if changed else f"transitions (on {signal!r} in {source})"
        path = changed[0].path if changed else self._own_file().with_name(old[0].path.name)
        path, cause = path if path.exists() else self._own_file(), (source, self._name("signal", signal))
        if cause[1].endswith(_GONE):
            self._refuse(key, f"the signal {signal!r} is gone", path)
        old_cases, own_cases = ({self._translated(row).case: row for row in rows} for rows in (old, own))
        if len(own_cases) < len(own):
            problem = f"can never fire in {source}: an earlier transition on {signal!r} has the same guards"
            raise SpecError(self._own_file(), own[-1].key, problem)
        rows = self.rows
        new_cases = {row.case: row for row in rows if row.case[:2] == cause}
        cases = _merge_lists(list(old_cases), list(own_cases), list(new_cases))
        if cases is None:
            self._refuse(key, f"it has other cases of {cause[1]!r} in {cause[0]}", path)
        merged = {case: new_cases.get(case) or self._translated(own_cases[case]) for case in cases}
        for case, row in own_cases.items():
            if case in old_cases and _effects([row]) == _effects([old_cases[case]]):
                continue
            if (case in old_cases) != (case in new_cases):
                self._refuse(row.key, f"it has other cases of {cause[1]!r} in {cause[0]}", path)
            if case in old_cases:
                tables = (
                    msgspec.to_builtins(each.transition) for each in (old_cases[case], row, merged[case])
                )
                transition = msgspec.convert(
                    self._fields(f"{row.key}.", next(tables), next(tables), next(tables), path), Transition
                )
                merged[case] = row._replace(transition=transition)
        rows[:] = [*(row for row in rows if row.case[:2] != cause), *merged.values()]

    def _translated(self, row: Row) -> Row:
        table = self._renamed(msgspec.to_builtins(row.transition))
        table["unless"] += ADDED_UNLESS.get(
            (self._version, self._released.table["name"], table["on"], table["if"]), ()
        )
        return row._replace(transition=msgspec.convert(table, Transition))


def _by_cause(rows: Sequence[Row]) -> defaultdict[tuple[str, str], list[Row]]:
    found = defaultdict(list)
    for row in rows:
        found[row.source, row.transition.on].append(row)
    return found


def _effects(rows: Sequence[Row]) -> list[object]:
    return [msgspec.structs.replace(row.transition, sources=(), about="") for row in rows]


def _merge_lists(old: Sequence[_T], own: Sequence[_T], new: Sequence[_T]) -> list[_T] | None:
    """Applies to `new` what turned `old` into `own`. None if that touches what `new` has changed."""
    if list(new) in (list(old), list(own)):
        return list(own)
    removed = set(old) - set(own)
    if not removed <= set(new) or [x for x in own if x in old] != [x for x in old if x in own]:
        return None
    merged = [each for each in new if each not in removed]
    for index, each in enumerate(own):
        if each not in old and each not in merged:
            later = (merged.index(other) for other in own[index + 1 :] if other in merged)
            merged.insert(next(later, len(merged)), each)
    return merged
