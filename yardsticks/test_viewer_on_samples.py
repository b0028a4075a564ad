"""On real recordings, the viewer says what the terminal says, and offers no command that the terminal refuses."""

import json
import os
import re
from itertools import combinations
from pathlib import Path

from support.comparisons import check_against_diff

import dejarun
from dejarun._cli import main
from dejarun._debugger import targets
from dejarun._errors import DejarunError
from dejarun._fork import validate
from dejarun._viewer.commands import offered_commands

SAMPLES = Path(os.environ.get("SHARED", "../shared")).resolve() / "samples"


def imported(file, folder):
    output = folder / file.name
    assert main(["import", str(file), "-o", str(output)]) == 0
    return [dejarun.open(path) for path in (sorted(output.iterdir()) if output.is_dir() else [output])]


def check_offered_commands(tape):
    """Each passes the checks that `dejarun replay` makes before it starts the program, but for a missing key."""
    offered = offered_commands(tape)
    for n, file in enumerate(offered["answer_files"], 1):
        assert targets.resolve(tape, n)
        edit, fork = {"set": {n: "text"}, "allow": "model"}, {"from_": n}
        for changes in [edit] * bool(file) + [fork] * (n <= offered["last_model_call"]):
            try:
                validate.resolve(tape, **changes)
            except DejarunError as error:
                assert re.search("key|credential", str(error), re.IGNORECASE), (tape.path, changes)


def test_all_78_pairs_of_trials_open_where_the_diff_says(tmp_path):
    files = sorted((SAMPLES / "trials").glob("*.json"))
    pairs = [pair for file in files for pair in combinations(imported(file, tmp_path), 2)]
    assert len(pairs) == 78
    for a, b in pairs:
        check_against_diff(a, b)


def test_commands_are_offered_for_the_imports_that_replay_and_refused_for_the_others(tmp_path, capfd):
    for file in sorted([*(SAMPLES / "traces").iterdir(), *(SAMPLES / "cassettes").iterdir()]):
        tape = imported(file, tmp_path)[0]
        holds_http = ".har" in file.name or ".yaml" in file.name
        assert (offered_commands(tape) is not None) == holds_http, file
        if holds_http:
            check_offered_commands(tape)
        for flags in () if holds_http else (["--from", "1"], ["--set", f"1={json.dumps('yes')}"], ["--break", "1"]):
            assert main(["replay", tape.path, *flags, "--", "python", "agent.py"]) == 125
            assert "cannot be replayed" in capfd.readouterr().err
