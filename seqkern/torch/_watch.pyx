"""Sees whether a weight has changed, with no copy of it and without touching its memory's owner.

PyTorch's version counter shows most writes. Most others need a loan of the weight's storage (see
`_loans`), or memory that is not PyTorch's own. While either holds, and once more after a loan ends,
a checksum of the whole weight is compared. A sample of the weight is always compared. It catches
what is left, such as collectives and raw storage, which mostly write every number.
"""

import torch

from seqkern.torch import _internals
from seqkern.torch._loans import loans_of

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING
from libc.string cimport memcmp, memcpy

from seqkern.torch._arrays cimport as_array

cnp.import_array()

cdef str VERSION = _internals.VERSION

cdef enum:
    # The sample of a weight up to this size, such as a bias, is all of it. That is no slower.
    SMALL_BYTES = 4096
    SAMPLED_WORDS = 32  # of a larger weight; comparing them takes about one call of PyTorch
    WORD = 8  # bytes
    CHAINS = 8  # checksums side by side, to hide the latency of a multiplication
    OWN_USERS = 2  # of a storage: the weight, and the storage's Python object
    BYTES_WITH_GIL = 1 << 20  # about 30 microseconds of checksum

cdef uint64_t ODD = 0x9E3779B97F4A7C15ULL  # 2^64 over the golden ratio


cdef inline uint64_t mix(uint64_t total, uint64_t word) noexcept nogil:
    """Mix a word into a checksum. It is one-to-one in each argument, so one changed word shows."""
    total = (total ^ word) * ODD
    return total << 31 | total >> 33


cdef inline uint64_t word_at(const char* place) noexcept nogil:
    cdef uint64_t word
    memcpy(&word, place, WORD)
    return word


cdef uint64_t hash_words(const char* memory, Py_ssize_t size) noexcept nogil:
    cdef uint64_t a = 0, b = 1, c = 2, d = 3, e = 4, f = 5, g = 6, h = 7
    cdef const char* end = memory + size
    while end - memory >= CHAINS * WORD:
        a, b = mix(a, word_at(memory)), mix(b, word_at(memory + WORD))
        c, d = mix(c, word_at(memory + 2 * WORD)), mix(d, word_at(memory + 3 * WORD))
        e, f = mix(e, word_at(memory + 4 * WORD)), mix(f, word_at(memory + 5 * WORD))
        g, h = mix(g, word_at(memory + 6 * WORD)), mix(h, word_at(memory + 7 * WORD))
        memory += CHAINS * WORD
    while memory < end:
        a = mix(a, memory[0])
        memory += 1
    return mix(mix(mix(mix(mix(mix(mix(mix(0, a), b), c), d), e), f), g), h)


cdef uint64_t checksum_of(const char* memory, Py_ssize_t size) noexcept:
    """Compute a checksum, releasing the GIL if the memory is large."""
    if size <= BYTES_WITH_GIL:
        return hash_words(memory, size)
    with nogil:
        return hash_words(memory, size)


cdef inline Py_ssize_t sample_gap(Py_ssize_t size) noexcept:
    """Choose the bytes between sampled words: an odd number of words, to drift across columns."""
    return ((size // WORD - 1) // (SAMPLED_WORDS - 1) - 1 | 1) * WORD


cdef tuple layout_of(weight):
    return weight.dtype, weight.shape, weight.stride(), weight.is_neg()


@cython.final
cdef class Watch:
    """Watches one CPU weight for any change from now on. It keeps the weight's memory alive."""

    def __cinit__(self, weight):
        own = weight.detach()  # another thread may give `weight` other memory at any time
        # The signs of a write are read before the numbers, so that none falls between them.
        self.weight, self.loans = weight, loans_of(own)
        self.loans_checked = self.loans.count
        self.version = None if weight.is_inference() else getattr(weight, VERSION)
        self.users = <const uint32_t*><size_t>_internals.address_of_user_count(own)
        self.storage, self.layout = own.untyped_storage(), layout_of(own)
        self.address = own.data_ptr()
        self.memory = <const char*><size_t>self.address
        self.size = 0 if own.numel() == 0 else own.element_size() * (
            1 + sum([(length - 1) * step for length, step in zip(own.shape, own.stride())])
        )
        if own.storage_offset() * own.element_size() + self.size > self.storage.nbytes():
            raise ValueError("a weight has elements but no memory; was its storage freed?")
        self.is_foreign = self.version is None or not _internals.owns_memory(own)
        del own
        self.get_address = weight.data_ptr
        # A small vector's sample is the whole of it, so its version need not be read.
        is_small_vector = self.size <= SMALL_BYTES and weight.dim() == 1
        self.counts_writes = self.version is not None and not is_small_vector
        self.was_shared = self.is_shared(self.loans_checked)
        if self.size <= SMALL_BYTES:
            self.sample = self.memory[:self.size]
        else:
            gap = sample_gap(self.size)
            self.sample = b"".join(
                [self.memory[i * gap:i * gap + WORD] for i in range(<int>SAMPLED_WORDS)]
            )
        self.checksum = checksum_of(self.memory, self.size)

    cdef bint is_shared(self, int64_t loans) except -1:
        """True if anything may write to the weight uncounted. `loans` is the count of loans."""
        if self.is_foreign or loans == self.loans_repaid:
            return self.is_foreign
        if self.users[0] <= OWN_USERS:
            self.loans.repaid = loans
        self.loans_repaid = self.loans.repaid
        return loans != self.loans_repaid

    cdef bint sample_matches(self) noexcept:
        cdef const char* sample = PyBytes_AS_STRING(self.sample)
        if self.size <= SMALL_BYTES:
            return self.size == 0 or memcmp(self.memory, sample, self.size) == 0
        cdef Py_ssize_t gap = sample_gap(self.size), i
        cdef uint64_t differences = 0
        for i in range(<int>SAMPLED_WORDS):
            differences |= word_at(self.memory + i * gap) ^ word_at(sample + i * WORD)
        return differences == 0

    cdef bint is_unchanged(self) except -1:
        """True if no change to the weight has been seen. Once it is false, it stays so."""
        if self.has_changed or self.get_address() != self.address or (
            self.counts_writes and getattr(self.weight, VERSION) != self.version
        ) or not self.sample_matches():
            self.has_changed = True
            return False
        cdef int64_t loans = self.loans.count
        cdef bint shared = self.size > SMALL_BYTES and self.is_shared(loans)
        if shared or self.was_shared or loans != self.loans_checked:
            if layout_of(self.weight) != self.layout or (
                checksum_of(self.memory, self.size) != self.checksum
            ):
                self.has_changed = True
            self.was_shared, self.loans_checked = shared, loans
        return not self.has_changed

    cdef bint is_same_as(self, Watch other) except -1:
        """True if an older watch saw the same numbers in the same place."""
        return not other.has_changed and (
            self.address, self.version, self.layout, self.checksum
        ) == (other.address, other.version, other.layout, other.checksum)

    cdef object numbers(self):
        """Get the weight as an array of float32 or float64.

        A weight of either type is viewed without a copy, and without adding a user to its storage.
        One of another type, or a lazily negated one, is copied.
        """
        dtype, shape, strides, is_negated = self.layout
        if is_negated or dtype not in (torch.float32, torch.float64):
            copy = self.weight.detach().resolve_neg()
            return as_array(copy if dtype == torch.float64 else copy.float())
        cdef cnp.npy_intp size = self.size
        cdef cnp.ndarray span = cnp.PyArray_SimpleNewFromData(
            1, &size, cnp.NPY_UINT8, <void*>self.memory
        )
        cnp.set_array_base(span, self.storage)
        return cnp.ndarray(
            shape, f"f{dtype.itemsize}", span, strides=[dtype.itemsize * step for step in strides]
        )
