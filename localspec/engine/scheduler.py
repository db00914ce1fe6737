"""Which sessions share the next pass. All of this runs on the engine's thread."""

import time
from collections.abc import Callable, Sequence

from localspec.backend.interface import shared_length
from localspec.engine.cache.manager import KVCacheManager
from localspec.engine.lane import ContextFull, DecodeOutput, Lane, PrefillOutput, Result
from localspec.engine.model_runner import ModelRunner
from localspec.engine.pipeline import Pipeline
from localspec.engine.request import Session
from localspec.errors import ContextError
from localspec.events import Notice
from localspec.interrupt import Interrupt, Interrupted

# After so many steps a session makes way for a new one. Between two that have made way before, the
# turn doubles each time, so that long replies do not change places for ever.
_TURN = 32
# Reading so many tokens of a prompt takes about as long as a step.
_TOKENS_A_STEP = 8
# A context that grows for a prompt gets room for so much of its reply too.
_REPLY_ROOM = 256
_NO_MEMORY = "The reply ends here, as memory does not let the context grow beyond {:,} tokens."


class Scheduler:
    """`pipeline` gives the one that is in use.

    `grow` is given the tokens that a request needs and those that it is likely to need soon. It
    makes the context hold at least the former, or raises.
    """

    def __init__(
        self, pipeline: Callable[[], Pipeline], parallel: int, grow: Callable[[int, int], None]
    ) -> None:
        self.sessions: list[Session] = []
        self.length = 0
        self._pipeline, self._parallel, self._grow = pipeline, parallel, grow
        self._seated: dict[Session, Lane] = {}
        self._watched = Interrupt()

    @property
    def _decoder(self) -> ModelRunner:
        return self._pipeline().decoder

    @property
    def _cache_manager(self) -> KVCacheManager:
        return self._pipeline().cache_managers[0]

    def preempt_all(self) -> None:
        """Their texts stay cached, and they are admitted again in the next step."""
        for session in list(self._seated):
            self._unseat(session)

    def step(self) -> bool:
        """Runs one pass, unless no reader is waiting for one."""
        try:
            return self._step()
        except Exception as error:  # Whatever goes wrong, no reader is left waiting.
            self.close(error)
            return False

    def interrupt(self) -> None:
        """Stops the pass in progress. For any thread, when the engine is closing."""
        self._watched.set()

    def close(self, error: Exception) -> None:
        """Ends every session."""
        for session in self.sessions:
            session.post(error)
        for session in list(self.sessions):
            self._end(session)

    def _step(self) -> bool:
        for session in [session for session in self.sessions if session.over]:
            self._end(session)
        for session in list(self.sessions):
            self._require_context(session)
        # Readers go on meanwhile, so who is wanted is settled once.
        wanted = [session for session in self.sessions if session.wanted]
        for session in sorted(wanted, key=lambda session: -session.passes):
            if session not in self._seated and not self._awaits_prefix(session, wanted):
                self._admit(session, wanted)
        while self._promised(wanted) > self._cache_manager.spare:
            # A session that nobody is reading goes first, and then the latest to have come.
            seated = [session for session in self.sessions if session in self._seated]
            self._unseat(min(reversed(seated), key=wanted.__contains__), wanted)
        if running := {lane: s for s, lane in self._seated.items() if s in wanted}:
            self._run(running, self._cache_manager.spare - self._promised(wanted))
            for session in wanted:
                session.passes += 1
        return bool(running)

    def _require_context(self, session: Session) -> None:
        """Grows the context if it has no room for the session's next token, or ends the session."""
        request = session.request
        needed = len(request.text) + (request.remaining > 0)
        if needed <= self._decoder.target.size:
            return
        try:
            self._grow(needed, max(needed, min(request.limit, needed + _REPLY_ROOM)))
        except ContextError as error:
            if len(request.text) > request.prompt_length:
                session.post(Notice(_NO_MEMORY.format(error.context)))
                session.post(ContextFull())
            else:
                session.post(error)
            self._end(session)

    def _run(self, running: dict[Lane, Session], spare_cells: int) -> None:
        # A pass is stopped midway only where that harms no other reply.
        self._watched = next(iter(running.values())).interrupt if len(running) == 1 else Interrupt()
        self._pipeline().watch(self._watched)
        try:
            results = self._decoder.step(list(running), spare_cells)
        except Interrupted:
            return
        except Exception as error:
            results = dict.fromkeys(running, error)
        for lane, result in results.items():
            self._deliver(running[lane], lane, result)

    def _deliver(self, session: Session, lane: Lane, result: Result) -> None:
        request, held = session.request, len(lane.slot.tokens)
        session.steps += (
            max(1, result.count / _TOKENS_A_STEP) if isinstance(result, PrefillOutput) else 1
        )
        if isinstance(result, DecodeOutput):
            ended = not request.remaining or request.text[-1] in self._decoder.ends
        else:
            ended = not (isinstance(result, PrefillOutput) and lane.unread)
        self.length = held
        if ended:
            self._end(session)
        # Reading a text again, after making way, is no news to its reader.
        if ended or not isinstance(result, PrefillOutput) or held > session.reached:
            session.post(result)
        session.reached = max(session.reached, held)

    def _admit(self, session: Session, wanted: Sequence[Session]) -> None:
        """Seats it, if there is room once as few as possible have made way."""
        paused = [other for other in self._seated if other not in wanted]
        later = wanted[wanted.index(session) :]
        served = [s for s in self._seated if s in wanted and _makes_way(s, session, s in later)]
        leavers = paused + sorted(served, key=lambda other: -other.steps)
        for count in range(len(leavers) + 1):
            staying = {s: lane for s, lane in self._seated.items() if s not in leavers[:count]}
            promised = sum(lane.unread for s, lane in staying.items() if s in wanted)
            more = promised + min(_TURN, session.request.remaining)
            slots = [lane.slot for lane in staying.values()]
            if not staying or (
                len(staying) < self._parallel
                and self._cache_manager.fits(session.request.text, _salt(session), more, slots)
            ):
                for leaver in leavers[:count]:
                    self._unseat(leaver, wanted)
                self._seat(session, promised)
                return

    def _seat(self, session: Session, promised: int) -> None:
        request, began = session.request, time.perf_counter()
        # The last token is always read, for its logits.
        slot = self._cache_manager.take(request.text[:-1], request.label, _salt(session), promised)
        self._seated[session] = Lane(request, slot)
        held = len(slot.tokens)
        # What it has to read again does not count towards its turn, or it might never get further.
        session.steps = -2 * max(0, session.reached - held) / _TOKENS_A_STEP
        if session.reached < 0:
            session.reached = held
            session.post(PrefillOutput(held, 0, time.perf_counter() - began))

    def _awaits_prefix(self, session: Session, wanted: Sequence[Session]) -> bool:
        """Whether another is still reading a long stretch that this one will be able to share."""
        return self._decoder.target.can_seq_rm and any(
            shared_length(lane.request.text, session.request.text) - len(lane.slot.tokens) > _TURN
            for other, lane in self._seated.items()
            if other in wanted and not lane.writing and _salt(other) == _salt(session)
        )

    def _promised(self, wanted: Sequence[Session]) -> int:
        """The cells that the running texts need for the tokens that they have."""
        return sum(lane.unread for session, lane in self._seated.items() if session in wanted)

    def _unseat(self, session: Session, wanted: Sequence[Session] = ()) -> None:
        if lane := self._seated.pop(session, None):
            session.turns, session.passes = session.turns + (session in wanted), 0
            lane.close()
            self._cache_manager.release(lane.slot)

    def _end(self, session: Session) -> None:
        self.sessions.remove(session)
        self._unseat(session)


def _salt(session: Session) -> str | None:
    return session.request.options["cache_salt"]


def _makes_way(seated: Session, waiting: Session, came_later: bool) -> bool:
    """Once it has had its turn, or if it has got in ahead of one that has waited for as long."""
    turn = _TURN << min(seated.turns, waiting.turns)
    return seated.steps >= turn or (came_later and waiting.passes >= turn)
