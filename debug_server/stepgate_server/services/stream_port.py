"""A worker's stream as a Port: what waits to go down it, and the queries that wait for answers."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager

from async_timeout import timeout

from stepgate_common.control.capabilities import Capability
from stepgate_common.errors import StepgateError, UnsupportedError
from stepgate_protos.v1.inspect_pb2 import Answer, Query
from stepgate_protos.v1.tensor_pb2 import TensorChunk
from stepgate_protos.v1.worker_pb2 import Directive, LinkResponse

ANSWER_SECONDS = 120.0
MAX_PENDING = 64
_PIECES_IN_FLIGHT = 4

Piece = Answer | TensorChunk


class StreamPort:
    """Only the newest directive is kept, so a slow worker grows no queue."""

    def __init__(self, rank: int, query_ids: Iterator[int]) -> None:
        self.refusals: Mapping[Capability, str] = {}
        self._rank = rank
        self._query_ids = query_ids
        self._directive: Directive | None = None
        self._queries: deque[Query] = deque(maxlen=MAX_PENDING)
        self._pending: dict[int, asyncio.Queue[Piece]] = {}
        self._uploads: dict[int, Callable[[], object]] = {}
        self._attended = False
        self._ready = asyncio.Event()
        self.closed = asyncio.Event()

    def direct(self, directive: Directive) -> None:
        self._directive = directive
        self._ready.set()

    def beat(self, attended: bool) -> None:
        self._attended = attended
        self._ready.set()

    def close(self) -> None:
        self.closed.set()
        self._ready.set()
        for query_id in self._pending:
            self.deliver(Answer(id=query_id, error=f"Rank {self._rank}'s connection was lost."))

    async def responses(self) -> AsyncIterator[LinkResponse]:
        """Yield what is to be sent, ending once the port is closed and its last directive gone."""
        while self._directive is not None or not self.closed.is_set():
            await self._ready.wait()
            directive, self._directive = self._directive, None
            query = self._queries.popleft() if self._queries else None
            if not self._queries and not self.closed.is_set():
                self._ready.clear()
            yield LinkResponse(directive=directive, query=query, attended=self._attended)

    async def ask(self, query: Query) -> Answer:
        with self._asking(query) as pieces:
            answer = await self._next(pieces)
        if not isinstance(answer, Answer):
            raise StepgateError(f"Rank {self._rank} sent a tensor that was not asked for.")
        return answer

    async def read(self, query: Query) -> AsyncGenerator[TensorChunk, None]:
        with self._asking(query) as pieces:
            missing = None
            while missing is None or missing > 0:
                piece = await self._next(pieces)
                if isinstance(piece, Answer):
                    kind = UnsupportedError if piece.unsupported else StepgateError
                    raise kind(piece.error or "The worker sent no tensor.")
                if missing is None:
                    missing = piece.header.byte_count
                missing -= len(piece.data)
                yield piece

    def claim(self, query_id: int, end: Callable[[], object]) -> bool:
        """Admit the one upload that a query may have. `end` is called once nobody waits for it."""
        if query_id not in self._pending or query_id in self._uploads:
            return False
        self._uploads[query_id] = end
        return True

    def deliver(self, answer: Answer) -> None:
        """Hand over a whole answer, or an error that cuts a tensor short."""
        if (pieces := self._pending.get(answer.id)) is not None:
            if pieces.full():
                _empty(pieces)
            pieces.put_nowait(answer)

    async def relay(self, query_id: int, piece: Piece) -> None:
        """Pass on a piece at the reader's pace."""
        if (pieces := self._pending.get(query_id)) is not None:
            await pieces.put(piece)

    @contextmanager
    def _asking(self, query: Query) -> Iterator[asyncio.Queue[Piece]]:
        if self.closed.is_set() or len(self._pending) >= MAX_PENDING:
            raise StepgateError(f"Rank {self._rank} is busy or gone. `workers` shows which.")
        sent = Query()
        sent.CopyFrom(query)
        sent.id = next(self._query_ids)
        pieces = self._pending[sent.id] = asyncio.Queue(_PIECES_IN_FLIGHT)
        self._queries.append(sent)
        self._ready.set()
        try:
            yield pieces
        finally:
            del self._pending[sent.id]
            if end_upload := self._uploads.pop(sent.id, None):
                end_upload()

    async def _next(self, pieces: asyncio.Queue[Piece]) -> Piece:
        try:
            async with timeout(ANSWER_SECONDS):
                return await pieces.get()
        except asyncio.TimeoutError:
            raise StepgateError(
                f"Rank {self._rank} did not answer in {ANSWER_SECONDS:g} s. See `workers`."
            ) from None


def _empty(pieces: asyncio.Queue[Piece]) -> None:
    while not pieces.empty():
        pieces.get_nowait()
