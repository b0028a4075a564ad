"""Whether a name, and the value under it, make a secret.

A wrong yes is costly too: the program gets a placeholder on replay, and may then act otherwise.
"""

import re

from dejarun._patterns import lazy

# How much a name says. Under a WEAK one (`token`, `MAPS_KEY`) only a value that looks generated is a secret.
# A FAINT one (`API_KEY_SHOP`) may as well be about a secret, so its value must be long, and one word, too.
NO, FAINT, WEAK, STRONG, CHOSEN = range(5)

# Every name that is not NO contains one of these.
ANCHORS = tuple(b"key token secret pass pwd auth cookie credential sig jwt sess _pat _pw hook appid".split())


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_VARIANTS = _words("prod production dev staging test live old new value b64 base64 hex raw backup plain string")
_PASSWORDS = ("password", "passwd", "passphrase", "secret", "apikey", "secretkey", "accesskey", "privatekey")
_SECRET_KEYS = _words(
    "api secret private access auth signing encryption master license licence subscription account app application "
    "client admin service role consumer shared functions webhook developer"
)
_PLAIN_KEYS = _words(
    "public pub publishable cache sort partition primary foreign idempotency object s3 gpg host row hash range "
    "routing group lookup unique index project issue site dedup websocket"
)
_SECRET_TOKENS = _words("access refresh id auth api bearer session security bot private oauth secret personal identity")
_PLAIN_TOKENS = _words(
    "page next prev previous continuation continue sync pagination paging cursor resume delta skip start starting end "
    "bos eos pad unk sep cls mask stop max min first last per special cancel cancellation progress idempotency "
    "request client lock change scroll input output"
)
_VENDORS = _words("openai anthropic claude gemini google groq mistral cohere deepseek openrouter azure stripe tavily")
_ABOUT_A_SECRET = _words(
    "id ids name names arn url uri file path dir header hash digest sha fingerprint type prefix version endpoint "
    "address contract mint ref alias audience issuer"
)
_PLAIN_PASSWORDS = _words("is has use no require requires show hide need needs ask forgot")
# Words that fill the place of a secret and are none.
_DUMMIES = _words(
    "unused ollama empty none null nil dummy fake test testing example sample placeholder changeme todo tbd na n a "
    "not no needed required optional used set unset missing your my here key api token sk lm studio vllm local "
    "anything whatever true false yes on off string str text password secret hidden masked redacted undefined "
    "default x xx xxx xxxx bearer basic include omit same origin invalid incorrect expired value boolean integer number"
)

_WORD = lazy(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_NAME = lazy(r"[\w.\-]{1,80}")
_ORDINARY = lazy(rb"[A-Z]?[a-z]{1,12}|[A-Z]{1,12}|[0-9.]{1,9}")
_TOKENS = lazy(rb"[\w+/=~.,-]+")
_REFERENCE = lazy(
    rb"\$\{|\$\(|\$[A-Z_]+$|\$[a-z_]+$|\{\{|\{[\w.\[\]]*\}$|<.*>$|%\(|%s$|\[.*\]$|\{\s*\\*[\"']|[*.\xe2\x80\xa2\xa6]+$"
    rb"|\w+://|os\.environ|[A-Z]+(?:_[A-Z]+)*_(?:KEY|TOKEN|SECRET|PASSWORD)$"
)
_PATH = lazy(rb"(?:~|\.{0,2})/[\w.\-/ ]*|[A-Z]:\\.*|[\w.\-/]+\.(?:json|pem|key|txt|ya?ml|env|p12|toml)")
_PROSE = lazy(rb"(?i)\b(?:the|a|an|your|is|must|for|of|to|not|or|and|with|enter|password|key|token|secret)\b")
_KINDS = bytes(
    ord("0") if c in b"0123456789" else ord("a") if 97 <= c <= 122 else ord("A") if 65 <= c <= 90 else ord(".")
    for c in range(256)
)


def strength(name: str) -> int:
    # Capitals may part the words of a name, or mean nothing, as in an HTTP header.
    return max(_strength(name), _strength(name.lower())) if "-" in name else _strength(name)


def _strength(name: str) -> int:
    if not _NAME.fullmatch(name):
        return NO
    words = [word.lower() for word in _WORD.findall(name)]
    while len(words) > 1 and (words[-1] in _VARIANTS or words[-1].isdigit()):
        words.pop()
    if words[-3:] in (["access", "key", "id"], ["secret", "key", "base"]):
        return STRONG
    if not words or words[0] in _PLAIN_PASSWORDS:
        return NO
    last, before = words[-1], words[-2] if len(words) > 1 else ""
    shouted = name.isupper()
    if last.endswith(_PASSWORDS) or last in ("authorization", "cookie"):
        return STRONG
    if last in ("pwd", "pass"):
        if last == "pwd":
            return NO if name == "PWD" or before == "old" else STRONG
        return STRONG if shouted and before else WEAK
    if last in ("key", "keys"):
        if before in _SECRET_KEYS:
            return STRONG
        if before in _VENDORS:
            return WEAK
        return WEAK if before and before not in _PLAIN_KEYS and (shouted or words[0] == "x") else NO
    if last.endswith("token"):
        before = last.removesuffix("token") or before
        if before in _PLAIN_TOKENS:
            return NO
        return STRONG if before in _SECRET_TOKENS or (shouted and before) else WEAK
    if name.lower().endswith("_pat") or is_webhook(name):
        return WEAK
    if name.lower() in ("x-amz-signature", "x-goog-signature"):
        return WEAK
    if last in ("auth", "authentication", "credential", "credentials", "jwt") or (last == "pw" and shouted and before):
        return WEAK
    return FAINT if shouted and "-" not in name and last not in _ABOUT_A_SECRET and _mentions_one(words) else NO


def _mentions_one(words: list[str]) -> bool:
    for before, word in zip(["", *words], words, strict=False):
        if word.removesuffix("s").endswith(_PASSWORDS):
            return True
        if word in ("token", "tokens") and before not in _PLAIN_TOKENS:
            return True
        if word.endswith("key") and (word[:-3] or before) not in ("", *_PLAIN_KEYS):
            return True
    return False


def is_webhook(name: str) -> bool:
    """The URL under such a name has its secret in its path."""
    return name.lower().replace("_", "").replace("-", "").endswith(("webhook", "hookurl", "hookuri"))


def is_ordinary(value: bytes) -> bool:
    """A word or a small number, which may well turn up in text for other reasons."""
    return _ORDINARY.fullmatch(value) is not None


def is_dummy(value: bytes) -> bool:
    return len(value) < 40 and _DUMMIES.issuperset(re.split(r"[-_ /]+", value.decode("latin-1").lower()))


def looks_generated(value: bytes, shortest: int = 16) -> bool:
    if len(value) < shortest or b" " in value or not value.isascii():
        return False
    kinds = value.translate(_KINDS)
    mixed = sum(kinds.count(pair) for pair in (b"a0", b"0a", b"A0", b"0A"))
    return mixed >= 2 or (mixed == 1 and kinds.count(b"0") >= 4) or kinds.count(b"aA") * 5 >= len(value)


def is_secret(level: int, value: bytes, certain: bool) -> bool:
    """Whether `value` is a secret under a name of that strength.

    Args:
        certain: The name really labels the value, as in a header or the environment, and is not just near it.
    """
    if level == NO or not value.strip():
        return False
    if level == CHOSEN:
        return True
    if is_dummy(value) or _REFERENCE.match(value) or b"PRIVATE KEY-----" in value:
        return False
    if _PATH.fullmatch(value) and (b"." in value or len(value) < 32 or not looks_generated(value)):
        return False
    if level == FAINT:
        return _TOKENS.fullmatch(value) is not None and looks_generated(value, 20)
    if level == WEAK:
        return looks_generated(value, 12 if certain else 16) or (certain and len(value) >= 16 and b" " not in value)
    if len(value) < 3 or (value.isdigit() and len(value) < 4):
        return False
    return certain or b" " not in value or not (_PROSE.search(value) or value[:1].isupper() or value[:1] == b" ")
