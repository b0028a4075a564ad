"""Sends questions to providers from several threads, within their rate limits and the caller's budget."""

import math
import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from dejarun._experiments.resample.questions import Question
from dejarun._providers import reading, rewrite
from dejarun._providers.parts import Reply, Unreadable

AT_ONCE = 4
_RETRIES_WHEN_LIMITED, _RETRIES = 6, 2
_LONGEST_WAIT = 600
_TIMEOUT = urllib3.Timeout(connect=15, read=600)


class Failed(Exception):
    """A trial got no reply that can be judged."""


class NotSent(Exception):
    """A trial was not made: the budget is spent, or its endpoint has been given up."""


class Sender:
    """Attributes: `calls`, the requests made, retries included; `given_up`, why an endpoint is asked no more."""

    def __init__(self, max_calls: int | None) -> None:
        self.calls = 0
        self.given_up: dict[tuple[str, str], str] = {}
        self._max_calls = math.inf if max_calls is None else max_calls
        self._not_before: dict[str, float] = {}
        self._pools: dict[str | None, urllib3.PoolManager] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            for pool in self._pools.values():
                pool.clear()

    def ask(self, question: Question) -> Reply:
        """Raises `Failed` or `NotSent`."""
        host, problem, attempt = urlsplit(question.url).netloc, "", 0
        while self._take_turn(host, question.model):
            wait, retries, is_lasting = 0.5 * 2**attempt, _RETRIES, False
            try:
                response = self._pool(question.url).request(
                    "POST", question.url, body=question.body, headers=question.headers,
                    timeout=_TIMEOUT, retries=False, redirect=False,
                )  # fmt: skip
            except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
                problem = f"no reply from {host}: {error.__cause__ or error}"
                is_lasting = not isinstance(
                    error, urllib3.exceptions.ProtocolError | urllib3.exceptions.ReadTimeoutError
                )
            else:
                reply, status = _read(question, response), response.status
                if reply.error is None:
                    return reply
                problem = f"{reply.error['type']}: {reply.error['message']}"
                asked_wait = _retry_after(response.headers)
                wait = wait if asked_wait is None else asked_wait
                retries = _RETRIES_WHEN_LIMITED if status == 429 else _RETRIES if status >= 500 or status == 408 else 0
                if refusal := _refusal(question, status, response.data, wait if retries else 0):
                    problem, retries = f"{refusal} ({problem[:300]})", 0
                elif retries and (status == 429 or asked_wait is not None):
                    with self._lock:  # every thread waits
                        self._not_before[host] = max(self._not_before.get(host, 0), time.monotonic() + wait)
                    wait = 0
                is_lasting = bool(refusal) or status == 429
            problem = problem.replace(question.key, "[key]") if len(question.key) > 7 else problem
            if (attempt := attempt + 1) > retries:
                if is_lasting:
                    self.given_up[host, question.model] = problem
                break
            self._closed.wait(wait)
        raise Failed(problem) if problem else NotSent

    def _take_turn(self, host: str, model: str) -> bool:
        while not self._closed.is_set():
            with self._lock:
                if self.calls >= self._max_calls or (host, model) in self.given_up:
                    break
                if (left := self._not_before.get(host, 0) - time.monotonic()) <= 0:
                    self.calls += 1
                    return True
            self._closed.wait(left)
        return False

    def _pool(self, url: str) -> urllib3.PoolManager:
        address, proxies = urlsplit(url), getproxies()
        proxy = None if proxy_bypass(address.netloc) else proxies.get(address.scheme) or proxies.get("all")
        with self._lock:
            if proxy not in self._pools:
                self._pools[proxy] = _new_pool(proxy)
            return self._pools[proxy]


def _new_pool(proxy: str | None) -> urllib3.PoolManager:
    authorities = os.environ.get("REQUESTS_CA_BUNDLE") or None  # OpenSSL reads SSL_CERT_FILE itself
    if proxy is None:
        return urllib3.PoolManager(maxsize=AT_ONCE, ca_certs=authorities)
    address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    login = urllib3.make_headers(proxy_basic_auth=unquote(address.auth or "") or None)
    return urllib3.ProxyManager(address.url, proxy_headers=login, maxsize=AT_ONCE, ca_certs=authorities)


def _read(question: Question, response: urllib3.BaseHTTPResponse) -> Reply:
    problem = "the reply is no model's"
    try:
        answered = reading.read_reply(question.url, lambda: question.body, response.status, [], response.data)
        if answered is not None:
            return answered.reply
    except Unreadable as error:
        problem = str(error)
    return Reply(error={"type": f"HTTP {response.status}", "message": problem})


def _refusal(question: Question, status: int, body: bytes, wait: float) -> str | None:
    """Why no later call to this model would fare better."""
    if rewrite.is_unknown_model(status, body):
        if question.is_pinned:
            return f"the provider does not offer {question.model}, the snapshot that was recorded. Choose with --model"
        return f"the provider does not offer {question.model}. Choose another with --model"
    if status in (401, 403):
        return "the provider refused the key" if question.key else "the provider wants a key"
    if status == 402 or (status == 429 and b"insufficient_quota" in body):
        return "the account has no credit left"
    if status in (404, 405) or 300 <= status < 400:
        return f"no model is served at {question.url}"
    return f"the provider asks for a pause of {wait:.0f} seconds" if wait > _LONGEST_WAIT else None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if (seconds := float(headers[name]) * unit) >= 0:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
