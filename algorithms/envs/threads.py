"""Run an episode's calls on a thread of its own, so that a slow one holds up no other episode."""

import asyncio
import contextlib
import functools
import queue
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from algorithms.envs.alarms import ThreadAlarm, raise_in_thread
from rewards import debugging
from rewards.calling import TookTooLong
from rewards.user_code import place_in_stack

T = TypeVar("T")


class CallThread:
    """Runs one episode's calls in turn, each with a time limit, on one daemon thread, as a SQLite connection needs."""

    def __init__(self, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._latest: Future[Any] | None = None
        self._awaiting: Future[Any] | None = None  # the latest coroutine of the user's
        self._is_abandoned = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    @property
    def is_free(self) -> bool:
        """Whether the thread can take another call now."""
        return not self._is_abandoned and (self._latest is None or self._latest.done())

    def submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        """Queue a call. If it outlasts the timeout, its future fails with TookTooLong and the thread is abandoned."""
        self._latest = future = Future[T]()
        self._calls.put((future, functools.partial(work, *arguments)))
        return future

    def awaited(self, awaitable: Awaitable[T]) -> T:
        """Run a user's coroutine and return its result. All episodes share its event loop, as users' clients need."""
        with _LOOP_LOCK:
            loop = _event_loop()
        self._awaiting = running = asyncio.run_coroutine_threadsafe(_outcome(awaitable, self.timeout_seconds + 1), loop)
        return running.result()()

    def end(self) -> None:
        """Let the thread end after the calls that were submitted."""
        self._calls.put(None)

    def abandon(self) -> None:
        """Give the thread up, and interrupt its running call at the next line of Python, which ends a busy loop."""
        self._is_abandoned = True
        if self._thread.is_alive():  # before it may end, since a new thread could then take over its ident
            raise_in_thread(self._thread.ident or 0, TookTooLong())
        self.end()
        if self._awaiting:
            self._awaiting.cancel()

    def _serve(self) -> None:
        alarm = ThreadAlarm()
        with contextlib.suppress(TookTooLong, InvalidStateError):
            while call := self._calls.get():
                future, work = call
                timer = threading.Timer(self.timeout_seconds, self._time_out, [future])
                timer.daemon = True
                timer.start()
                try:
                    with alarm.standing_in():
                        result = work()
                    future.set_result(result)
                except BaseException as error:
                    future.set_exception(error)
                finally:
                    timer.cancel()

    def _time_out(self, future: Future[Any]) -> None:
        """Fail a call that has reached its time limit, unless a user is debugging."""
        if debugging.is_attended.is_set():
            return
        frame = sys._current_frames().get(self._thread.ident or 0)
        self._is_abandoned = True
        with contextlib.suppress(InvalidStateError):
            future.set_exception(TookTooLong(place_in_stack(frame) if frame else ""))
            return self.abandon()
        self._is_abandoned = False  # the call has just returned


async def _outcome(awaitable: Awaitable[T], seconds: float) -> Callable[[], T]:
    """Await a user's coroutine, and return a function that gives its result or raises its error.

    If the task itself raised, a SystemExit would stop the event loop of all episodes.
    """
    outcome = Future[T]()
    try:
        async with asyncio.timeout(seconds):
            outcome.set_result(await awaitable)
    except BaseException as error:
        outcome.set_exception(error)
    return outcome.result


def is_event_loop_blocked(seconds: float) -> bool:
    """Whether a user's coroutine keeps the event loop that all episodes share from running for so long."""
    with _LOOP_LOCK:
        loop = _event_loop()
    has_run = threading.Event()
    loop.call_soon_threadsafe(has_run.set)
    return not has_run.wait(seconds)


_LOOP_LOCK = threading.Lock()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
