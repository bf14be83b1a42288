"""Lets a benchmark or a test overrule a rule, to take the way that it would not."""

NAMES = ("integers", "dot products", "BLAS in place", "transposed lanes", "split products")

cdef enum:
    BY_RULE = -1

cdef int[<int>CHOICES] forced = [BY_RULE, BY_RULE, BY_RULE, BY_RULE, BY_RULE]
cdef bint[<int>CHOICES] last_by_rule
cdef bint[<int>CHOICES] is_reached


def force(str name, way) -> bool:
    """Make a rule take the given way wherever both can work, or with None follow it again.

    Returns whether any call took the way that was forced before.
    """
    cdef int choice = NAMES.index(name)
    cdef bint was_reached = is_reached[choice]
    forced[choice], is_reached[choice] = BY_RULE if way is None else bool(way), False
    return was_reached


def last_ruling(str name) -> bool:
    """Return what the rule said when it was last overruled."""
    return last_by_rule[<int>NAMES.index(name)]


cdef bint decide(Choice choice, bint by_rule) noexcept nogil:
    """Return the way that is forced, if any, or else the rule's own answer."""
    if forced[<int>choice] == BY_RULE:
        return by_rule
    last_by_rule[<int>choice], is_reached[<int>choice] = by_rule, True
    return forced[<int>choice]
