"""The answer to `GET /requests`."""

from __future__ import annotations

import msgspec

from pdfsm.observe.story import Story
from pdfsm.wire.messages import printable

MAX_LISTED = 1024
"""Of the live requests, and as many of the recent ones."""


class ListedRequest(msgspec.Struct):
    request_id: str
    state: str
    is_live: bool
    age_s: float
    phases_s: dict[str, float]
    moved_bytes: int
    carrier: str
    waiting_for: str
    reason: str | None
    cause: str
    story: str | None = None
    """With its steps, if requests were asked for by id."""

    @classmethod
    def of(cls, story: Story, with_steps: bool) -> ListedRequest:
        return cls(
            request_id=printable(story.request_id),
            state=story.state,
            is_live=bool(story.waiting_for),
            age_s=sum(story.phases_s.values()),
            phases_s=dict(story.phases_s),
            moved_bytes=story.moved_bytes,
            carrier=story.carrier,
            waiting_for=printable(story.waiting_for),
            reason=story.reason and story.reason.value,
            cause=story.cause,
            story=str(story) if with_steps else None,
        )


class Listing(msgspec.Struct):
    role: str
    rank: int
    live: int
    """How many requests are live, whether or not they are listed."""
    requests: list[ListedRequest]
