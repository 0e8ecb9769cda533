"""A KV connector for vLLM's V1 engine. Importing it needs vLLM. See `docs/vllm.md`."""

from pdfsm.hosts.vllm._connector import PdfsmConnector

__all__ = ["PdfsmConnector"]
