"""Small checkpoints, and a model that loads them as the engines' models do."""

import json

import torch
from safetensors.torch import save_file

CONFIG = {"rope_theta": 10000, "rms_norm_eps": 1e-5}


def weights(seed):
    shapes = {"embed.weight": (300, 64), "layers.0.k_proj.weight": (256, 64), "layers.0.norm.weight": (64,)}
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}


def save(folder, tensors, shards=1, config=CONFIG):
    folder.mkdir(exist_ok=True)
    files = {name: f"model-{at % shards}-of-{shards}.safetensors" for at, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


class Model(torch.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.held = weights(seed)

    def load_weights(self, tensors):
        for name, tensor in tensors:
            self.held[name].copy_(tensor)

    def named_parameters(self):
        return iter(self.held.items())
