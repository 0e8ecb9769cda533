"""A trainer that broadcasts a checkpoint to one SGLang server's ranks. It runs in SGLang's environment."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from sglang.srt.utils import init_custom_process_group

folder, port, world_size, name = sys.argv[1:]
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
group = init_custom_process_group(
    "gloo", f"tcp://127.0.0.1:{port}", world_size=int(world_size), rank=0, group_name=name
)
for _, tensor in sorted(load_file(Path(folder, "model.safetensors")).items()):
    torch.distributed.broadcast(tensor, 0, group)
