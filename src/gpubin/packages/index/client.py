"""Requests to an index, as pip would make them. Every failure is a `ReadError` that holds no credential."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import TypeVar

import httpx2
from unearth.auth import MultiDomainBasicAuth

from gpubin.errors import InputError, ReadError, one_line
from gpubin.io.span import escaped
from gpubin.model import Location
from gpubin.packages.index.addresses import host_of, without_secrets
from gpubin.packages.index.settings import IndexSettings
from gpubin.version import __version__

T = TypeVar("T")
_PASSING = (408, 429, 500, 502, 503, 504, 520, 527)
_MOST_REDIRECTS, _LONGEST_WAIT = 10, 60
_LARGEST_PAGE = 256 << 20

# It would print the address of each refused request.
logging.getLogger("unearth").addHandler(logging.NullHandler())


class Interruption(Exception):
    """A failure that another try may not meet."""

    def __init__(self, why: str, wait: float = 0) -> None:
        super().__init__(why)
        self.wait = wait


class Client:
    def __init__(self, settings: IndexSettings) -> None:
        self._settings, self.fetched_bytes = settings, 0
        self._auth = MultiDomainBasicAuth(prompting=False, index_urls=[*settings.indexes, *settings.find_links])
        self._closing = contextlib.ExitStack()
        self._session = cache(self._new_session)

    def close(self) -> None:
        self._closing.close()

    def _new_session(self, is_trusted: bool) -> httpx2.Client:
        settings, cert = self._settings, self._settings.cert
        try:
            context = httpx2.create_ssl_context(verify=not is_trusted)
            if cert and not is_trusted:
                context.load_verify_locations(*((None, cert) if os.path.isdir(cert) else (cert,)))
            if cert := settings.client_cert:
                context.load_cert_chain(cert)
        except OSError as error:
            raise InputError(f"{escaped(cert or '')}: cannot use this certificate: {one_line(error)}") from None
        proxy = settings.proxy and ("" if "://" in settings.proxy else "http://") + settings.proxy
        headers = {"User-Agent": f"gpubin/{__version__}"}
        try:
            session = httpx2.Client(verify=context, proxy=proxy, timeout=settings.timeout, headers=headers)
        except (ValueError, ImportError, httpx2.InvalidURL):
            raise InputError("the proxy that pip's settings or the environment name cannot be used") from None
        return self._closing.enter_context(session)

    def is_trusted(self, address: str) -> bool:
        host = host_of(address).lower()
        return any(own.lower() in (host, host.rpartition(":")[0]) for own in self._settings.trusted_hosts)

    def get(
        self,
        address: str,
        name: str,
        use: Callable[[httpx2.Response], T],
        headers: Callable[[], Mapping[str, str]] = dict,
    ) -> T:
        """Give the answer to `use`, and try again after what may pass. `name` is what errors call it.

        A try whose headers differ from the last one's has got further, and starts the count anew.
        """
        failures, before = 0, None
        while True:
            asked = headers()
            failures, before = failures * (asked == before), asked
            try:
                with self._answer(address, asked) as response:
                    return use(response)
            except (httpx2.InvalidURL, httpx2.UnsupportedProtocol, ValueError):
                why, wait = "that is not an address", None
            except (Interruption, httpx2.HTTPError) as error:
                why, wait = _trouble(error)
            if wait is None or failures == self._settings.retries:
                tries = f" ({failures + 1} tries)" * bool(failures)
                raise ReadError(Location(name), escaped(f"cannot fetch it from {host_of(address)}: {why}{tries}"))
            time.sleep(max(wait, min(0.125 * 2**failures, _LONGEST_WAIT)))
            failures += 1

    @contextlib.contextmanager
    def _answer(self, address: str, headers: Mapping[str, str]) -> Iterator[httpx2.Response]:
        """Each step of a redirect gets the credentials and the trust of its own host."""
        for _ in range(_MOST_REDIRECTS):
            session = self._session(self.is_trusted(address))
            with session.stream("GET", address, headers=headers, auth=self._auth) as response:
                try:
                    if response.status_code in _PASSING:
                        wait = response.headers.get("Retry-After", "")
                        raise Interruption(status_of(response), int(wait) if wait.isdecimal() else 0)
                    if not response.has_redirect_location:
                        yield response
                        return
                finally:
                    self.fetched_bytes += response.num_bytes_downloaded
                address = str(response.url.join(response.headers["Location"]))
        raise httpx2.TooManyRedirects("it redirects without end")


def _trouble(error: Exception) -> tuple[str, float | None]:
    """The cause, and how long to wait at least. None if waiting is of no use."""
    if isinstance(error, Interruption):
        is_long = error.wait > _LONGEST_WAIT
        return f"{error}{f', and asks to wait {error.wait:,.0f} seconds' * is_long}", None if is_long else error.wait
    if isinstance(error, httpx2.TimeoutException):
        return "it did not answer in time", 0
    why = without_secrets(one_line(error)) or type(error).__name__
    if isinstance(error, httpx2.ConnectError) and "certificate" in why.lower():
        return f"its certificate is not trusted; name the authority's in PIP_CERT ({why})", None
    is_final = isinstance(error, httpx2.TooManyRedirects | httpx2.HTTPStatusError | httpx2.DecodingError)
    return why, None if is_final else 0


def status_of(response: httpx2.Response) -> str:
    advice = "; give credentials as for pip, in the index's address or in .netrc" * (response.status_code == 401)
    return f"it answers {response.status_code} {httpx2.codes.get_reason_phrase(response.status_code)}{advice}"


def require_success(response: httpx2.Response) -> None:
    if not response.is_success:
        raise httpx2.HTTPStatusError(status_of(response), request=response.request, response=response)


def body_of(response: httpx2.Response) -> bytes:
    require_success(response)
    body = bytearray()
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) > _LARGEST_PAGE:
            raise httpx2.DecodingError("its answer has no end")
    return bytes(body)
