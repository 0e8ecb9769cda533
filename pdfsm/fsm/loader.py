"""Finds a spec and those it extends, and refuses one that could hang or leave something unsaid."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from pdfsm.fsm import spec_file, validation
from pdfsm.fsm.functions import Functions
from pdfsm.fsm.merging import Merged
from pdfsm.fsm.record import Record
from pdfsm.fsm.spec import VERSION, Spec, SpecError, unknown


def shipped_specs() -> Path:
    """Inside the package when installed from a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / "specs" if (package / "specs").is_dir() else package.parent / "specs"


def find(name: str, folder: Path) -> Path:
    """The folder's own file of that name, or else the shipped one."""
    own = folder / f"{name}.toml"
    return own if own.exists() or own.is_symlink() else shipped_specs() / own.name


def load(path: Path, record: type[Record], timeouts: Collection[str]) -> Spec:
    return validate(merge(path, path.parent), record, timeouts)


def parse(path: Path) -> Spec:
    """Merged, but not validated."""
    return merge(path, path.parent).spec()


def merge(path: Path, folder: Path) -> Merged:
    """Bases come from `folder` first, even for a shipped file: one `send.toml` changes every sender."""
    files = [spec_file.read(path)]
    while name := files[0].table.get("extends"):
        child = files[0].path
        base = find(name, shipped_specs() if name == child.stem else folder)
        if not base.exists():
            known = {path.stem for each in (folder, shipped_specs()) for path in each.glob("[!.]*.toml")}
            problem = f"there is no {name}.toml in {folder} or among the shipped specs"
            raise SpecError(child, "extends", f"{problem}: {unknown('spec', name, known)}")
        if any(base.samefile(file.path) for file in files):
            names = [*(file.path.stem for file in reversed(files)), name]
            raise SpecError(child, "extends", f"goes in a circle: {' extends '.join(names)}")
        files.insert(0, spec_file.read(base))
        if files[0].table["version"] != VERSION:
            raise SpecError(base, "version", f"must be {VERSION}, since {child.name} extends this file")
    return Merged(files)


def validate(
    merged: Merged, record: type[Record], timeouts: Collection[str], functions: Functions | None = None
) -> Spec:
    spec, functions = merged.spec(), functions or Functions(merged.path.parent)
    for key, problem in validation.problems(spec, record, timeouts, functions):
        path, place = merged.locate(key)
        own = [file.path for file in merged.files if file.path.parent != shipped_specs()]
        # The shipped specs are valid by themselves, so what breaks one is the user's file.
        if own and path not in own:
            path, place = own[-1], f"{place} of the shipped {path.name}"
        raise SpecError(path, place, problem)
    return spec
