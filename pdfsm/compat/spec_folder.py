"""Reads a user's folder of specs, of either format version. What it lacks comes from the shipped ones."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from pathlib import Path

from pdfsm.compat import v1_names
from pdfsm.compat.v1_edits import carry_over
from pdfsm.fsm import loader, spec_file
from pdfsm.fsm.merging import Merged
from pdfsm.fsm.spec import VERSION, Spec, SpecError

LIFECYCLES = (
    "kv_send", "kv_fan_out", "kv_receive", "embedding_send", "embedding_receive",
    "transfer", "recv_buffer", "peer", "room", "route",
)  # fmt: skip


def read_folder(folder: Path) -> dict[str, Merged]:
    """The lifecycles of this release, for `loader.validate`. Edits to version 1 files are carried over."""
    if not any(folder.glob("[!.]*.toml")):
        raise SpecError(folder, "folder", "holds no *.toml file" if folder.is_dir() else "does not exist")
    found = {name: _read(name, folder) for name in LIFECYCLES}
    used = {file.path.name for merged in found.values() for file in merged.files}
    for path, table in _spec_files(folder):
        if table["version"] == VERSION and not (path.name in used or _shipped(path.stem).exists()):
            problem = f"no spec extends it, and the lifecycles are {', '.join(LIFECYCLES)}"
            nearest = difflib.get_close_matches(path.stem, [*LIFECYCLES, "send", "receive"], 1, 0.0)[0]
            raise SpecError(path, "file", f"would have no effect: {problem}. The nearest is {nearest}.toml")
    _check_timeouts(found.values())
    return found


def _check_timeouts(lifecycles: Iterable[Merged]) -> None:
    """One name means one length in the whole folder."""
    seen: dict[str, tuple[float, Path]] = {}
    for merged in lifecycles:
        for name, value in merged.table["timeouts"].items():
            path = merged.origins[f"timeouts.{name}"]
            if seen.setdefault(name, (value, path))[0] != value:
                raise SpecError(path, f"timeouts.{name}", f"is {seen[name][0]} in {seen[name][1].name}")


def read_folder_v1(folder: Path | None) -> dict[str, Spec]:
    """The lifecycles of a version 1 trace: the folder's version 1 files as they are, or the frozen ones."""
    paths = [
        *loader.shipped_specs().glob("v1/*.toml"),
        *(sorted(folder.glob("[!.]*.toml")) if folder else ()),
    ]
    specs = [Merged([file]).spec() for file in map(spec_file.read, paths) if file.table["version"] == 1]
    return {spec.name: spec for spec in specs}


def _read(name: str, folder: Path) -> Merged:
    base = loader.find("kv_send", folder)
    if name == "kv_fan_out" and not (folder / f"{name}.toml").exists() and _is_version_1(base):
        # Version 1 had no fan-out, and nothing can extend a file of that version.
        return loader.merge(_shipped(name), loader.shipped_specs())
    merged = loader.merge(loader.find(name, folder), folder)
    old_name = v1_names.FILES.get(name, name)
    if old_name != name and (old_path := folder / f"{old_name}.toml").exists():
        if (folder / f"{name}.toml").exists():
            raise SpecError(old_path, "file", f"is replaced by {name}.toml beside it. Keep one of them")
        merged = loader.merge(old_path, folder)
        if merged.table["version"] == VERSION:
            raise SpecError(old_path, "file", f"is called {name}.toml in version {VERSION}")
    if merged.table["version"] == VERSION:
        return merged
    if merged.path.stem != old_name or not _frozen(old_name).exists():
        raise SpecError(merged.path, "version", f"must be {VERSION}, since version 1 had no such file")
    released = Merged([spec_file.read(_frozen(old_name))])
    return carry_over(released, merged, loader.merge(_shipped(name), folder))


def _spec_files(folder: Path) -> Iterator[spec_file.SpecFile]:
    """Skips other TOML files. One that a lifecycle needs is refused where it is needed."""
    for path in sorted(folder.glob("[!.]*.toml")):
        with contextlib.suppress(SpecError):
            yield spec_file.read(path)


def _is_version_1(path: Path) -> bool:
    return bool(spec_file.read(path).table["version"] == 1)


def _shipped(name: str) -> Path:
    return loader.shipped_specs() / f"{name}.toml"


def _frozen(name: str) -> Path:
    return loader.shipped_specs() / "v1" / f"{name}.toml"
