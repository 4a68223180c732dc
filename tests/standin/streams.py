"""A model of CUDA's streams and events. Each stream is a thread that starts late, so that work which
is not properly waited for has not yet happened."""

import itertools
import queue
import threading
import time
import weakref

_LAG_SECONDS = 0.0005
_current = threading.local()
by_pointer = weakref.WeakValueDictionary()


def _serve(work):
    while True:
        idle = work.empty()
        action = work.get()
        if action is None:
            return
        if idle:
            time.sleep(_LAG_SECONDS)
        action()
        del action
        work.task_done()


class Stream:
    _pointers = itertools.count()

    def __init__(self, non_blocking=False):
        self.ptr, self.capturing, self._work = next(self._pointers), False, queue.Queue()
        self._work.mutex = threading.RLock()  # a finalizer may enqueue from inside the queue's own code
        for name in ("not_empty", "not_full", "all_tasks_done"):
            setattr(self._work, name, threading.Condition(self._work.mutex))
        by_pointer[self.ptr] = self
        threading.Thread(target=_serve, args=(self._work,), daemon=True).start()
        weakref.finalize(self, self._work.put, None).atexit = False

    @staticmethod
    def from_external(foreign):
        return by_pointer[foreign.__cuda_stream__()[1]]

    def enqueue(self, action):
        self._work.put(action)

    @property
    def done(self):
        return not self._work.unfinished_tasks

    def synchronize(self):
        assert not self.capturing, "a stream was synchronised during a capture"
        self._work.join()

    def wait_event(self, event):
        if not event.done:
            self.enqueue(event.passed.wait)

    def is_capturing(self):
        return self.capturing

    def __enter__(self):
        _current.stack = [*getattr(_current, "stack", []), self]
        return self

    def __exit__(self, *_):
        _current.stack.pop()


Stream.null = Stream()


class Event:
    passed = None

    def __init__(self, disable_timing=False):
        pass

    def record(self, stream):
        assert not stream.capturing, "an event that is queried later was recorded during a capture"
        self.passed = None if stream.done else threading.Event()
        if self.passed:
            stream.enqueue(self.passed.set)

    @property
    def done(self):
        return self.passed is None or self.passed.is_set()


def current():
    stack = getattr(_current, "stack", None)
    return stack[-1] if stack else Stream.null
