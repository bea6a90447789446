"""What the driver and a worker tell each other about a step, and its form on the way."""

import marshal
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_device._backends.ray.parity.advice import Claims
from parallel_device._backends.ray.parity.surroundings import Changes
from parallel_device._backends.ray.pickling.exceptions import PortableError
from parallel_device._backends.ray.pickling.pickler import Payload, Pickler, unpickle
from parallel_device._backends.ray.workers.output import Output
from parallel_device._base import nests
from parallel_device._base.arrays import Shape
from parallel_device._rank.news import Finished, News, Outputs, Progress
from parallel_device._rank.resource import Resource

_PLAIN = b"!"  # No pickle begins like this.


class Updates(NamedTuple):
    """Commands that need no answer, and so ride along with the next one that does."""

    committed: int
    released: Sequence[Hashable] = ()
    surroundings: Changes | None = None


class StepRequest(NamedTuple):
    """A step for one rank. A pickle that is None here is too large, and travels beside it."""

    updates: Updates
    number: int
    in_caller: bool
    shared: bytes | None
    own: bytes | None
    claims: Claims
    is_registered: bool  # Such a function stays on the worker, and so keeps its state.


class Described(NamedTuple):
    """All that the driver knows of an array on a worker."""

    shape: Shape
    dtype: np.dtype[Any]
    size: int


class Reply(NamedTuple):
    news: News | None  # None if the step runs on and there is nothing to tell.
    error: PortableError | None
    output: Output
    log: list[str]  # From a custom device.


def describe_part(part: Any) -> Described | Resource:
    if isinstance(part, Resource):
        return part.emptied()
    return Described(part.shape, part.dtype, part.size)


def encode_reply(reply: Reply) -> Payload:
    """Encode a reply, the usual one as bare numbers: pickling is a fifth of a step's cost."""
    news = reply.news
    if isinstance(news, Finished) and not any(reply[1:]) and _is_usual(news):
        arrays = [(tuple(map(int, part.shape)), part.dtype.char) for part in news.result.parts]
        return _PLAIN + marshal.dumps((news.rank, news.progress.entered, arrays))
    return Pickler().dumps(reply).compact()


def decode_reply(encoded: Payload) -> Reply:
    if not isinstance(encoded, bytes) or not encoded.startswith(_PLAIN):
        reply: Reply = unpickle(encoded)
        return reply
    rank, entered, arrays = marshal.loads(encoded.removeprefix(_PLAIN))
    parts = [Described(shape, np.dtype(code), math.prod(shape)) for shape, code in arrays]
    result = Outputs(parts, nests.of_count(len(parts)))
    return Reply(Finished(rank, Progress(entered, {}, {}, {}, (), ()), None, result), None, [], [])


def _is_usual(news: Finished) -> bool:
    """Whether the step succeeded, sent no messages, and gave only numeric arrays or None."""
    if any(news.progress[1:]) or news.interrupted or news.trace or news.note or news.passage:
        return False
    result = news.result
    return (
        isinstance(result, Outputs)
        and result.structure == nests.of_count(len(result.parts))
        and all(type(part) is Described and _is_number(part.dtype) for part in result.parts)
    )


def _is_number(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.isbuiltin != 2 and dtype.isnative and not dtype.metadata
