"""The order by itself: when an event is released, and when one is passed over."""

import random
import threading

import pytest

from dejarun._engine.order.order import Order, Waiter


class Program:
    threaded, finished = True, False
    is_paused = is_edited = staticmethod(bool)

    def on_stall(self, nothing_left):
        return False

    def on_deadlock(self):
        pass


@pytest.fixture
def program():
    yield (program := Program())
    program.finished = True


def test_threads_go_on_in_the_recorded_order(program):
    rng = random.Random(15)
    for _ in range(20):
        order, lanes, seen = Order(program), [rng.randrange(3) for _ in range(12)], []
        events = [order.add(lane) for lane in lanes]

        def work(lane, order=order, lanes=lanes, seen=seen, events=events):
            for event in (event for event in events if lanes[event] == lane):
                order.wait(event, lane)
                seen.append(event)
            order.release_turn()

        threads = [threading.Thread(target=work, args=(lane,)) for lane in rng.sample(range(3), 3)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert seen == events


def test_an_event_waits_for_those_before_it(program):
    order = Order(program)
    first, second = order.add(1), order.add(2)
    assert not order.take(Waiter(second, bool, 2))
    order.drop(first)
    assert order.take(Waiter(second, bool, 2)) and order.head == 2


def test_a_lane_passes_over_its_own_earlier_events(program):
    order = Order(program)
    order.add(1, 2)
    assert order.take(Waiter(order.add(1), bool, 1)) and order.head == 3


def test_an_event_that_nobody_asks_for_is_passed_over_at_rest(program):
    order = Order(program)
    order.add(None)
    order.wait(order.add(2), 2)
    assert order.head == 2


def test_a_row_of_events_is_dropped_at_once(program):
    order = Order(program)
    order.drop(order.add(None, 5), 4)
    assert order.head == 4
