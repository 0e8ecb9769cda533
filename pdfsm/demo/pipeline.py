"""Pipeline parallelism for the demo's engine: a stage runs only its own layers, and passes the states on."""

from __future__ import annotations

from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch import nn

from pdfsm.demo.errors import BadRequest


@attrs.frozen
class Pipeline:
    """The default process group holds one side's ranks, stage by stage."""

    stage: int = 0
    stages: int = 1

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    def layers(self, total: int) -> range:
        return range(self.stage * total // self.stages, (self.stage + 1) * total // self.stages)

    def share(self, value: int, *, from_last: bool) -> int:
        """Gives every rank the value of the first or the last one."""
        if self.stages == 1:
            return value
        shared = torch.tensor(value)
        dist.broadcast(shared, dist.get_world_size() - 1 if from_last else 0)
        return int(shared)

    def keep_own_layers(self, network: nn.Module, total: int) -> None:
        """The others lose their weights. Those next to the stage's own receive and send instead."""
        if self.stages == 1:
            return
        own, step = self.layers(total), dist.get_world_size() // self.stages

        def skip(states: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            return states

        def receive(states: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            received = torch.empty_like(states, device="cpu")
            dist.recv(received, dist.get_rank() - step)
            return received.to(states.device)

        def send(states: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            dist.send(states.cpu().contiguous(), dist.get_rank() + step)
            return states

        for index, layer in enumerate(_decoder_layers(network, total)):
            if index not in own:
                layer._modules.clear()
                layer.forward = {own.start - 1: receive, own.stop: send}.get(index, skip)


def _decoder_layers(network: nn.Module, total: int) -> list[Any]:
    for module in network.modules():
        layers = list(module) if isinstance(module, nn.ModuleList | nn.Sequential) else []
        if len(layers) == total and any(hasattr(each, "o_proj") for each in layers[0].modules()):
            return layers
    raise BadRequest("only a model with a list of layers that have an o_proj can be split into stages")
