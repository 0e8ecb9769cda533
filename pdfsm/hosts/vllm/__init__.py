"""Connectors for vLLM's V1 engine, for the KV cache and for the encoder cache. See `docs/vllm.md`."""

from pdfsm.hosts.vllm._versions import checked_imports

with checked_imports():
    from pdfsm.hosts.vllm._connector import PdfsmConnector
    from pdfsm.hosts.vllm._encoder import PdfsmEncoderConnector
    from pdfsm.hosts.vllm._sglang_router import SGLangRouterMiddleware, refuse_untranslated_rooms

__all__ = ["PdfsmConnector", "PdfsmEncoderConnector", "SGLangRouterMiddleware"]

# The HTTP server imports its connector while it checks the options, and makes no instance of it.
refuse_untranslated_rooms()
