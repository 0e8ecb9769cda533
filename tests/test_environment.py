"""`Config.from_env`: a variable takes effect, or is refused."""

import pytest

from pdfsm import Config
from pdfsm.engine.settings import read_config


@pytest.fixture
def read(monkeypatch):
    def read(variables, reader=Config.from_env, **defaults):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return reader(**defaults)

    return read


def test_each_kind_of_field_is_read_and_wins_over_the_defaults(read):
    variables = {
        "PDFSM_SECRET": "s",
        "PDFSM_MODEL_ID": "step 7",
        "PDFSM_VERIFY": "Yes",
        "PDFSM_PORT": "9000",
        "PDFSM_PORT_RANGE": "15000-15999",
        "PDFSM_BOOTSTRAP": "[::1]:8998",
        "PDFSM_PEER_TIMEOUT_S": "2.5",
        "PDFSM_TRANSPORT": "nixl",
        "PDFSM_TRANSPORT_OPTIONS": '{"backend": "UCX"}',
    }
    assert read(variables, port=1, max_peers=3) == Config(
        secret="s", model_id="step 7", verify=True, port=9000, port_range=(15000, 15999), max_peers=3,
        bootstrap=("::1", 8998), peer_timeout_s=2.5, transport="nixl", transport_options={"backend": "UCX"},
    )  # fmt: skip


def test_an_env_file_from_windows_and_a_secret_with_its_newline_read_like_clean_ones(read):
    messy = {
        "\ufeffPDFSM_SECRET": "s\n",
        "PDFSM_VERIFY": "1\r",
        "PDFSM_HOST": " ::1\r",
        "PDFSM_TRACE_DIR": "\r",
    }
    assert read(messy) == Config(secret="s", verify=True, host="::1")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("PDFSM_SECRET", "", "PDFSM_SECRET is empty"),
        ("PDFSM_SECRET", " \r", "PDFSM_SECRET is empty"),
        ("PDFSM_VERIFY", "", "PDFSM_VERIFY is empty"),
        ("PDFSM_SPEC_DIR", "", "PDFSM_SPEC_DIR is empty"),
        ("PDFSM_SECERT", "s", "no variable 'PDFSM_SECERT'. The nearest is PDFSM_SECRET"),
        ("PDFSM_VERFIY", "1", "The nearest is PDFSM_VERIFY"),
        ("PDFSM_BENCH_SECRET", "s", "The nearest is PDFSM_SECRET"),
        ("PDFMS_SECRET", "s", "The nearest is PDFSM_SECRET"),
        ("pdfsm_secret", "s", "The nearest is PDFSM_SECRET"),
        ("PDFSM_VERIFY", "maybe", "PDFSM_VERIFY must be 0 or 1"),
        ("PDFSM_ADVERTISE_HOST", "prefill-0:8998", "PDFSM_ADVERTISE_HOST.* without a port"),
        ("PDFSM_ADVERTISE_HOST", "[::1]:8998", "PDFSM_ADVERTISE_HOST.* without a port"),
        ("PDFSM_ADVERTISE_HOST", "$(POD_IP)", r"PDFSM_ADVERTISE_HOST.*\$\(POD_IP\)"),
        ("PDFSM_HOST", '"127.0.0.1"', "PDFSM_HOST"),
        ("PDFSM_SECRET", "$(SECRET)", "PDFSM_SECRET is .* not expanded"),
        ("PDFSM_MODEL_ID", "${VERSION}", "PDFSM_MODEL_ID is .* not expanded"),
        ("PDFSM_METRICS_PORT", "94000", "PDFSM_METRICS_PORT"),
    ],
)
def test_what_would_have_no_effect_is_refused(read, name, value, message):
    with pytest.raises(ValueError, match=message):
        read({name: value})


def test_what_kubernetes_sets_for_services_is_passed_over(read):
    links = {
        "PDFSM_METRICS_PORT": "tcp://10.96.0.7:9400",
        "PDFSM_PORT": "tcp://10.96.0.8:8998",
        "PDFSM_SERVICE_HOST": "10.96.0.8",
        "PDFSM_PREFILL_SERVICE_PORT_HTTP": "8000",
        "PDFSM_METRICS_PORT_9400_TCP": "tcp://10.96.0.7:9400",
        "PDFSM_METRICS_PORT_9400_TCP_ADDR": "10.96.0.7",
        "PDF_SECRET": "another program's",
    }
    assert read(links) == read(links, read_config) == Config()


def test_an_engine_refuses_a_variable_for_what_it_sets_itself(read):
    with pytest.raises(ValueError, match="PDFSM_DP_SIZE has no effect in an engine"):
        read({"PDFSM_DP_SIZE": "2"}, read_config)
    assert read({"PDFSM_PORT": "9000"}, read_config, has_own_port=True).port == 9000
