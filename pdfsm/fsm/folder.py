"""Refuses a folder of specs in which something that its author wrote would have no effect."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from pathlib import Path

from pdfsm.fsm import loader, spec_file
from pdfsm.fsm.merging import Merged
from pdfsm.fsm.spec import SpecError

_SPEC_KEYS = {"extends", "initial", "transitions", "signals", "states", "hooks"}


def check(folder: Path, lifecycles: Mapping[str, Merged]) -> None:
    """Backups and other programs' TOML files may stand beside the specs."""
    skipped = skipped_files(folder, lifecycles)
    shipped = {path.stem for path in loader.shipped_specs().glob("*.toml")}
    for path in (each for each in skipped if each.parent == folder):
        stem = path.name.lower().removesuffix(".txt").removesuffix(".toml")
        if path.suffix == ".toml" and path.stem not in shipped:
            if spec_file.parse(path).keys() & _SPEC_KEYS:  # A file that cannot be read may be a spec too.
                spec_file.read(path)
                problem = f"no spec extends it, and the lifecycles are {', '.join(lifecycles)}"
                nearest = difflib.get_close_matches(path.stem, sorted(shipped), 1, 0.0)[0]
                raise SpecError(
                    path, "file", f"would have no effect: {problem}. The nearest is {nearest}.toml"
                )
        elif stem in shipped and not (folder / f"{stem}.toml").exists():
            raise SpecError(path, "file", f"would have no effect: rename it to {stem}.toml")
    if not set(folder.glob("[!.]*.toml")) - set(skipped):
        names = ", ".join(str(each.relative_to(folder)) for each in skipped)
        problem = f"gives no spec. It skips {names}" if skipped else "holds no *.toml file"
        raise SpecError(folder, "folder", f"{problem}. A spec is a file like kv_receive.toml, in this folder")
    seen: dict[str, tuple[float, Path]] = {}
    for merged in lifecycles.values():  # One name means one length in the whole folder.
        for name, value in merged.table["timeouts"].items():
            path = merged.origins[f"timeouts.{name}"]
            if seen.setdefault(name, (value, path))[0] != value:
                raise SpecError(path, f"timeouts.{name}", f"is {seen[name][0]} in {seen[name][1].name}")


def skipped_files(folder: Path, lifecycles: Mapping[str, Merged]) -> list[Path]:
    """What looks like a spec, in the folder or one level down, and is part of no lifecycle."""
    used = {file.path for merged in lifecycles.values() for file in merged.files}
    paths = [*folder.glob("[!.]*"), *folder.glob("[!.]*/[!.]*")]
    return sorted(each for each in paths if ".toml" in each.name.lower() and each not in used)
