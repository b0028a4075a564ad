"""What a command does to Redis, Memcached or MongoDB."""

from dejarun._kinds import redis_commands
from dejarun._kinds.stores.access import ANYWHERE, Access, Effect, text_of, without_ids
from dejarun._values import Data, texts

_REDIS_STEERING = {"MULTI", "EXEC", "WATCH", "UNWATCH", "DISCARD", "PING"}
# Their replies hold nothing that is stored but a count.
_REDIS_WRITES = {
    "SET", "SETEX", "PSETEX", "SETNX", "MSET", "APPEND", "DEL", "UNLINK", "EXPIRE", "PEXPIRE", "EXPIREAT", "PERSIST",
    "INCR", "INCRBY", "INCRBYFLOAT", "HINCRBY", "HINCRBYFLOAT", "HSET", "HMSET", "HSETNX", "HDEL", "RPUSH", "LPUSH",
    "LSET", "LTRIM", "LREM", "SADD", "SREM", "ZADD", "ZREM", "ZINCRBY", "ZREMRANGEBYSCORE", "ZREMRANGEBYRANK", "XADD",
    "XTRIM", "PFADD", "PUBLISH", "JSON.SET", "JSON.MERGE", "JSON.DEL", "JSON.ARRAPPEND", "TS.ADD",
}  # fmt: skip
_REDIS_ANY_KEY = ("KEYS", "SCAN", "DBSIZE", "RANDOMKEY", "SORT", "FT.", "EVAL", "FCALL", "FLUSH", "TS.M", "TS.QUERY")
_MEMCACHED_WRITES = {"SET", "ADD", "REPLACE", "APPEND", "PREPEND", "DELETE", "TOUCH"}
_MONGODB_WRITES = {"insert", "update", "delete", "bulkWrite", "create", "createIndexes"}


def _family_of(key: str) -> str:
    """What is alike in the keys that one line of code makes."""
    return without_ids(key.partition(":")[0])


def redis(store: str, commands: list[list[Data]]) -> Access:
    reads: set[str] = set()
    writes: set[str] = set()
    shape, is_plain = [], True
    for command in commands:
        name, *words = map(text_of, command or [""])
        shape.append(" ".join([name, *map(_family_of, words[:1])]))
        if name in _REDIS_STEERING:
            continue
        keys = [ANYWHERE] if name.startswith(_REDIS_ANY_KEY) else words  # any word may be a key
        if name in _REDIS_WRITES and not (name == "SET" and "GET" in words[2:]):
            writes.update(words if name in ("MSET", "DEL", "UNLINK") else words[:1])
        else:
            is_plain = False
            reads.update(keys)
            writes.update(keys if redis_commands.writes(command) else ())
    effect: Effect = ("write" if is_plain else "both") if writes else "read" if reads else "steer"
    return Access(store, effect, ", ".join(shape), commands, frozenset(reads), frozenset(writes))


def memcached(store: str, sent: Data, writes: bool | None) -> Access:
    name, *words = text_of(sent).partition("\r\n")[0].split() or [""]
    shape, is_one = " ".join([name, *map(_family_of, words[:1])]), text_of(sent).count("\r\n") <= 2
    if name.upper() in _MEMCACHED_WRITES:
        values = [words[:1], text_of(sent).partition("\r\n")[2]]
        return Access(store, "write", shape, values, writes=frozenset(words[:1] if is_one else [ANYWHERE]))
    keys = frozenset(words)
    return (
        Access(store, "read", shape, sent, keys) if writes is False else Access(store, "both", shape, sent, keys, keys)
    )


def mongodb(address: str, command: dict[str, Data], writes: bool | None) -> Access:
    verb, subject = next(iter(command.items()))
    store, collection = f"{address}/{command.get('$db')}", command.get("collection", subject)
    shape = f"{verb} {collection}"
    if verb in ("commitTransaction", "abortTransaction"):
        return Access(store, "steer", shape)
    places = frozenset([collection if isinstance(collection, str) else ANYWHERE])
    if verb in _MONGODB_WRITES:
        return Access(store, "write", shape, command, writes=places, rows=len(command.get("updates", [None])))
    reads = places.union(map(text_of, texts(command.get("pipeline"))))  # a stage may name another collection
    return Access(store, "both" if writes else "read", shape, command, reads, reads if writes else frozenset())
