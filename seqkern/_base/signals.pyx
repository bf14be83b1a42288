"""Runs Python's signal handlers during a long call.

A handler may do anything, such as fork or call seqkern, so it must never run inside a parallel
region or under a changed floating-point mode.
"""

from seqkern._base.platform cimport seconds_now
from seqkern._base.status cimport DONE, RAISED


cdef extern from "Python.h":
    unsigned long PyThread_get_thread_ident() nogil
    int Py_AddPendingCall(int (*function)(void*) noexcept, void* argument)
    int PyErr_CheckSignals()  # no except clause: the error stays pending for the bindings

POLL_SECONDS = 0.1
cdef unsigned long main_thread = 0  # until it is known, every thread polls
cdef double next_poll = 0


cdef int record_main_thread(void* _unused) noexcept:
    global main_thread
    main_thread = PyThread_get_thread_ident()
    return 0


# A pending call finds the main thread, since no other runs it. Under gevent, `threading` would name
# a greenlet instead.
Py_AddPendingCall(record_main_thread, NULL)


def adopt_main_thread() -> None:
    """Record this thread as the main one. In a forked child, that is the thread that forked."""
    record_main_thread(NULL)


cdef bint handles_signals() noexcept nogil:
    """True if this is the main thread, or if that is not known yet."""
    return main_thread == 0 or PyThread_get_thread_ident() == main_thread


cdef Status run_handlers() noexcept nogil:
    with gil:
        return DONE if PyErr_CheckSignals() == 0 else RAISED


cdef Status poll_signals() noexcept nogil:
    """Run the signal handlers, on the main thread only and at most once every POLL_SECONDS.

    It serves a call made of passes that may each be too short to check for signals.
    """
    global next_poll
    if not handles_signals() or seconds_now() < next_poll:
        return DONE
    next_poll = seconds_now() + POLL_SECONDS
    return run_handlers()
