"""Opens a command's listening socket."""

import socket

from dapr_keepalive.core.errors import SettingError
from dapr_keepalive.sidecar.addresses import Address


def open_listener(address: Address, setting_name: str) -> socket.socket:
    try:
        return socket.create_server(address, family=socket.AF_INET6 if ":" in address.host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise SettingError(f"{setting_name}: cannot listen on {address}: {error}") from error
