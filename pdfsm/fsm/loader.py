"""Finds a spec and those it extends, and refuses one that could hang or leave something unsaid."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from pdfsm.fsm import spec_file, validation
from pdfsm.fsm.functions import Functions
from pdfsm.fsm.merging import Merged
from pdfsm.fsm.record import Record
from pdfsm.fsm.spec import VERSION, Spec, SpecError, unknown

_PACKAGE = Path(__file__).resolve().parent.parent


def shipped_specs(version: int = VERSION) -> Path:
    """Inside the package when installed from a wheel, and beside it in a checkout."""
    specs = _PACKAGE / "specs" if (_PACKAGE / "specs").is_dir() else _PACKAGE.parent / "specs"
    return specs if version == VERSION else specs / f"v{version}"


def is_shipped(path: Path) -> bool:
    return shipped_specs() in path.parents


def version_in(folder: Path, name: str) -> int | None:
    """Of the folder's file of that name, if it has one."""
    own = folder / f"{name}.toml"
    return spec_file.read(own).table["version"] if own.exists() or own.is_symlink() else None


def merge(name: str, folder: Path, version: int = VERSION) -> Merged:
    """Files of that version in `folder` come first, as bases too: one `send.toml` changes every sender."""
    files: list[spec_file.SpecFile] = []
    while name:
        child, found = files[0].path if files else folder, version_in(folder, name)
        is_own = found == version and not (files and name == child.stem)
        path = (folder if is_own else shipped_specs(version)) / f"{name}.toml"
        if found not in (None, version) and not path.exists():
            raise SpecError(
                folder / path.name, "version", f"must be {version}, since {child.name} extends it"
            )
        if not path.exists():
            known = {each.stem for place in (folder, path.parent) for each in place.glob("[!.]*.toml")}
            problem = f"there is no {name}.toml in {folder} or among the shipped specs"
            raise SpecError(child, "extends", f"{problem}: {unknown('spec', name, known)}")
        if any(path.samefile(file.path) for file in files):
            names = [*(file.path.stem for file in reversed(files)), name]
            raise SpecError(child, "extends", f"goes in a circle: {' extends '.join(names)}")
        files.insert(0, spec_file.read(path))
        name = files[0].table.get("extends", "")
    return Merged(files)


def validate(
    merged: Merged, record: type[Record], timeouts: Collection[str], functions: Functions | None = None
) -> Spec:
    spec, functions = merged.spec(), functions or Functions(merged.path.parent)
    for key, problem in validation.problems(spec, record, timeouts, functions):
        path, place = merged.locate(key)
        own = [file.path for file in merged.files if not is_shipped(file.path)]
        # The shipped specs are valid by themselves, so what breaks one is the user's file.
        if own and path not in own:
            path, place = own[-1], f"{place} of the shipped {path.name}"
        raise SpecError(path, place, problem)
    return spec
