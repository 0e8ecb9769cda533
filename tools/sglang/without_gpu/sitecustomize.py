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


sys.meta_path.insert(0, _GpuOnlyModule)
