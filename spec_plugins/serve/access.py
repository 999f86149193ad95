"""Who may use the server: its API keys, and the checks that keep other sites' pages out of it."""

import hashlib
import ipaddress
import secrets
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from urllib.parse import urlsplit

from spec_plugins.serve.errors import ApiError
from spec_plugins.serve.task import Client

# No one can register a name under these, so no page can have its origin there.
_OWN_SUFFIXES = (".localhost", ".internal")


@dataclass(frozen=True)
class Access:
    host: str  # as `--host` gave it
    is_loopback: bool
    api_keys: Sequence[str] = ()
    origins: Sequence[str] = ()  # the origins whose pages may call the server; "*" for all
    hosts: Sequence[str] = ()  # further names of the server; "*" for all
    shares_cache: bool = False  # whether the clients that have one key share what they have cached

    def check_browser(self, headers: Mapping[str, str]) -> None:
        """A web page can post to any address, and read the answer once its own DNS name points there.

        Such a page has no API key, so a server that needs a key accepts any host name, such as a proxy's.
        """
        origin = headers.get("origin")
        host = headers.get("host")
        if origin is not None and not {"*", origin.lower()} & set(self.origins):
            message = f"Pages from {origin!r} may not call this server. Start it with --allow-origin to let them."
            raise ApiError(message, status=403, code="origin_not_allowed")
        if host is not None and not self.api_keys and not self._is_own_name(host):
            message = f"This server does not answer as {host!r}. Start it with --allow-host or --api-key to let it."
            raise ApiError(message, status=403, code="host_not_allowed")

    def key_of(self, headers: Mapping[str, str]) -> str | None:
        """Return the request's key, or None if the server needs none. Anthropic's clients send it as `x-api-key`."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        pairs = product(given, self.api_keys)
        matches = [key for text, key in pairs if secrets.compare_digest(text.encode("latin-1"), key.encode())]
        if self.api_keys and not matches:
            raise ApiError("The API key is missing or wrong.", status=401, code="invalid_api_key")
        return matches[0] if matches else None

    def scope_of(self, api_key: str | None, cache_salt: str | None, client: Client) -> bytes:
        """Requests share cached prompts and drafters' memory only within a scope. It is the same after a restart."""
        return hashlib.sha256(ascii((api_key, cache_salt, None if self.shares_cache else client)).encode()).digest()

    def _is_own_name(self, host: str) -> bool:
        try:
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        except ValueError:
            return False
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        is_on_this_network = not self.is_loopback and ("." not in name or name.endswith(".local"))
        return bool({"*", name} & self._names) or name.endswith(_OWN_SUFFIXES) or is_on_this_network

    @cached_property
    def _names(self) -> set[str]:
        return {name.lower() for name in ("localhost", self.host, socket.gethostname(), *self.hosts)}
