import pytest
import torch

from pdfsm.bench import gpu_kernels, gpu_peers
from tests.kernels.devices import gpu


def test_a_folder_without_the_peers_is_named(tmp_path):
    with pytest.raises(ValueError, match="unpack sglang"):
        gpu_peers.batch_setter(tmp_path, torch.device("cpu"), 4)


@gpu
def test_without_peers_each_baseline_says_so_and_carries_no_target():
    results = gpu_kernels.measure_all(rounds=2)
    assert all(len(result.samples_s) == len(result.baseline_samples_s) == 2 for result in results)
    stated = [result for result in results if result.baseline.startswith("stated baseline")]
    assert [result.target_ratio for result in stated] == [None] * 5
