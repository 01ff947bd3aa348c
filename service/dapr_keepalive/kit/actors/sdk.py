"""Every private name of the Dapr SDK that the kit uses. `pyproject.toml` pins the versions that have them."""

from dapr.actor.runtime._method_context import ActorMethodContext
from dapr.actor.runtime._type_information import ActorTypeInformation

__all__ = ["OVERRIDDEN_HOOKS", "SUPPORTED_VERSIONS", "ActorMethodContext", "ActorTypeInformation"]

SUPPORTED_VERSIONS = "dapr>=1.19,<1.20"

OVERRIDDEN_HOOKS = (
    "_on_pre_actor_method_internal",
    "_save_state_internal",
    "_on_invoke_failed_internal",
    "_on_deactivate_internal",
)
"""`Worker` overrides these methods of `Actor`, so that a subclass can override the public hooks without `super()`."""
