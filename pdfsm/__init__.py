"""KV cache and embedding transfer for disaggregated LLM serving."""
