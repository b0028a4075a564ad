"""The viewer's one page, served or exported. Its policy lets only its own script and style run, and nothing load."""

import json
import os
from base64 import b64encode
from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from importlib.resources import files

from dejarun._analysis import Tape
from dejarun._providers.parts import Json
from dejarun._viewer.details import Details
from dejarun._viewer.outline import outline
from dejarun._viewer.packing import pack
from dejarun._viewer.source import Source
from dejarun._viewer.summary import summary
from dejarun._viewer.withholding import withhold


@cache
def _static(name: str) -> str:
    return (files("dejarun._viewer") / "static" / name).read_text(encoding="utf-8")


def policy(served: bool) -> str:
    script, style = (b64encode(sha256(_static(f"viewer.{kind}").encode()).digest()).decode() for kind in ("js", "css"))
    rules = ["default-src 'none'", f"script-src 'sha256-{script}'", f"style-src 'sha256-{style}'", "img-src data:"]
    rules += ["base-uri 'none'", "form-action 'none'", "require-trusted-types-for 'script'"]
    return "; ".join(rules + ["connect-src 'self'"] * served)


def page(data: Json | None = None) -> str:
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en" data-dejarun_export="1">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy(served=data is None)}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="referrer" content="no-referrer">
<title>dejarun</title>
<link rel="icon" href="data:,">
<style>{_static("viewer.css")}</style>
</head>
<body>
<noscript>This page needs JavaScript. It loads nothing from the network.</noscript>
<div id="app"></div>
<script id="data" type="application/json">{embedded}</script>
<script>{_static("viewer.js")}</script>
</body>
</html>
"""


def export(tapes: Iterable[Tape], project: str, withholding: bool) -> str:
    """The page of one run, or of several in the order they started."""
    runs = sorted((_run(tape, project, withholding) for tape in tapes), key=lambda run: run["outline"]["started"])
    return page(runs[0] if len(runs) == 1 else {"runs": runs, "withheld": withholding})


def _run(tape: Tape, project: str, withholding: bool) -> Json:
    data = {
        "outline": outline(tape, os.path.basename(tape.path)),
        "summary": summary(tape),
        "pack": pack(tape, Details(tape, Source(tape, project, edited=False)), raw=not withholding),
        "withheld": False,
    }
    return withhold(data, tape) if withholding else data
