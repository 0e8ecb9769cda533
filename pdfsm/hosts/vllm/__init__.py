"""Connectors for vLLM's V1 engine, for the KV cache and for the encoder cache. See `docs/vllm.md`."""

from pdfsm.hosts.vllm._versions import checked_imports

with checked_imports():
    from pdfsm.hosts.vllm._connector import PdfsmConnector
    from pdfsm.hosts.vllm._encoder import PdfsmEncoderConnector

__all__ = ["PdfsmConnector", "PdfsmEncoderConnector"]
