"""The limits on what the server has taken on and not yet finished."""

from __future__ import annotations

from hwspec.server.errors import ApiError

MAX_QUEUED_TOKENS = 2**25  # prompt tokens over all choices, which take up to 16 bytes each
MAX_QUEUED_IMAGE_BYTES = 2**30  # of image files, and of the rows that they become
_CHOICES_PER_SURE_PLACE = 16


class QueueLimits:
    """Counts the choices that run or wait, and their prompts' tokens and images."""

    def __init__(self, max_choices: int) -> None:
        self.max_choices = max_choices
        self.num_choices = self.num_tokens = self.num_image_bytes = self.num_requests = 0

    def check_room(self, count: int, held: int) -> None:
        """Raise unless a request that holds `held` choices could hold `count`. Any thread may ask."""
        if count > self.max_choices:
            raise ApiError(400, f"prompts times n is {count}, and this server holds at most {self.max_choices}", "n")
        # A few requests with many choices could take every place, so some with one choice are let in beyond them.
        has_sure_place = count == 1 and self.num_requests <= self.max_choices // _CHOICES_PER_SURE_PLACE
        if count > held and self.num_choices - held + count > self.max_choices and not has_sure_place:
            raise _full()


class Ticket:
    """One request's part of those counts. Leaving a `with` block gives back what is left."""

    def __init__(self, queue: QueueLimits) -> None:
        self._queue = queue
        self.num_choices = self._num_tokens = self._num_image_bytes = 0

    def __enter__(self) -> Ticket:
        self._queue.num_requests += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._queue.num_requests -= 1
        self.close()

    def set_choices(self, count: int) -> None:
        self._queue.check_room(count, self.num_choices)
        self._queue.num_choices += count - self.num_choices
        self.num_choices = count

    def set_tokens(self, count: int) -> None:
        if count > MAX_QUEUED_TOKENS:
            message = f"the choices have {count:,} prompt tokens, and this server holds at most {MAX_QUEUED_TOKENS:,}"
            raise ApiError(400, f"{message}; lower n, or send fewer prompts", "n")
        self._queue.num_tokens = _within(MAX_QUEUED_TOKENS, self._queue.num_tokens + count - self._num_tokens)
        self._num_tokens = count

    def set_image_bytes(self, count: int) -> None:
        if count > MAX_QUEUED_IMAGE_BYTES:
            message = f"the images take {count:,} bytes, and this server holds at most {MAX_QUEUED_IMAGE_BYTES:,}"
            raise ApiError(400, f"{message}; send fewer images", "messages")
        total = self._queue.num_image_bytes + count - self._num_image_bytes
        self._queue.num_image_bytes = _within(MAX_QUEUED_IMAGE_BYTES, total)
        self._num_image_bytes = count

    def close(self) -> None:
        self.set_choices(0)
        self.set_tokens(0)
        self.set_image_bytes(0)


def _within(limit: int, total: int) -> int:
    if total > limit:
        raise _full()
    return total


def _full() -> ApiError:
    return ApiError(429, "the queue is full; try again shortly", code="queue_full", headers={"Retry-After": "1"})
