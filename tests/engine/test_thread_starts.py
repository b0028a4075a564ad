"""Whether `Thread.start` has to wait for its thread is a race, and must leave no trace in the order."""

from dejarun._tape.reader import read
from dejarun._tape.records import Turn

# libc's sleep and getenv are not taped. So the thread is late in a recording, and its starter in a replay.
RACE = """
    import ctypes, sys, threading
    libc = ctypes.CDLL(None)
    thread_is_late = bool(libc.getenv(sys.argv[1].encode()))

    class Worker(threading.Thread):
        def _bootstrap(self):
            libc.usleep(30_000 * thread_is_late)
            super()._bootstrap()

        def start(self):
            wait = self._started.wait
            self._started.wait = lambda: (libc.usleep(30_000 * (not thread_is_late)), wait())
            super().start()

    slots, log = threading.Semaphore(1), []

    def note(name):
        with slots:
            log.append(name)

    def work(n):
        for _ in range(3):
            note(n)

    workers = [Worker(target=work, args=[n]) for n in range(4)]
    for worker in workers:
        worker.start(), slots.acquire(), log.append("main"), slots.release()
    for worker in workers:
        worker.join()
    print(log)
"""


def test_the_starter_takes_the_same_locks_whoever_is_late(project, roundtrip):
    def locks_taken(variable):
        roundtrip(RACE, variable)
        turns = (record for record in read(project.tape).records if isinstance(record, Turn))
        return sum(turn.lane == 0 and turn.key.startswith("lock") for turn in turns)

    assert locks_taken("WORLD_URL") == locks_taken("UNSET") >= 2 * 4
