"""What the fork server does once, and each of thousands of ranks would otherwise repeat."""

import gc
import importlib

from pdfsm._lifecycles import shipped_machines

for name in ("kv.endpoints", "embedding.endpoints"):
    importlib.import_module(f"pdfsm.{name}")
for name in ("tests.cluster", "tests.pools", "numpy.random", "hypothesis", "pytest"):
    importlib.import_module(name)
shipped_machines()
gc.freeze()
