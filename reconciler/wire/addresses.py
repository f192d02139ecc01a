"""Recognises loopback addresses, the only ones on which server and client allow plain HTTP."""

import ipaddress


def is_loopback(host: str) -> bool:
    """No name but `localhost` counts: what another resolves to may change."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
