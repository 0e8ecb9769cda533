"""With this on PYTHONPATH, whole TokenSpeed servers run on a CPU. Nothing here touches a cache or a transfer.

TokenSpeed is told of an AMD card for which it has only portable Triton kernels. Triton's interpreter runs
those, and gloo stands in for NCCL.
"""

import contextlib
import functools
import importlib
import importlib.machinery
import os
import sys
import time
import types

os.environ["TRITON_INTERPRET"] = "1"
ABSENT = ("tokenspeed_kernel_amd", "torchvision", "viztracer", "xgrammar")
_AMENDMENTS = {}


def _attribute(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _AbsentName(f"{owner.__name__}.{name}", (), {})


class _AbsentName(type):
    """A class, so that it may stand in annotations."""

    __getattr__ = _attribute

    def __call__(cls, *_, **__):
        raise RuntimeError(f"{cls.__name__} is not installed")


class _Finder:
    @classmethod
    def find_spec(cls, name, path, *_):
        if name.partition(".")[0] in (*ABSENT, "tokenspeed_triton"):
            return importlib.machinery.ModuleSpec(name, cls, is_package=True)
        if name in _AMENDMENTS and (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            spec.loader = _Amending(name, spec.origin)
            return spec
        return None

    @staticmethod
    def create_module(_):
        return None

    @staticmethod
    def exec_module(module):
        if (name := module.__name__).startswith("tokenspeed_triton"):
            sys.modules[name] = importlib.import_module(name.removeprefix("tokenspeed_"))
        else:
            module.__getattr__ = functools.partial(_attribute, module)


class _Amending(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        _AMENDMENTS[self.name](module)


def _after_import(name):
    return lambda amend: _AMENDMENTS.setdefault(name, amend)


@_after_import("tokenspeed_kernel.platform")
def _platform(module):
    import torch

    card = module.PlatformInfo("amd", module.ArchVersion(12, 0), "CPU", 1, 1 << 30, 0.0, 2, 1024, 1 << 16)
    module.Platform.override(card)

    def unpinned(make):
        return functools.wraps(make)(lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs))

    for name in ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, unpinned(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.Tensor.record_stream = lambda *_: None
    torch.cpu.default_stream, torch.cpu.empty_cache = torch.cpu.current_stream, lambda: None
    torch.cpu.memory_allocated = torch.cpu.memory_reserved = lambda *_: 0
    for name in ("Event", "Stream", "current_stream"):
        setattr(torch.cuda, name, getattr(torch.cpu, name))
    torch.cpu.mem_get_info = lambda *_: (1 << 30, 1 << 30)
    torch.cuda.is_current_stream_capturing, torch.cuda.synchronize = lambda: False, lambda *_: None


@_after_import("tokenspeed_kernel._triton")
def _triton(module):
    module.redirect_triton_to_tokenspeed_triton = contextlib.nullcontext
    module.libdevice.log1p = lambda x: module.tl.log(1 + x)  # The interpreter has no libdevice.
    target = types.SimpleNamespace(backend="cuda", arch=80, warp_size=32)
    driver = types.SimpleNamespace(get_current_target=lambda: target)
    driver.get_benchmarker = lambda: lambda *_, **__: [0.0] * 3  # So the autotuner takes the first choice.
    module.triton.runtime.driver.set_active(driver)


@_after_import("triton.runtime.interpreter")
def _interpreter(module):
    """It takes a bfloat16's bits for an integer, and gives a comparison the type of its operands."""
    import numpy as np
    import torch

    tl, builder = module.tl, module.InterpreterBuilder
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def wide(value):
        if value.dtype.scalar != tl.bfloat16:
            return value
        return module.TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(value):
        bits = torch.from_numpy(np.array(value.data, np.float32)).bfloat16().view(torch.uint16)
        return module.TensorHandle(bits.numpy(), tl.bfloat16)

    def binary_op(self, left, right, operation):
        result = binary(self, wide(left), wide(right), operation)
        if result.data.dtype == bool:
            return module.TensorHandle(result.data, tl.int1)
        return narrow(result) if left.dtype.scalar == tl.bfloat16 else result

    to_tensor = module.TritonSemantic.to_tensor  # A constant times a tensor stays wrapped as a constant.
    module.TritonSemantic.to_tensor = lambda self, value, *rest, **more: to_tensor(
        self, tl.core._unwrap_if_constexpr(value), *rest, **more
    )
    builder.binary_op = binary_op
    builder.create_dot = lambda self, left, right, *rest: dot(self, wide(left), wide(right), *rest)
    builder.cast_impl = lambda self, value, to: (
        narrow(wide(value)) if to.scalar == tl.bfloat16 else cast(self, wide(value), to)
    )


@_after_import("tokenspeed_kernel.registry")
def _mamba2(module):
    """Its Triton kernels are listed for NVIDIA alone."""
    register = module.register_kernel

    def widened(family, mode, **about):
        return register(family, mode, **about | ({"capability": None} if mode.startswith("mamba2") else {}))

    module.register_kernel = widened


@_after_import("tokenspeed.runtime.layers.attention.linear.layernorm_gated")
def _current_gpu(module):
    module.torch.cuda.device.__enter__ = module.torch.cuda.device.__exit__ = lambda *_: None
    module.torch.cuda.device.__init__ = lambda *_: None


@_after_import("tokenspeed.runtime.layers.rotary_embedding")
def _yarn(module):
    kind = module.DeepseekScalingRotaryEmbedding
    kind.__init__ = functools.partialmethod(kind.__init__, device="cpu")


@_after_import("tokenspeed_kernel.ops.attention.gdn.triton")
def _delta_rule(module):
    """Token by token in torch, since its kernel uses block pointers, which this Triton no longer has."""
    torch = module.torch

    def recur(q, k, v, g, beta, scale, initial_state, cu_seqlens, **_):
        heads, states, out = v.shape[2], initial_state.float().clone(), torch.empty_like(v)
        q, k = (torch.nn.functional.normalize(each[0].float(), dim=-1) for each in (q, k))
        q, k = (each.repeat_interleave(heads // each.shape[1], 1)[..., None] for each in (q, k))
        for state, start, stop in zip(states, cu_seqlens, cu_seqlens[1:], strict=False):
            for at in range(start, stop):
                state *= g[0, at, :, None, None].exp()
                state += k[at] * (beta[0, at, :, None] * (v[0, at] - (k[at] * state).sum(1)))[:, None]
                out[0, at] = (q[at] * state).sum(1) * (scale or q.shape[2] ** -0.5)
        return out, states

    module.chunk_gated_delta_rule = recur


@_after_import("tokenspeed.runtime.utils.common")
def _memory(module):
    module.get_available_gpu_memory = lambda *_, **__: 16.0
    module.get_amdgpu_memory_capacity = lambda: 1024


@_after_import("tokenspeed.runtime.utils.network")
def _own_address(module):
    """Its own ways open a socket towards a public address."""
    module.get_local_ip_by_remote = module.get_ip = lambda: "127.0.0.1"


@_after_import("tokenspeed.runtime.configs.device_config")
def _device(module):
    def accept(config, device):
        config.device_type, config.device = device, module.torch.device(device)

    module.DeviceConfig.__init__ = accept


@_after_import("tokenspeed.runtime.execution.distributed_initializer")
def _groups(module):
    def initialize(config):
        from tokenspeed.runtime.distributed.comm_backend import nccl, registry

        groups, mapping, attention = module.pg_manager, config.mapping, config.mapping.attn
        # The port that TokenSpeed draws for this may be one of its others.
        groups.init_distributed(mapping, f"file://{os.environ['PROBES']}/store", "gloo", 120)
        for ranks in mapping.world_group, attention.tp_group, attention.dp_group, attention.dcp_group:
            groups.init_process_group(ranks)
        groups.init_process_group(mapping.pp_group)
        # A second set, since the model's collectives and the scheduler's come from different threads.
        groups._device_backend = "nccl"
        for ranks in list(groups._process_groups["gloo"]):
            group = module.torch.distributed.new_group(ranks, use_local_synchronization=True)
            groups.register_process_group("nccl", ranks, group)
        registry._global_backend = nccl.NcclBackend()
        return 1.0

    module.DistributedInitializer.initialize = staticmethod(initialize)


@_after_import("tokenspeed.runtime.engine.event_loop")
def _idle_rounds(module):
    """An idle scheduler spins, and here many share few cores."""
    pick = module.EventLoop._get_forward_op
    module.EventLoop._get_forward_op = lambda loop, plan: pick(loop, plan) or time.sleep(0.02)


@_after_import("tokenspeed.runtime.epd.encode_loop")
def _idle_encoder(module):
    module.time = types.SimpleNamespace(sleep=lambda _: time.sleep(0.02))


sys.modules["kernels"] = None  # That of .venv is too new for the transformers that TokenSpeed pins.
sys.meta_path.insert(0, _Finder)
