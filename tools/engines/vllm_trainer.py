"""Runs in vLLM's workers, in place of a trainer's transports, which all need a GPU."""

import dataclasses
from pathlib import Path

from safetensors.torch import load_file
from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader import reload


def _tensors(folder):
    return load_file(Path(folder, "model.safetensors")).items()


@dataclasses.dataclass
class _Update(base.WeightTransferUpdateInfo):
    folder: str


class FileEngine(base.WeightTransferEngine):
    """A backend of vLLM's `start_weight_update`, `update_weights` and `finish_weight_update`."""

    init_info_cls, update_info_cls = base.WeightTransferInitInfo, _Update

    def init_transfer_engine(self, init_info):
        """There is nothing to connect to."""

    def start_weight_update(self):
        reload.initialize_layerwise_reload(self.model)

    def update_weights(self, update_info):
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info):
        self.model.load_weights(_tensors(update_info.folder))

    def finish_weight_update(self):
        reload.finalize_layerwise_reload(self.model, self.model_config)

    def shutdown(self):
        """There is nothing to release."""


class Extension:
    """As RL frameworks add to the worker."""

    def load_directly(self, folder):
        reload.initialize_layerwise_reload(model := self.model_runner.get_model())
        model.load_weights(_tensors(folder))
        reload.finalize_layerwise_reload(model, self.model_config)

    def reload_from_tensors(self, folder):
        self.reload_weights(weights_iterator=iter(_tensors(folder)))


WeightTransferEngineFactory.register_engine("file", FileEngine)
