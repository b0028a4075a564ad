"""The protocols that are spoken over sockets: where a request ends, what it is called, and what is a login."""

import re
from importlib import import_module

from dejarun._providers.protocols.base import MALFORMED, Protocol
from dejarun._values import Data

# By name: its module, its class, how a client's first bytes look, and how a server's do if it speaks first.
_KNOWN = {
    "websocket": ("websocket", "WebSocket", rb"(?is)GET .*\r\nupgrade: *websocket\r\n", None),
    "mongodb": ("mongodb", "MongoDB", rb"(?s).{8}\0\0\0\0[\xd4\xdd]\x07\0\0", None),
    "postgresql": ("postgresql", "PostgreSQL", rb"(?s)\0\0..(\0\x03\0.[a-z]|\x04\xd2\x16[./])", None),
    "mysql": ("mysql", "MySQL", None, rb"(?s).\0\0\0\x0a\d+\.\d"),
    "mqtt": ("brokers", "MQTT", rb"(?s)\x10.{1,4}\0(\x04MQTT|\x06MQIsdp)", None),
    "amqp": ("brokers", "AMQP", rb"AMQP\0\0\x09\x01", None),
    "resp": ("lines", "RESP", rb"\*\d+\r\n\$\d+\r\n", None),
    "smtp": ("lines", "SMTP", rb"(?i)(EHLO|HELO|LHLO) ", rb"220[ -].*SMTP"),
    "ftp": ("lines", "FTP", rb"(USER |AUTH (TLS|SSL)|FEAT\r)", None),
    "imap": ("lines", "IMAP", None, rb"\* (OK|PREAUTH)"),
    "pop3": ("lines", "POP3", None, rb"\+OK"),
    "nats": ("lines", "NATS", rb"CONNECT \{", rb"INFO \{"),
    "stomp": ("lines", "STOMP", rb"(CONNECT|STOMP)\r?\n", None),
    "memcached": ("lines", "Memcached", rb"(gets?|gats?|set|add|replace|cas|delete|incr|decr|touch) \S+.*\r\n", None),
    "http": ("lines", "HTTP", rb"[A-Z]+ \S+ HTTP/1\.\d\r\n", None),
}


def _class(name: str) -> type[Protocol]:
    module, cls, *_ = _KNOWN[name]
    return getattr(import_module(f"{__name__}.{module}"), cls)  # type: ignore[no-any-return]


def detect(first: bytes, from_client: bool) -> Protocol | None:
    """The protocol that a connection's first bytes show."""
    for name, (_, _, client, server) in _KNOWN.items():
        if (pattern := client if from_client else server) and re.match(pattern, first):
            return _class(name)()
    return None


def describe(name: Data, stored: list[Data]) -> Data:
    """The replies on a tape, for people. What cannot be read is given as it is stored."""
    try:
        return (_class(name) if name in _KNOWN else Protocol).describe(stored)
    except MALFORMED:
        return stored
