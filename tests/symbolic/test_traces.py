"""The tracer alone, on plain Python."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilekit import symbolic

OPERATIONS = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.or_,
    min,
    max,
    lambda a, b: a // (b or 1),
    lambda a, b: a % 4 if b > 2 else -a,
    lambda a, b: 1 if a == b else 0 - a,
    lambda a, b: (3, 1, 4)[a % 3] * b,
    lambda a, b: 1 << min(a.bit_length(), 3),
    lambda a, b: b if symbolic.is_between(-2, a, 3) else 7,
    lambda a, b: symbolic.call(divmod, a, 5)[1] + b,
]


class Array:
    def __init__(self, *shape):
        self.shape = shape


def traced(function):
    """The warm function, and a list that grows with each call of the general one."""
    calls = []

    def general(*args):
        calls.append(args)
        return function(*args), True

    path = symbolic.WarmPath(general, function)
    return (lambda *args: path.call(*args)), calls


small = st.integers(-3, 6)
steps = st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 99), st.integers(0, 99))


@settings(max_examples=150)
@given(st.lists(steps, max_size=8), st.lists(st.tuples(small, small, small), min_size=12))
def test_a_trace_gives_what_the_function_gives(program, arguments):
    def function(array, number):
        values = [*array.shape, number, 0, 1]
        for operation, left, right in program:
            values.append(operation(values[left % len(values)], values[right % len(values)]))
        return values[-3:]

    warm, calls = traced(function)
    for _ in range(2):
        calls.clear()
        for rows, columns, number in arguments:
            assert warm(Array(rows, columns), number) == function(Array(rows, columns), number)
    assert not calls


def test_values_that_python_calls_equal_are_told_apart():
    warm, calls = traced(lambda value: repr(symbolic.concrete(value)))
    values = [1, True, 1.0, 0.0, -0.0, float("nan"), None, "1", (1,), [1], (True,), int]
    assert [*map(warm, values * 2)] == [*map(repr, values * 2)] and len(calls) == len(values)


def test_an_argument_that_cannot_be_read_gets_the_functions_own_error():
    warm, _ = traced(lambda array: array.shape[0] + 1)
    broken = Array(2)
    assert warm(broken) == 3
    del broken.shape
    with pytest.raises(AttributeError, match="shape"):
        warm(broken)


def test_a_call_that_cannot_be_traced_is_tried_once_and_spoils_no_other():
    attempts = []

    def function(number):
        if number < 0 and symbolic.is_recording():
            attempts.append(0)
            raise symbolic.UntraceableError
        return number * 2

    warm, calls = traced(function)
    assert [*map(warm, (-1, -2, 3, 4, -5))] == [-2, -4, 6, 8, -10]
    assert len(attempts) == 1 and calls == [(-1,), (-2,), (3,), (-5,)]


def test_a_watched_counter_drops_the_traces():
    counter = [0]
    warm, calls = traced(lambda number: symbolic.watch(counter) or number + counter[0])
    assert [warm(n) for n, counter[0] in ((1, 0), (2, 0), (3, 10), (4, 10))] == [1, 2, 13, 14]
    assert calls == [(1,), (3,)]


def test_learning_stops_at_its_limit(monkeypatch):
    monkeypatch.setattr(symbolic.warm_paths, "_MOST_NODES", 50)
    warm, calls = traced(str)
    assert [warm(n) for n in range(200)] == [*map(str, range(200))]
    calls.clear()
    assert (warm(0), warm(199), calls) == ("0", "199", [(199,)])
