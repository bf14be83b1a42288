"""Every call matches its reference, or raises a documented error and writes nothing."""

import numpy as np
import pytest
from hypothesis import given

from public_calls import BOUNDS, COPIED, FAMILIES, INDICES, WRITTEN, calls_of
from support import assert_close, disguises, seeds

each_family = pytest.mark.parametrize("family", FAMILIES)


def assert_matches(got, expected, tolerance):
    if isinstance(got, tuple | list):
        for part, wanted in zip(got, expected, strict=True):
            assert_matches(part, wanted, tolerance)
    elif got.size or np.size(expected):
        assert_close(got, expected, tolerance or (None if got.dtype.kind == "f" else 1e-12))


def snapshot(arguments):
    return {name: np.asarray(value).tobytes() for name, value in arguments.items()}


def check(label, call, changes, errors=(), must_fail=False):
    arguments = {name: value.copy() for name, value in call.arguments.items()} | changes
    plain = {name: np.array(value) for name, value in arguments.items()}
    before = snapshot(arguments)
    try:
        try:
            got = call.function(**arguments)
        except errors:
            assert snapshot(arguments) == before
            return
        assert not must_fail
        assert all(before[k] == v for k, v in snapshot(arguments).items() if k not in WRITTEN)
        if "out" in arguments:
            assert (got[0] if isinstance(got, tuple) else got) is arguments["out"]
        # An empty list has no row shape of its own, which the references do not allow for.
        if not (errors and any(plain[name].shape == (0,) for name in changes)):
            assert_matches(arguments.get("target", got), call.reference(**plain), call.tolerance)
    except Exception as error:
        error.add_note(f"{label} with {changes!r}")
        raise


def pick(rng, items):
    return list(items)[rng.integers(len(items))]


@each_family
@given(seeds)
def test_any_layout_and_integer_type_matches_the_reference(family, rng):
    for label, call in calls_of(family, rng).items():
        changes = {}
        for name, array in call.arguments.items():
            if name in INDICES | BOUNDS:
                array = array.astype(pick(rng, "bhiq" if (array < 0).any() else "bBhHiIqQ"))
            if name not in WRITTEN:
                changes[name] = pick(rng, disguises(array).values()) if array.size else array
        check(label, call, changes)


@each_family
@given(seeds)
def test_any_shape_matches_the_reference_or_is_refused(family, rng):
    for label, call in calls_of(family, rng).items():
        name, array = pick(rng, call.arguments.items())
        axis, shape = rng.integers(array.ndim), list(array.shape)
        shape[axis : axis + 1] = pick(
            rng, [[], [0], [1], [shape[axis] + 1], [abs(shape[axis] - 1)], [shape[axis], 1]]
        )
        changed = np.resize(array, pick(rng, [shape] * 4 + [[], [1, *array.shape], shape[::-1]]))
        check(label, call, {name: changed}, (ValueError, IndexError))


def spoiled(rng, name, array):
    """Values that are wrong whatever the other arguments, each with its documented error."""
    if array.size or name not in COPIED:  # pandas gives an empty sequence as such an array
        yield array.astype(object), TypeError
    yield np.ma.masked_array(array), TypeError
    if name not in COPIED:
        yield array.astype(np.complex64), TypeError
        yield array.astype("U3"), TypeError
    if name in INDICES | BOUNDS:
        if name in INDICES or array.size:  # lengths and offsets may be whole floats
            yield array.astype(np.float32) + (name in BOUNDS) / 2, TypeError
        yield array.astype(bool), TypeError
    if name in (INDICES | BOUNDS) - {"table"} and array.size:
        too_large = [] if name == "lengths" else [1000, 2**31, 2**32, 2**63 - 1]
        negative = [-1000, -(2**32), -(2**63)] + [-1] * (name != "index")
        for value in [*too_large, *negative, 2**63, 2**64 - 1]:
            changed = abs(array).astype(np.uint64 if value >= 2**63 else np.int64)
            changed.flat[rng.integers(array.size)] = value
            yield changed, IndexError if name in INDICES else ValueError
    if name in WRITTEN:
        yield array.tolist(), TypeError
        yield array.astype(np.int32), TypeError
        yield array.astype(array.dtype.newbyteorder()), TypeError
        yield np.broadcast_to(array, array.shape), ValueError
        if array.size > 1:
            yield np.repeat(array, 2, axis=-1)[..., ::2], ValueError


@each_family
@given(seeds)
def test_bad_types_and_values_raise_their_documented_error(family, rng):
    for label, call in calls_of(family, rng).items():
        name, array = pick(rng, call.arguments.items())
        for value, error in spoiled(rng, name, array):
            check(label, call, {name: value}, error, must_fail=True)
