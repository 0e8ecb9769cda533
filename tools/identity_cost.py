"""Times the model id of a checkpoint of 1 TB, in sparse files, and the fingerprint of a million tokens."""

import argparse
import array
import json
import math
import os
import random
import tempfile
import time
from pathlib import Path

from pdfsm.engine.checkpoint import Checkpoint
from pdfsm.engine.fingerprint import fingerprint
from pdfsm.engine.identity import ModelIdentity
from pdfsm.engine.kv_format import KVFormat

LAYERS, EXPERTS, HIDDEN, INNER = 61, 384, 7168, 2048
ROUNDS = 5


def write_sparse_model(folder):
    """With Kimi K2's layers and experts, in fp8 with block scales. Returns its size in bytes."""
    files, total = {}, 0
    for layer in range(LAYERS):
        matrices = [f"self_attn.{name}_proj" for name in ("q_a", "q_b", "kv_a", "kv_b", "o")]
        for owner in ("shared_experts", *(f"experts.{expert}" for expert in range(EXPERTS))):
            matrices += [f"mlp.{owner}.{name}_proj" for name in ("gate", "up", "down")]
        shapes = {f"{name}.weight": (INNER, HIDDEN) for name in (*matrices, "mlp.gate")}
        shapes |= {f"{name}.weight_scale_inv": (INNER // 128, HIDDEN // 32) for name in matrices}
        shapes |= {f"norm{index}.weight": (2 * HIDDEN,) for index in range(4)}
        header, end = {}, 0
        for name, shape in shapes.items():
            offsets = [end, end := end + math.prod(shape)]
            header[f"model.layers.{layer}.{name}"] = {"dtype": "U8", "shape": shape, "data_offsets": offsets}
        text, path = json.dumps(header).encode(), folder / f"model-{layer + 1}-of-{LAYERS}.safetensors"
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        os.truncate(path, 8 + len(text) + end)
        files, total = files | dict.fromkeys(header, path.name), total + end
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return total


def evict(folder):
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def report(name, work, before=lambda: None):
    times = []
    for _ in range(ROUNDS):
        before()
        start = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - start))
    print(f"{name}: {min(times):.0f} to {max(times):.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="a checkpoint's folder, to time in its place")
    with tempfile.TemporaryDirectory() as temporary:
        if (folder := parser.parse_args().model) is None:
            print(f"{write_sparse_model(folder := Path(temporary)) / 1e12:.2f} TB in {LAYERS} sparse files")

        def identify():
            ModelIdentity(Checkpoint(str(folder)), {}, lambda: KVFormat("bfloat16"))

        report("the model id, with nothing in the page cache", identify, lambda: evict(folder))
        report("the model id, from the page cache", identify)
    tokens = random.Random(0).choices(range(150_000), k=1_000_000)
    packed = array.array("q", tokens)
    report("a million tokens in a list, as vLLM has them", lambda: fingerprint(tokens))
    report("a million tokens in an array, as SGLang has them", lambda: fingerprint(packed))


if __name__ == "__main__":
    main()
