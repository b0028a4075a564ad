"""Sends questions to providers from several threads, within their rate limits and the caller's budget."""

import os
import threading
import time
from collections.abc import Iterable, Iterator
from itertools import count
from queue import SimpleQueue
from typing import NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from dejarun._experiments.budget import Budget
from dejarun._experiments.resample import refusals
from dejarun._experiments.resample.question import Question
from dejarun._providers import prices
from dejarun._providers.forecast import Forecast
from dejarun._providers.parts import Reply

AT_ONCE = 4
_BETWEEN_LOOKS = 0.05  # seconds, while a call waits for room under --max-usd
_TIMEOUT = urllib3.Timeout(connect=15, read=600)
_Label = TypeVar("_Label")


class Failed(NamedTuple):
    """A question that was sent, and got no reply that can be judged."""

    message: str


class Sender:
    """Asks models, with retries. Several senders may share a budget.

    Attributes:
        calls: The requests that it has made, retries included.
        usd: What their replies cost, or None if a price is not known.
        given_up: Why a model at a host is asked no more.
        too_dear: What a call might have cost that `--max-usd` had no room for.
    """

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.calls = 0
        self.usd: float | None = 0.0
        self.given_up: dict[tuple[str, str], str] = {}
        self.too_dear = 0.0
        self._seen = Forecast()
        self._not_before: dict[str, float] = {}
        self._pools: dict[str | None, urllib3.PoolManager] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            for pool in self._pools.values():
                pool.clear()

    def ask(self, question: Question) -> Reply | Failed | None:
        """The reply to one question. None if it was not sent: the budget is spent, or the model has been given up."""
        host, problem = urlsplit(question.url).netloc, ""
        for attempt in count():
            if (held := self._take_turn(host, question)) is None:
                break
            try:
                response = self._pool(question.url).request(
                    "POST", question.url, body=question.body, headers=question.headers_now(),
                    timeout=_TIMEOUT, retries=False, redirect=False,
                )  # fmt: skip
            except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
                problem = f"no reply from {host}: {error.__cause__ or error}"
                was_sent = isinstance(error, urllib3.exceptions.ProtocolError | urllib3.exceptions.ReadTimeoutError)
                self.budget.settle(held, None if was_sent else 0.0)
                refusal, is_lasting = refusals.Refusal(refusals.RETRIES), not was_sent
            else:
                reply = question.read(response.status, response.data)
                self._pay(question, held, reply if response.status < 300 else None)
                if reply.error is None:
                    return reply
                problem = f"{reply.error['type']}: {reply.error['message']}"
                refusal = refusals.read(question, response.status, response.headers, response.data, problem)
                is_lasting = bool(refusal.lasting) or refusal.is_rate_limit
            problem = question.without_key(problem)
            problem = f"{refusal.lasting} ({problem[:300]})" if refusal.lasting else problem
            if attempt >= refusal.retries:
                if is_lasting:
                    self.given_up[host, question.model] = problem
                break
            wait = 0.5 * 2**attempt if refusal.wait is None else refusal.wait
            if refusal.is_rate_limit or refusal.wait is not None:
                with self._lock:  # every thread waits
                    self._not_before[host] = max(self._not_before.get(host, 0), time.monotonic() + wait)
            else:
                self._closed.wait(wait)
        return Failed(problem) if problem else None

    def ask_each(self, questions: Iterable[tuple[_Label, Question]]) -> Iterator[tuple[_Label, Reply | Failed | None]]:
        """Ask several at once, and give each result with its question's label, as it comes."""
        results: SimpleQueue[tuple[_Label, Reply | Failed | None] | Exception] = SimpleQueue()

        def ask(label: _Label, question: Question) -> None:
            try:
                results.put((label, self.ask(question)))
            except Exception as error:
                results.put(error)

        waiting, under_way = iter(questions), 0
        while True:
            # The first call goes alone: it shows whether the key and the model are good, and what a call costs.
            room = AT_ONCE if self.calls else 1
            while under_way < room and (due := next(waiting, None)):
                threading.Thread(target=ask, args=due, daemon=True).start()  # so that Ctrl-C need not wait for it
                under_way += 1
            if not under_way:
                return
            if isinstance(result := results.get(), Exception):
                raise result
            under_way -= 1
            yield result

    def _take_turn(self, host: str, question: Question) -> float | None:
        """Wait until the host may be asked, and give the dollars that are set aside. None if it may not be."""
        while not self._closed.is_set():
            with self._lock:
                if self.budget.left[0] == 0 or (host, question.model) in self.given_up:
                    break
                if (left := self._not_before.get(host, 0) - time.monotonic()) <= 0:
                    may_be_freed = self.budget.under_way  # a call under way may cost less than was set aside
                    most = None if self.budget.max_usd is None else question.most_usd(self._seen)
                    held = self.budget.take(most)
                    self.calls += held is not None
                    if held is not None or not may_be_freed:
                        self.too_dear = self.too_dear if held is not None else max(most or 0.0, self.budget.dearest)
                        return held
                    left = _BETWEEN_LOOKS
            self._closed.wait(left)
        return None

    def _pay(self, question: Question, held: float, reply: Reply | None) -> None:
        with self._lock:
            usd = 0.0 if reply is None else question.usd(reply)
            self.usd = prices.total([self.usd, usd])
            if reply is not None and self.budget.max_usd is not None:
                self._seen = self._seen.after(question.body, reply.usage)
        self.budget.settle(held, usd)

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
