"""Lets a benchmark or a test overrule a rule, to take the way that it would not."""

NAMES = ("integers", "dot products", "BLAS in place", "transposed lanes", "split products")

cdef enum:
    BY_RULE = -1

cdef int[<int>CHOICES] forced = [BY_RULE, BY_RULE, BY_RULE, BY_RULE, BY_RULE]
cdef bint[<int>CHOICES] last_by_rule


def force(str name, way) -> None:
    """Take that way wherever both can work, or with None follow the rule again."""
    forced[<int>NAMES.index(name)] = BY_RULE if way is None else bool(way)


def last_ruling(str name) -> bool:
    """What the rule said when it was last overruled."""
    return last_by_rule[<int>NAMES.index(name)]


cdef bint decide(Choice choice, bint by_rule) noexcept nogil:
    if forced[<int>choice] == BY_RULE:
        return by_rule
    last_by_rule[<int>choice] = by_rule
    return forced[<int>choice]
