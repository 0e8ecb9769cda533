"""Whether a sender's model is the one that decode has."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client.parser import text_string_to_metric_families

from pdfsm._config import Config, secret_key
from pdfsm.doctor.findings import Finding, ok, problem, warning
from pdfsm.net.bootstrap_client import BootstrapClient, BootstrapError
from pdfsm.protocol.link.model_ids import difference
from pdfsm.wire.messages import Address, format_addr
from pdfsm.wire.routes import RouteTable

_CURE = "run this with decode's PDFSM_METRICS_PORT, or name that port with --decode HOST:PORT"


def check_models(table: RouteTable, config: Config, decode: Address | None) -> Iterator[Finding]:
    ids = {f"DP group {rank}": group.model_id for rank, group in sorted(table.groups.items())}
    if decode is None and config.model_id is None:
        for name, model_id in ids.items():
            if model_id is not None:
                yield warning("model", f"{name} has the model id {model_id!r}. Decode's is not known", _CURE)
        return
    try:
        ours = config.model_id if decode is None else _model_id_at(decode, config)
    except (BootstrapError, ValueError) as error:
        assert decode is not None
        yield warning("model", f"decode at {format_addr(decode)} did not tell its model id: {error}", _CURE)
        return
    for name, theirs in ids.items():
        if theirs == ours:
            yield ok("model", f"the models match: {name} and decode both have the model id {ours!r}")
        else:
            text, _, cure = difference(theirs, ours, name, "decode").partition(". Load")
            yield problem("model", text, f"load{cure}".removesuffix("."))


def _model_id_at(decode: Address, config: Config) -> str | None:
    text = BootstrapClient(decode, secret_key(config), config.insecure).request("GET", "/metrics").decode()
    samples = {each.name: each for family in text_string_to_metric_families(text) for each in family.samples}
    if "pdfsm_healthy" not in samples:
        raise ValueError("that is no metrics port of pdfsm")
    return samples["pdfsm_model_info"].labels["model_id"] if "pdfsm_model_info" in samples else None
