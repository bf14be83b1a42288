# How a loop ended. The bindings turn the failures into exceptions.
cdef enum Status:
    DONE
    OUT_OF_MEMORY
    RAISED  # by a signal handler; its exception is pending
