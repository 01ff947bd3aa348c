"""Runs a thread for the duration of a `with` block."""

import threading


class BackgroundThread(threading.Thread):
    """A subclass's `run` must return when `_stop_event` is set."""

    def __init__(self):
        super().__init__()
        self._stop_event = threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        self.join()
