"""Runs work on threads. A cancelled task still waits for it, since a thread cannot be stopped."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")
# The queue bounds their number. With asyncio's few, long embeddings would hold up all else.
_THREADS = ThreadPoolExecutor(256)


async def run_to_completion(work: Awaitable[_Result]) -> _Result:
    """A cancellation takes effect only once the work has ended."""
    future = asyncio.ensure_future(work)
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        await asyncio.wait([future])
        future.exception()  # Nobody is left to be told.
        raise
    return future.result()


async def in_thread(work: Callable[..., _Result], *arguments: object) -> _Result:
    return await run_to_completion(asyncio.wrap_future(_THREADS.submit(work, *arguments)))
