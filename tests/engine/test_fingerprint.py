import array
import json

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from pdfsm.engine.fingerprint import adapter_in_memory, adapter_on_disk, fingerprint
from tests.engine.checkpoints import weights


def test_tokens_count_and_not_what_holds_them():
    holders = list, tuple, np.int32, lambda ids: array.array("q", ids)
    assert len({fingerprint(each([5, 70000, 3])) for each in holders}) == 1


def test_each_part_of_a_prompt_counts():
    long, pixels = list(range(100_000)), torch.zeros(3, 512, 512, dtype=torch.bfloat16)
    edited = pixels.clone()
    edited[1, 300, 7] = 1
    prompts = [
        (long,), ([*long[:50_000], 0, *long[50_001:]],), (long[:-1],), ([],),
        (long, "adapter"), (long, "", ["adapter"]), (long, "", ["ad", "apter"]),
        (long, "", [(0, pixels)]), (long, "", [(1, pixels)]), (long, "", [(0, edited)]),
        (long, "", [(0, pixels.view(3, -1))]), (long, "", [{"grid": np.array([2, 3])}]),
        *((long, "", [Image.new("RGB", (4, 4), colour)]) for colour in ("red", "blue")),
    ]  # fmt: skip
    assert len({fingerprint(*each) for each in prompts}) == len(prompts)


def test_an_adapter_is_known_by_its_contents(tmp_path):
    def saved(name, seed, **settings):
        (tmp_path / name).mkdir(exist_ok=True)
        save_file(weights(seed), tmp_path / name / "adapter_model.safetensors")
        settings = {"r": 8, "base_model_name_or_path": name} | settings
        (tmp_path / name / "adapter_config.json").write_text(json.dumps(settings))
        return adapter_on_disk(name, str(tmp_path / name))

    assert saved("a", 0) == saved("b", 0) == adapter_in_memory(weights(0).items(), {"r": 8})
    assert len({saved("a", 0), saved("a", 1), saved("a", 0, lora_alpha=32)}) == 3
    assert adapter_on_disk("its name", str(tmp_path / "gone")) == "its name"
