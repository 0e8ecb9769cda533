"""Reads a user's folder of specs, of either format version. What it lacks comes from the shipped ones."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path

from pdfsm.fsm import loader, spec_file
from pdfsm.fsm.merging import Merged
from pdfsm.fsm.spec import VERSION, Spec, SpecError
from pdfsm.migrate import v1_names
from pdfsm.migrate.v1_edits import carry_over

LIFECYCLES = (
    "kv_send", "kv_fan_out", "kv_receive", "embedding_send", "embedding_receive",
    "transfer", "recv_buffer", "peer", "room", "route",
)  # fmt: skip
_SPEC_KEYS = {"extends", "initial", "transitions", "signals", "states", "hooks"}


def read_folder(folder: Path) -> dict[str, Merged]:
    """The lifecycles of this release, for `loader.validate`. Edits to version 1 files are carried over."""
    if not folder.is_dir():
        raise SpecError(folder, "folder", "does not exist")
    found = {name: _read(name, folder) for name in LIFECYCLES}
    _refuse_lost_specs(folder, found)
    _check_timeouts(found.values())
    return found


def skipped_files(folder: Path, lifecycles: Mapping[str, Merged]) -> list[Path]:
    """What looks like a spec, in the folder or one level down, and is part of no lifecycle."""
    used = {file.path for merged in lifecycles.values() for file in merged.files}
    paths = [*folder.glob("[!.]*"), *folder.glob("[!.]*/[!.]*")]
    return sorted(each for each in paths if ".toml" in each.name.lower() and each not in used)


def _refuse_lost_specs(folder: Path, lifecycles: Mapping[str, Merged]) -> None:
    """Backups and other programs' TOML files may stand beside the specs."""
    skipped = skipped_files(folder, lifecycles)
    for path in (each for each in skipped if each.parent == folder):
        stem = path.name.lower().removesuffix(".txt").removesuffix(".toml")
        if path.suffix == ".toml" and not _shipped(path.stem).exists():
            _refuse_if_spec(path)
        elif _shipped(stem).exists() and not (folder / f"{stem}.toml").exists():
            raise SpecError(path, "file", f"would have no effect: rename it to {stem}.toml")
    if not set(folder.glob("[!.]*.toml")) - set(skipped):
        names = ", ".join(str(each.relative_to(folder)) for each in skipped)
        problem = f"gives no spec. It skips {names}" if skipped else "holds no *.toml file"
        raise SpecError(folder, "folder", f"{problem}. A spec is a file like kv_receive.toml, in this folder")


def _refuse_if_spec(path: Path) -> None:
    """A file that cannot be read may be one."""
    if spec_file.parse(path).keys() & _SPEC_KEYS:
        spec_file.read(path)
        problem = f"no spec extends it, and the lifecycles are {', '.join(LIFECYCLES)}"
        nearest = difflib.get_close_matches(path.stem, [*LIFECYCLES, "send", "receive"], 1, 0.0)[0]
        raise SpecError(path, "file", f"would have no effect: {problem}. The nearest is {nearest}.toml")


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


def _is_version_1(path: Path) -> bool:
    return bool(spec_file.read(path).table["version"] == 1)


def _shipped(name: str) -> Path:
    return loader.shipped_specs() / f"{name}.toml"


def _frozen(name: str) -> Path:
    return loader.shipped_specs() / "v1" / f"{name}.toml"
