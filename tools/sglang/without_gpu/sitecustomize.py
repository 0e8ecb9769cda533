"""SGLang imports its CUDA kernels even on a CPU. With this on PYTHONPATH they raise only if used."""

import importlib.machinery
import sys
import types

GPU_ONLY = ("sgl_kernel", "torchvision._meta_registrations")


def _attribute(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _GpuOnlyName(f"{owner.__name__}.{name}", (), {})


class _GpuOnlyName(type):
    """A class, so that it may stand in annotations."""

    __getattr__ = _attribute

    def __call__(cls, *_, **__):
        raise RuntimeError(f"{cls.__name__} needs a GPU, and is not installed")


class _GpuOnlyModule(types.ModuleType):
    __getattr__ = _attribute

    @classmethod
    def find_spec(cls, name, *_):
        is_ours = any(name == each or name.startswith(f"{each}.") for each in GPU_ONLY)
        return importlib.machinery.ModuleSpec(name, cls, is_package=True) if is_ours else None

    @classmethod
    def create_module(cls, spec):
        return cls(spec.name)

    @staticmethod
    def exec_module(_):
        """There is nothing to run."""


class _PlainAttention(importlib.machinery.SourceFileLoader):
    """Fills three gaps in the one attention backend that runs on any CPU. None has to do with transfers.

    It has no padding value for DP attention. It reads a window's pool at the slots of the full pool.
    And of MLA's two forms it has only the absorbed one, which a prefill does not choose.
    """

    @classmethod
    def find_spec(cls, name, path, *_):
        if name != "sglang.srt.layers.attention.torch_native_backend":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        super().exec_module(module)
        backend = module.TorchNativeAttnBackend
        if handlers := sys.modules.get("sglang.srt.models.deepseek_common.attention_backend_handler"):
            handlers.AttentionBackendRegistry.register(
                "torch_native", lambda *_: handlers.AttnForwardMethod.MLA
            )
        backend.get_cpu_graph_seq_len_fill_value = lambda _: 1
        for name in ("forward_extend", "forward_decode"):
            setattr(
                backend, name, _reading_windows(getattr(backend, name), module.IdSpaceKind.SLIDING_WINDOW)
            )


def _reading_windows(forward, window_space):
    def translated(self, q, k, v, layer, *args, **kwargs):
        requests = self.req_to_token_pool
        if self.use_sliding_window_kv_pool and layer.sliding_window_size not in (None, -1):
            slots = self.runner_ids.ids_in(window_space, requests.req_to_token.flatten().long())
            self.req_to_token_pool = types.SimpleNamespace(
                req_to_token=slots.view(requests.req_to_token.shape)
            )
        try:
            return forward(self, q, k, v, layer, *args, **kwargs)
        finally:
            self.req_to_token_pool = requests

    return translated


sys.meta_path[:0] = _GpuOnlyModule, _PlainAttention
