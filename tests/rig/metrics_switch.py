"""Turns the recording of the kit's metrics off and on in this process, so that a benchmark can measure its cost."""

from dapr_keepalive.kit.metrics import TypeMetrics

_METHODS = {name: vars(TypeMetrics)[name] for name in ("count_outcome", "record_handler_start", "record_handler_end")}
_ignore_arguments = "".format
"""It is implemented in C, so a call costs much less than one to an empty Python function."""


def set_metrics_enabled(is_enabled):
    for name, method in _METHODS.items():
        setattr(TypeMetrics, name, method if is_enabled else _ignore_arguments)
