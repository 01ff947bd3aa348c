import logging

import pytest
import structlog


@pytest.fixture
def get_logs():
    """Yield a function that returns the lines logged so far for an event's name."""
    with structlog.testing.capture_logs() as lines:
        yield lambda event=None: [line for line in lines if event in (None, line["event"])]


@pytest.fixture
def fail_on_background_errors(caplog):
    """The kit only logs an exception from one of its background tasks."""
    caplog.set_level(logging.ERROR)
    yield
    assert not [each.exc_info for each in caplog.get_records("call") if "background task" in each.getMessage()]
