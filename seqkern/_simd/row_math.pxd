# Arithmetic on listed rows of a table. A row's bits never depend on the rows listed with it.

from libc.stdint cimport int64_t

from seqkern._base.arena cimport CACHE_LINE
from seqkern._base.platform cimport prefetch
from seqkern._base.prefetch cimport SCALAR_RUN, SCALARS_AHEAD, prefetch_row, rows_in_flight
from seqkern._simd.row_table cimport Additions
from seqkern._simd.tree_table cimport Table
from seqkern._simd.vector cimport (
    VLEN,
    fma,
    if_less,
    load,
    load_first,
    positions,
    real,
    splat,
    store,
    store_first,
    total,
    vec,
)

cdef enum:
    # Rows that share each load of the vector, which also gives the FMAs independent sums.
    DOT_ROWS = 4
    # Vectors of a weighted sum held in registers.
    SUM_VECTORS = 8


cdef inline const real* row_of(Table table, int64_t row) noexcept nogil:
    return <const real*>table.data + row * table.width


cdef inline void dot_wide_group(
    Table table, const int64_t* rows, const int64_t* upcoming, const real* x, real* out, int count
) noexcept nogil:
    """Take the dot products of x with `count` listed rows of at least one vector."""
    cdef const real* row[DOT_ROWS]
    cdef const real* cold[DOT_ROWS]  # the rows to prefetch
    cdef vec even[DOT_ROWS]
    cdef vec odd[DOT_ROWS]
    cdef Py_ssize_t done = 0, last
    cdef int i
    for i in range(count):
        row[i], cold[i] = row_of(table, rows[i]), row_of(table, upcoming[i])
        even[i] = odd[i] = splat(0)
    while done + 2 * VLEN <= table.width:
        for i in range(count):
            prefetch(cold[i] + done)
            if VLEN * sizeof(real) == CACHE_LINE:
                prefetch(cold[i] + done + VLEN)
            even[i] = fma(load(row[i] + done), load(x + done), even[i])
            odd[i] = fma(load(row[i] + done + VLEN), load(x + done + VLEN), odd[i])
        done += 2 * VLEN
    if done + VLEN <= table.width:
        for i in range(count):
            even[i] = fma(load(row[i] + done), load(x + done), even[i])
        done += VLEN
    if done < table.width:
        # The last vector overlaps the one before, whose products must not count twice.
        last = table.width - VLEN
        for i in range(count):
            odd[i] = odd[i] + if_less(positions(), splat(done - last), splat(0),
                                      load(row[i] + last) * load(x + last))
    for i in range(count):
        prefetch(cold[i] + table.width - 1)
        out[i] = total(even[i] + odd[i])


cdef inline void dot_narrow_group(
    Table table, const int64_t* rows, const int64_t* upcoming, const real* x, real* out, int count
) noexcept nogil:
    """Take the dot products of x with `count` listed rows that are shorter than a vector."""
    cdef real sums[DOT_ROWS]
    cdef int i, k
    for i in range(count):
        prefetch(row_of(table, upcoming[i]))
        sums[i] = 0
    for k in range(VLEN - 1):
        if k < table.width:
            for i in range(count):
                sums[i] += row_of(table, rows[i])[k] * x[k]
    for i in range(count):
        out[i] = sums[i]


cdef inline void dot_group(
    Table table, const int64_t* rows, const int64_t* upcoming, const real* x, real* out, int count
) noexcept nogil:
    if table.width < VLEN:
        dot_narrow_group(table, rows, upcoming, x, out, count)
    else:
        dot_wide_group(table, rows, upcoming, x, out, count)


cdef inline void dot_rows(
    const Table* table, const int64_t* rows, const int64_t* upcoming, Py_ssize_t count,
    const char* x, char* out,
) noexcept nogil:
    """Set out[i] = table[rows[i]] @ x, while prefetching as many `upcoming` rows."""
    cdef Py_ssize_t i = 0
    while i + DOT_ROWS <= count:
        dot_group(table[0], rows + i, upcoming + i, <const real*>x, <real*>out + i, DOT_ROWS)
        i += DOT_ROWS
    while i < count:
        dot_group(table[0], rows + i, upcoming + i, <const real*>x, <real*>out + i, 1)
        i += 1


cdef inline Py_ssize_t combine_columns(
    Table table, const int64_t* rows, const real* factors, Py_ssize_t count, real* out,
    Py_ssize_t done, int vectors,
) noexcept nogil:
    """Do combine_rows()'s work from column `done` on, `vectors` at a time while that many fit.

    Returns the first column that is left.
    """
    cdef vec sums[SUM_VECTORS]
    cdef const real* row
    cdef Py_ssize_t i
    cdef int j
    while done + vectors * VLEN <= table.width:
        for j in range(vectors):
            sums[j] = load(out + done + j * VLEN)
        i = 0
        while True:  # a loop that might not run would make GCC spill the sums
            row = row_of(table, rows[i]) + done
            for j in range(vectors):
                sums[j] = fma(splat(factors[i]), load(row + j * VLEN), sums[j])
            i += 1
            if i == count:
                break
        for j in range(vectors):
            store(out + done + j * VLEN, sums[j])
        done += vectors * VLEN
    return done


cdef inline void combine_rows(
    const Table* table, const int64_t* rows, Py_ssize_t count, const char* factors, char* out
) noexcept nogil:
    """Add factors @ table[rows] to `out`."""
    cdef const real* factor = <const real*>factors
    cdef real* target = <real*>out
    cdef Py_ssize_t done = 0, last = table.width - VLEN, i
    cdef vec sums = splat(0)
    if count == 0:
        return
    if last < 0:
        sums = load_first(target, table.width)
        for i in range(count):
            sums = sums + splat(factor[i]) * load_first(row_of(table[0], rows[i]), table.width)
        store_first(target, sums, table.width)
        return
    # The last vector may overlap the one before, so it is read first and written last.
    if last % VLEN:
        sums = load(target + last)
        for i in range(count):
            sums = fma(splat(factor[i]), load(row_of(table[0], rows[i]) + last), sums)
    done = combine_columns(table[0], rows, factor, count, target, done, SUM_VECTORS)
    done = combine_columns(table[0], rows, factor, count, target, done, SUM_VECTORS // 2)
    combine_columns(table[0], rows, factor, count, target, done, 1)
    if last % VLEN:
        store(target + last, sums)


cdef inline void add_row(
    real* target, const real* source, real factor, Py_ssize_t width
) noexcept nogil:
    """Add factor * source to target. It is not fused, so the result is NumPy's to the bit."""
    cdef Py_ssize_t done = 0, k
    if width < VLEN:
        for k in range(width):
            target[k] += factor * source[k]
        return
    # The last vector may overlap the one before, so it is read first and written last.
    cdef vec last = load(target + width - VLEN) + splat(factor) * load(source + width - VLEN)
    while done + VLEN < width:
        store(target + done, load(target + done) + splat(factor) * load(source + done))
        done += VLEN
    store(target + width - VLEN, last)


cdef inline void add_to_row(char* target, const char* source, Py_ssize_t width) noexcept nogil:
    add_row(<real*>target, <const real*>source, 1, width)


cdef inline void add_rows_of_width(Additions a, Py_ssize_t width) noexcept nogil:
    cdef real* target = <real*>a.target
    cdef const real* source = <const real*>a.source
    cdef Py_ssize_t size = width * sizeof(real), i, entry, row
    cdef Py_ssize_t ahead = rows_in_flight(size)
    cdef real factor = a.scale
    for i in range(a.count):
        if a.cold and i + ahead < a.count:
            prefetch_row(<char*>(target + a.target_rows[i + ahead] * width), size)
        # The hardware cannot follow a source of which only some rows are ours.
        if a.entries and not a.source_rows and i + ahead < a.count:
            prefetch_row(<char*>(source + a.entries[i + ahead] * width), size)
        entry = a.entries[i] if a.entries else i
        row = a.source_rows[entry] if a.source_rows else entry
        if a.factors:
            factor = (<const real*>a.factors)[entry]
        add_row(target + a.target_rows[i] * width, source + row * width, factor, width)


cdef inline void add_scalars(Additions a, bint cold) noexcept nogil:
    """Do one block of additions whose rows are single numbers, taken in order."""
    cdef real* target = <real*>a.target
    cdef const real* source = <const real*>a.source
    cdef real factor = a.scale
    cdef Py_ssize_t done = 0, i
    while done + SCALAR_RUN + (SCALARS_AHEAD if cold else 0) <= a.count:
        for i in range(SCALAR_RUN):
            if cold:
                prefetch(target + a.target_rows[done + i + SCALARS_AHEAD])
            target[a.target_rows[done + i]] += factor * source[done + i]
        done += SCALAR_RUN
    for i in range(done, a.count):
        target[a.target_rows[i]] += factor * source[i]


cdef inline void add_block(Additions a) noexcept nogil:
    """Do one block of additions."""
    # Constant widths spare the narrowest rows a loop that would cost more than their arithmetic.
    if a.width == 1:
        add_rows_of_width(a, 1)
    elif a.width == 2:
        add_rows_of_width(a, 2)
    elif a.width == 3:
        add_rows_of_width(a, 3)
    elif a.width == 4:
        add_rows_of_width(a, 4)
    elif a.width == 8:
        add_rows_of_width(a, 8)
    elif a.width == 16:
        add_rows_of_width(a, 16)
    else:
        add_rows_of_width(a, a.width)


cdef inline void add_rows(const Additions* additions) noexcept nogil:
    cdef Additions a = additions[0]
    cdef bint scalars = a.width == 1 and not (a.entries or a.source_rows or a.factors)
    for _ in range(a.blocks):
        if scalars and a.cold:
            add_scalars(a, True)
        elif scalars:
            add_scalars(a, False)
        else:
            add_block(a)
        a.target += a.block_stride
        a.source += a.count * a.width * sizeof(real)
