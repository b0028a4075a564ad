"""Programs that set the clock themselves, with time-machine or freezegun."""

import time

import pytest

from dejarun._tape.reader import read
from dejarun._tape.records import Begin

pytestmark = pytest.mark.frameworks

LIBRARIES = {
    "time-machine": "import time_machine; fake = lambda tick: time_machine.travel('2017-07-14T02:40Z', tick=tick)",
    "freezegun": "import freezegun; fake = lambda tick: freezegun.freeze_time('2017-07-14T02:40Z', tick=tick)",
}
each_library = pytest.mark.parametrize("library", LIBRARIES)
PROGRAM = """
import datetime, os, time, urllib.request
from time import time as imported

def read():
    return time.time(), imported(), time.gmtime().tm_year, datetime.datetime.now(datetime.UTC), datetime.date.today()

with fake(False):
    print(*read())
    urllib.request.urlopen(os.environ["WORLD_URL"] + f"/echo?year={time.strftime('%Y')}").read()
with fake(True):
    print(*read(), *read())
print(*read())
"""


@each_library
def test_the_fake_time_holds_and_the_real_time_replays(project, roundtrip, library):
    started = time.time()
    recorded, _ = roundtrip(LIBRARIES[library] + PROGRAM)
    still, ticking, real = (line.split() for line in recorded.stdout.splitlines())
    assert " ".join(still) == "1500000000.0 1500000000.0 2017 2017-07-14 02:40:00+00:00 2017-07-14"
    assert 1_500_000_000 < float(ticking[6]) < 1_500_000_600
    assert float(real[0]) > started
    assert all(record.time > started * 1e6 for record in read(project.tape).records if isinstance(record, Begin))

    project.write("agent.py", LIBRARIES[library].replace("2017", "2018") + PROGRAM)
    assert "2018" in project.replay().report["divergence"]["message"]


def test_the_real_time_that_time_machine_offers_replays(roundtrip):
    roundtrip(f"""
        {LIBRARIES["time-machine"]}
        with fake(False):
            real = time_machine.escape_hatch
            print(real.time.time(), real.time.gmtime().tm_year, real.datetime.datetime.now())
    """)


@each_library
def test_a_block_inside_the_fake_time_and_one_after_it(project, library):
    project.write(
        "blocks.py",
        f"""
        {LIBRARIES[library]}
        import datetime, sys, time, dejarun
        block = getattr(dejarun, sys.argv[1])
        with fake(False), block("inside.tape"):
            print(time.time(), datetime.datetime.now().year)
        with block("after.tape"):
            print(time.time(), datetime.datetime.now())
            with fake(False):
                print(time.time())
        """,
    )
    recorded, replayed = (project.python("blocks.py", mode) for mode in ("record", "replay"))
    assert (recorded.code, replayed.code) == (0, 0), recorded.stderr + replayed.stderr
    inside, after, again = recorded.stdout.splitlines()
    assert (inside, again) == ("1500000000.0 2017", "1500000000.0") and not after.startswith("15000")
    assert replayed.stdout == recorded.stdout
