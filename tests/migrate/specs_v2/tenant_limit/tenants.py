"""A request's id begins with its tenant, as in "acme/1234". The limit is for each rank."""

import pdfsm

LIMIT_BYTES = 256 << 20


def is_over_limit(request: pdfsm.RequestView) -> bool:
    return request.shared.get(_tenant(request), 0) + request.size_bytes > LIMIT_BYTES


def charge(request: pdfsm.RequestView) -> None:
    if not request.has_failed:
        request.shared[f"request {request.id}"] = request.size_bytes
        _add(request, request.size_bytes)


def refund(request: pdfsm.RequestView) -> None:
    _add(request, -request.shared.pop(f"request {request.id}", 0))


def _tenant(request: pdfsm.RequestView) -> str:
    return f"tenant {request.id.partition('/')[0]}"


def _add(request: pdfsm.RequestView, size_bytes: int) -> None:
    if total_bytes := request.shared.pop(_tenant(request), 0) + size_bytes:
        request.shared[_tenant(request)] = total_bytes
