"""The entry point beneath a TokenSpeed that lacks what it needs. `test_servers` has the real one."""

import sys
import types

import pytest

from pdfsm.hosts.tokenspeed import plugin


@pytest.mark.parametrize(("variables", "raised"), [({}, RuntimeError), ({"PDFSM_SECRET": "s"}, SystemExit)])
def test_a_release_that_lacks_a_hook_does_not_serve_past_a_setting(monkeypatch, variables, raised):
    """TokenSpeed catches a plugin's `Exception`, and goes on with its own layer."""
    monkeypatch.setitem(sys.modules, "tokenspeed", types.ModuleType("tokenspeed"))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(raised, match=r"_build_kv_transfer.*TOKENSPEED_DISABLE_PLUGINS=pdfsm"):
        plugin.register()
