"""MQTT, and AMQP 0-9-1."""

from dejarun._providers.protocols.base import Framed, Request, big, readable, text
from dejarun._values import Data

_PACKETS = (  # noqa: SIM905
    "reserved connect connack publish puback pubrec pubrel pubcomp subscribe suback unsubscribe unsuback ping pong "
    "disconnect auth"
).split()
_METHODS = {
    10: "connection", 20: "channel", 40: "exchange", 50: "queue", 60: "basic", 85: "confirm", 90: "tx",
    (40, 10): "declare", (40, 20): "delete", (50, 10): "declare", (50, 20): "bind", (50, 30): "purge",
    (50, 40): "delete", (60, 10): "qos", (60, 20): "consume", (60, 30): "cancel", (60, 40): "publish",
    (60, 60): "deliver", (60, 70): "get", (60, 80): "ack", (60, 90): "reject", (60, 120): "nack", (90, 20): "commit",
    (20, 10): "open", (20, 40): "close", (10, 31): "tune", (10, 40): "open", (10, 50): "close",
    (85, 10): "select", (90, 10): "select", (90, 30): "rollback", (50, 50): "unbind", (60, 72): "get-empty",
}  # fmt: skip


class MQTT(Framed):
    name = "mqtt"

    @staticmethod
    def _header(data: bytes | bytearray) -> tuple[int, int] | None:
        """Its length, and that of the rest."""
        size = 0
        for place, byte in enumerate(data[1:5]):
            size |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                return place + 2, size
        return None

    def size(self, data: bytearray, from_client: bool) -> int | None:
        return sum(header) if (header := self._header(data)) else None

    def fields(self, message: bytes) -> list[bytes]:
        start = (self._header(message) or (1,))[0]
        if message[0] >> 4 != 3:
            return [message[:start], message[start:]]
        topic = start + 2 + big(message[start : start + 2])
        payload = topic + (2 if message[0] & 6 else 0)  # a packet's number
        return [message[: start + 2], message[start + 2 : topic], message[topic:payload], message[payload:]]

    @staticmethod
    def _packet(fields: list[bytes]) -> dict[str, Data]:
        kind = _PACKETS[fields[0][0] >> 4]
        if kind == "publish":
            return {kind: text(fields[1]), "flags": fields[0][0] & 7, "payload": readable(fields[3])}
        return {kind: "" if kind in ("connect", "auth") else readable(fields[1][2:])}

    def read(self, messages: list[bytes]) -> Request:
        packets = [self._packet(self.fields(message)) for message in messages]
        kinds = dict.fromkeys(next(iter(packet)) for packet in packets)
        if kinds.keys() <= {"connect", "auth"}:
            return self.login()
        role = "chore" if kinds.keys() <= {"ping", "disconnect"} else "step"
        name = " ".join([*kinds, packets[0].get("publish", "")]).strip()
        prepares = kinds.keys() <= {"subscribe", "unsubscribe"}
        return Request(name, packets, role, "publish" in kinds, prepares)  # type: ignore[arg-type]

    @classmethod
    def describe(cls, stored: list[Data]) -> Data:
        return [cls._packet(fields) for messages in stored for fields in messages]


class AMQP(Framed):
    name = "amqp"

    def size(self, data: bytearray, from_client: bool) -> int | None:
        return 8 if data.startswith(b"AMQP") else big(data[3:7]) + 8 if len(data) >= 7 else None

    def fields(self, message: bytes) -> list[bytes]:
        return [message[:7], message[7:-1], message[-1:]]

    @staticmethod
    def _frame(message: bytes) -> tuple[str, Data]:
        if message[0] != 1:
            kind = {2: "properties", 3: "body", 8: "heartbeat"}.get(message[0], "hello")
            return kind, readable(message[7:-1])
        group, method = big(message[7:9]), big(message[9:11])
        if group == 10 and method in (11, 21, 70):
            return "login", ""
        answers = _METHODS.get((group, method - 1))
        name = _METHODS.get((group, method), f"{answers}-ok" if answers else method)
        return f"{_METHODS.get(group, group)}.{name}", readable(message[11:-1])

    def read(self, messages: list[bytes]) -> Request:
        frames = [self._frame(message) for message in messages]
        kinds = dict.fromkeys(kind for kind, _ in frames)
        if kinds.keys() == {"login"}:
            return self.login()
        is_greeting = all(kind.startswith(("hello", "heartbeat", "connection.", "channel.")) for kind in kinds)
        writes = not is_greeting and not kinds.keys() <= {
            "basic.qos",
            "basic.consume",
            "basic.cancel",
            "confirm.select",
        }
        content = [{"channel": big(raw[1:3]), kind: value} for raw, (kind, value) in zip(messages, frames, strict=True)]
        return Request(" ".join(kinds), content, "greeting" if is_greeting else "step", writes)

    @classmethod
    def describe(cls, stored: list[Data]) -> Data:
        return [dict([cls._frame(b"".join(fields))]) for messages in stored for fields in messages]
