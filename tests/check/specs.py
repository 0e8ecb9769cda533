"""Copies of the shipped specs, broken on purpose."""

import shutil

from pdfsm.fsm.loader import shipped_specs

NO_DRAIN = ('when = "is_quiet"', 'when = "has_failed"')


def edited_specs(folder, name, *edits):
    copy = folder / "specs"
    shutil.copytree(shipped_specs(), copy)
    path = copy / f"{name}.toml"
    text = path.read_text()
    for old, new in edits:
        assert old in text, f"{name}.toml no longer says {old!r}"
        text = text.replace(old, new)
    path.write_text(text)
    return copy
