"""A user's copy of the version 1 specs."""

import shutil

from pdfsm.fsm.loader import shipped_specs

FROZEN = shipped_specs() / "v1"


def v1_copy(tmp_path, name=None, *edits):
    folder = shutil.copytree(FROZEN, tmp_path / "specs")
    for old, new in edits:
        path = folder / f"{name}.toml"
        assert old in path.read_text(), old
        path.write_text(path.read_text().replace(old, new, 1))
    return folder
