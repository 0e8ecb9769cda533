"""Installs another Mooncake wheel beside the environment's own, for the guest.

A CUDA build gets the real CUDA runtime, and a driver that finds no GPU, so it serves host memory.
"""

import re
import subprocess
import sys

RUNTIMES = {
    "mooncake-transfer-engine": "nvidia-cuda-runtime-cu12",
    "mooncake-transfer-engine-cuda13": "nvidia-cuda-runtime>=13,<14",
}
NO_DEVICE = 100


def install(requirement, cache):
    """Returns the shell's line that makes Python load it."""
    folder, runtime = cache / "wheels" / requirement, RUNTIMES.get(requirement.partition("=")[0])
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", folder, requirement, *filter(None, [runtime])], check=True)
    if runtime:
        listing = ["nm", "--dynamic", "--undefined-only", folder / "mooncake/engine.so"]
        calls = re.findall(r" (cu[A-Z]\w+)", subprocess.check_output(listing, text=True))
        source = "".join(f"int {name}() {{ return {NO_DEVICE}; }}\n" for name in calls)
        compiler = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
        subprocess.run(compiler, input=source, text=True, check=True)
    libraries = ":".join(map(str, [folder, *(each.parent for each in folder.rglob("libcudart.so.*"))]))
    return f"export PYTHONPATH=$PYTHONPATH:'{folder}' LD_LIBRARY_PATH='{libraries}'"
