"""What runs in the benchmark's worker processes. Only these modules import torch."""
