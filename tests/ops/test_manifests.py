"""What can be seen in the example manifests without running them. `tools/run deploy` runs them."""

import re

import pytest

import pdfsm
from tools.deploy.manifests import EXAMPLES, Manifest


@pytest.fixture(params=["vllm", "sglang"])
def text(request):
    return (EXAMPLES / f"kubernetes/{request.param}.yaml").read_text()


def test_a_router_reaches_only_engines_with_one_fixed_revision(text):
    """In a rollout as the file's head describes it."""
    old = Manifest(text)
    new = Manifest(re.sub(r"REVISION: \w+", "REVISION: b" + "0" * 39, text.replace("rev1", "rev2")))
    revisions = {}
    for manifest in old, new:
        assert all(each["immutable"] for each in manifest.of_kind("ConfigMap"))
        for pod in manifest.pods["prefill"], manifest.pods["decode"]:
            command = manifest.command(pod, manifest.variables(pod, "192.0.2.1", "s"))
            revisions[pod.name] = command[command.index("--revision") + 1]
    assert len(revisions) == 4 and all(re.fullmatch("[0-9a-f]{40}", each) for each in revisions.values())
    for manifest in old, new:
        reached = re.findall(r"http://([^:]+)", " ".join(manifest.command(manifest.pods["router"], {})))
        assert len(reached) == 2 and len({revisions[each] for each in reached}) == 1


def test_pdfsm_takes_the_pods_variables(text, monkeypatch):
    manifest = Manifest(text)
    for name, value in manifest.variables(manifest.pods["decode"], "192.0.2.1", "s").items():
        monkeypatch.setenv(name, value)
    config = pdfsm.Config.from_env()
    assert config.secret == "s" and config.metrics_port == manifest.pods["decode"].port("pdfsm-status")
    low, high = config.port_range
    ips = dict.fromkeys(manifest.pods, "192.0.2.1")
    assert any(
        f"{low}-{high}" in each for each in manifest.admitted(manifest.pods["decode"], ips, "192.0.2.9")
    )
