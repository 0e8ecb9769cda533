"""Reads a lifecycle from a folder that has files of older versions, one version after the other."""

from __future__ import annotations

from pathlib import Path

from pdfsm.fsm import loader
from pdfsm.fsm.merging import Merged
from pdfsm.fsm.spec import VERSION, Spec, SpecError
from pdfsm.migrate.edits import carry_over
from pdfsm.migrate.names import FILES_OF_1


def read(name: str, folder: Path, version: int = VERSION) -> Merged:
    """As `version` has it: the folder's files of that version, with the edits of its older ones."""
    if (found := loader.version_in(folder, name)) is not None and found < version and not _has(found, name):
        raise SpecError(
            folder / f"{name}.toml", "version", f"must be {VERSION}, since version {found} had no such file"
        )
    merged, old_name = (
        loader.merge(name, folder, version),
        FILES_OF_1.get(name, name) if version == 2 else name,
    )
    if version == 1 or not _has(version - 1, old_name):
        return merged
    if old_name != name and (found := loader.version_in(folder, old_name)) is not None:
        path = folder / f"{old_name}.toml"
        if (folder / f"{name}.toml").exists():
            raise SpecError(path, "file", f"is replaced by {name}.toml beside it. Keep one of them")
        if found != 1:
            raise SpecError(path, "file", f"is called {name}.toml in version {found}")
    edited = read(old_name, folder, version - 1)
    if all(loader.is_shipped(file.path) for file in edited.files):
        return merged
    released = loader.merge(old_name, loader.shipped_specs(version - 1), version - 1)
    return carry_over(released, edited, merged)


def read_all(folder: Path | None, version: int) -> dict[str, Spec]:
    """The lifecycles that a trace of an older version is replayed against."""
    shipped = loader.shipped_specs(version)
    return {
        path.stem: read(path.stem, folder or shipped, version).spec()
        for path in shipped.glob("*.toml")
        if path.stem not in ("send", "receive")
    }


def _has(version: int, name: str) -> bool:
    return (loader.shipped_specs(version) / f"{name}.toml").exists()
