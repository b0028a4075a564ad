"""Asks one provider's model what was written for another's.

    target = parse("anthropic:claude-sonnet-4-5")       # None for a plain name, such as "llama3:8b"
    asking = translate(request, target, os.environ)     # a tape's HTTP request
    asking = translate_prompt(step.messages, step.tools, step.params, target, os.environ)
    status, headers, body = send(asking, os.environ)    # or POST `asking.url`, `.headers` and `.body` yourself
    asking.read(status, headers, body)                  # as a `Reply`, whose `error` is set if it failed
    asking.answer(status, headers, body)                # as the first provider would have sent it

`target.serves(url, environment)` says that a request goes to the target already, so that only its model need change.
`target.route(environment)` checks the address and the key alone, and `check` a request alone.

An unknown provider and a missing key raise `DejarunError`. What cannot be carried raises `Untranslatable`, which is
one too, and names it. What is harmless to lose is in `asking.losses`, as sentences. Nothing here reads a tape's keys
or addresses, and only `send` reaches the network.
"""

from dejarun._providers.translation.asking import Answer, Translated, check, translate, translate_prompt
from dejarun._providers.translation.neutral import Memory, Untranslatable
from dejarun._providers.translation.sending import Unreachable, send
from dejarun._providers.translation.targets import Target, parse

__all__ = [
    "Answer", "Memory", "Target", "Translated", "Unreachable", "Untranslatable", "check", "parse", "send", "translate",
    "translate_prompt",
]  # fmt: skip
