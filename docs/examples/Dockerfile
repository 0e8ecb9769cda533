# An engine's own image, with pdfsm and the engine's router. Build it in the root of a clone:
#   docker build -f docs/examples/Dockerfile -t pdfsm-vllm:0.36.0 .
#   docker build -f docs/examples/Dockerfile -t pdfsm-sglang:1.0.1 \
#     --build-arg ENGINE=lmsysorg/sglang:v1.0.1 --build-arg ROUTER=sglang-router==0.3.2 .
ARG ENGINE=vllm/vllm-openai:v0.36.0
FROM ${ENGINE}
ARG ROUTER=vllm-router==0.1.17
COPY pyproject.toml README.md LICENSE /src/
COPY pdfsm /src/pdfsm
COPY specs /src/specs
# No extra: one would overwrite the Mooncake that the engine has brought.
# hadolint ignore=DL3013
RUN python3 -m pip install --no-cache-dir /src "${ROUTER}" && rm -r /src
