"""Samples of a model's tensors, from its files or from memory. Equal tensors give equal samples."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import msgspec
import torch

Samples: TypeAlias = dict[str, bytes]
"""By tensor name: a digest of its shape and of some of its bytes."""

_WINDOWS, _WINDOW_BYTES = 4, 4096
_WINDOWS_OF_A_FILE = 512
_MAX_HEADER_BYTES = 100 << 20
# A model of 1 TB has over 100,000 experts' tensors, and each would cost reads from cold storage.
_LATER_EXPERT = re.compile(r"experts\.(?:[89]|\d\d+)\.")
_TRAINER_STATE = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")
_HUB_FILES = (
    "model.safetensors.index.json", "model.safetensors", "adapter_model.safetensors", "config.json",
)  # fmt: skip


class Checkpoint(NamedTuple):
    """Where an engine takes weights from: a folder, a file, or a repository in the hub's local cache."""

    name: str
    revision: str | None = None
    cache_dir: str | None = None

    def path(self) -> Path:
        if os.path.exists(self.name):
            return Path(self.name)
        with contextlib.suppress(ImportError, ValueError):
            from huggingface_hub import try_to_load_from_cache

            for file in _HUB_FILES:
                found = try_to_load_from_cache(self.name, file, self.cache_dir, self.revision)
                if isinstance(found, str):
                    return Path(found).parent
        raise FileNotFoundError(f"{self.name!r} is neither a path nor in the hub's cache")

    def samples(self) -> Samples:
        """Raises `OSError` if there is nothing to read."""
        path, samples = self.path(), Samples()
        try:
            files = _weight_files(path)
            for file in files:
                samples |= _safetensors(file) if file.suffix == ".safetensors" else _other(file)
        except (msgspec.MsgspecError, ValueError) as error:
            raise OSError(f"{str(path)!r} has a damaged file: {error}") from None
        if not samples:
            raise FileNotFoundError(f"{str(path)!r} holds no weights")
        return samples


class _Entry(msgspec.Struct, gc=False):
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def is_sampled(name: str) -> bool:
    return not _LATER_EXPERT.search(name)


def sample(tensor: torch.Tensor) -> bytes:
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    windows = torch.cat([data[start : start + size] for start, size in _windows(len(data), _WINDOWS)])
    return _digest(tensor.shape, [windows.cpu().numpy().tobytes()])


def sample_all(tensors: Iterable[tuple[str, torch.Tensor]]) -> Samples:
    return {name: sample(tensor) for name, tensor in tensors if is_sampled(name)}


def summary(samples: Mapping[str, bytes]) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(samples, order="sorted")).hexdigest()[:16]


def _weight_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    for pattern in ("*.safetensors", "*.bin", "*.pt", "*.gguf"):
        files = sorted(
            each for each in path.glob(pattern) if not each.name.startswith((".", *_TRAINER_STATE))
        )
        index = path / "model.safetensors.index.json"
        if pattern == "*.safetensors" and index.exists():  # Engines skip the shards of an earlier save.
            listed = set(msgspec.json.decode(index.read_bytes(), type=_Index).weight_map.values())
            others = [each for each in files if each.name.startswith("consolidated")]
            files = [*sorted(path / name for name in listed if (path / name).exists()), *others] or files
        if files:
            return files
    return []


def _safetensors(path: Path) -> Samples:
    with path.open("rb") as file:
        if (length := int.from_bytes(file.read(8), "little")) > _MAX_HEADER_BYTES:
            raise ValueError(f"{path.name} has no safetensors header")
        header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        entries = {
            name: msgspec.json.decode(header[name], type=_Entry) for name in filter(is_sampled, header)
        }
        places = [
            [(8 + length + first + start, size) for start, size in _windows(end - first, _WINDOWS)]
            for first, end in (entry.data_offsets for entry in entries.values())
        ]
        parts = _read(file.fileno(), places)
        return {
            name: _digest(entry.shape, each)
            for (name, entry), each in zip(entries.items(), parts, strict=True)
        }


def _other(path: Path) -> Samples:
    """torch's own format gives its tensors. Any other is sampled as a whole."""
    with contextlib.suppress(RuntimeError, pickle.UnpicklingError, AttributeError):
        return sample_all(torch.load(path, "cpu", weights_only=True, mmap=True).items())
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest = _digest([size], next(_read(file.fileno(), [_windows(size, _WINDOWS_OF_A_FILE)])))
    return {digest.hex(): digest}


def _read(descriptor: int, places: Sequence[Sequence[tuple[int, int]]]) -> Iterator[list[bytes]]:
    """All reads are announced first, so that slow storage serves them side by side, and reads no further."""
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    for start, size in (window for windows in places for window in windows if window[1]):
        os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_WILLNEED)
    return ([os.pread(descriptor, size, start) for start, size in windows] for windows in places)


def _windows(size_bytes: int, count: int) -> list[tuple[int, int]]:
    """Starts and sizes, spread from the first byte to the last."""
    if size_bytes <= count * _WINDOW_BYTES:
        return [(0, size_bytes)]
    return [(index * (size_bytes - _WINDOW_BYTES) // (count - 1), _WINDOW_BYTES) for index in range(count)]


def _digest(shape: Sequence[int], parts: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join([b"%a" % (tuple(shape),), *parts])).digest()[:16]
