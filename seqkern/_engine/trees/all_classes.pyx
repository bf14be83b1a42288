"""Every class's log-probability: one product for all logits, then one pass down the tree.

The logits go into the result's own rows, which have one column to spare.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from seqkern._base.arena cimport Arena, allocate, release, reserve
from seqkern._base.parallel cimport run_interruptible_chunks, team_size
from seqkern._base.platform cimport FLUSH_TINY_RESULTS
from seqkern._base.status cimport DONE, OUT_OF_MEMORY
from seqkern._engine.linear.matrix cimport (
    Matrix,
    fill_matrix,
    lay_out_matrix,
    multiply,
    plain_product,
)
from seqkern._engine.trees.bitcode cimport find_logits
from seqkern._simd.table cimport Kernels, Product, Strided
from seqkern._simd.tree_table cimport Descent

cdef enum:
    # Nodes packed at a time: whole panels on every target, and within the second cache.
    NODE_BLOCK = 192
    # Samples that one packing serves. More would make a task too long for Ctrl-C or for sharing.
    SAMPLE_BLOCK = 1024
    # Samples in one product: they stay in the cache while the panels pass over them.
    PRODUCT_ROWS = 96
    # Up to this many samples, reading the weights in place for each beats packing them once.
    FEW_SAMPLES = 4

cdef struct Job:
    Classifier classifier
    Py_ssize_t samples
    const Split* splits
    Py_ssize_t classes
    Py_ssize_t node_blocks
    Py_ssize_t group_size  # samples that descend together
    char* out
    char* scratch
    Py_ssize_t scratch_bytes  # per thread


cdef double nanoseconds_per_class(const Classifier* classifier, Py_ssize_t samples) noexcept nogil:
    """A rough cost per sample: the pass, the product, and a share of reading the weights."""
    cdef double size = classifier.weight.width * classifier.kernels.itemsize
    return 1.5 + size / 200 + size / 20 / max(1, samples)


cdef char* lay_out_block(
    const Job* job, Matrix* matrix, Arena* arena, Py_ssize_t nodes
) noexcept nogil:
    """Returns room for the nodes' biases."""
    cdef const Classifier* c = &job.classifier
    lay_out_matrix(matrix, arena, c.kernels, c.weight.width, nodes, 1, False)
    return reserve(arena, nodes * c.kernels.itemsize)


cdef void multiply_block(
    const Job* job, Py_ssize_t sample, Py_ssize_t stop, Py_ssize_t node, Py_ssize_t nodes,
    int thread,
) noexcept nogil:
    cdef const Classifier* c = &job.classifier
    cdef Py_ssize_t size = c.kernels.itemsize, row = c.weight.width * size
    cdef Arena arena = Arena(NULL, <size_t>(job.scratch + thread * job.scratch_bytes))
    cdef Matrix matrix
    cdef char* bias = lay_out_block(job, &matrix, &arena, nodes)
    cdef Strided weights = Strided(c.weight.data + node * row, size, row)
    cdef Product product
    fill_matrix(&matrix, &weights, False)
    if c.bias:
        memcpy(bias, c.bias + node * size, nodes * size)
    else:
        memset(bias, 0, nodes * size)
    while sample < stop:
        product = plain_product(
            &matrix, c.x + sample * row, row, min(<Py_ssize_t>PRODUCT_ROWS, stop - sample), bias,
            job.out + (sample * job.classes + node) * size, job.classes * size,
        )
        multiply(&matrix, &product)
        sample += PRODUCT_ROWS


cdef void logit_blocks(void* task, Py_ssize_t first, Py_ssize_t stop, int thread) noexcept nogil:
    cdef const Job* job = <const Job*>task
    cdef Py_ssize_t size = job.classifier.kernels.itemsize, block, node, count, packed
    cdef Py_ssize_t low, high, sample, j
    cdef int64_t rest[2 * NODE_BLOCK]
    for block in range(first, stop):
        node, low = block % job.node_blocks * NODE_BLOCK, block // job.node_blocks * SAMPLE_BLOCK
        count = min(<Py_ssize_t>NODE_BLOCK, job.classes - 1 - node)
        high = min(job.samples, low + SAMPLE_BLOCK)
        # A product writes whole vectors, so the last few nodes are taken one by one.
        packed = 0 if job.samples <= FEW_SAMPLES else count - count % job.classifier.kernels.vlen
        if packed:
            multiply_block(job, low, high, node, packed, thread)
        if packed < count:
            for j in range(count - packed + 8):
                rest[j] = node + packed + j
            for sample in range(low, high):
                find_logits(&job.classifier, sample, rest, rest + 8, count - packed,
                            job.out + (sample * job.classes + node + packed) * size)


cdef void descend_groups(void* task, Py_ssize_t first, Py_ssize_t stop, int thread) noexcept nogil:
    cdef const Job* job = <const Job*>task
    cdef const Kernels* kernels = job.classifier.kernels
    cdef Descent descent
    cdef Py_ssize_t group, sample
    for group in range(first, stop):
        sample = group * job.group_size
        descent = Descent(
            job.out + sample * job.classes * kernels.itemsize,
            min(job.group_size, job.samples - sample), job.classes, job.splits,
            job.scratch + thread * job.scratch_bytes,
        )
        kernels.trees.descend(&descent)


cdef Status run_phase(
    Job* job, bint multiplying, Py_ssize_t count, double nanoseconds_each, Arena arena
) noexcept nogil:
    """`arena` has one thread's scratch reserved."""
    cdef int threads = team_size(count * nanoseconds_each, count)
    job.scratch_bytes = arena.position
    arena.position *= threads
    if not allocate(&arena):
        return OUT_OF_MEMORY
    job.scratch = reserve(&arena, 0)
    cdef Status status = run_interruptible_chunks(
        logit_blocks if multiplying else descend_groups, job, count, nanoseconds_each, threads,
        FLUSH_TINY_RESULTS,
    )
    release(&arena)
    return status


cdef Status find_log_probs(
    const Classifier* classifier, Py_ssize_t samples, const Split* splits, Py_ssize_t classes,
    char* out,
) noexcept nogil:
    cdef Py_ssize_t node_blocks = (classes - 1 + NODE_BLOCK - 1) // NODE_BLOCK
    cdef Py_ssize_t blocks = node_blocks * ((samples + SAMPLE_BLOCK - 1) // SAMPLE_BLOCK)
    cdef Py_ssize_t vlen = classifier.kernels.vlen
    # A vector of samples costs about as much as a third of them, or three, taken singly.
    cdef Py_ssize_t group_size = 1 if samples < 3 or 3 * samples <= vlen else vlen
    cdef Job job = Job(
        classifier[0], samples, splits, classes, node_blocks, group_size, out, NULL, 0
    )
    cdef double total = nanoseconds_per_class(classifier, samples) * samples * classes
    cdef Arena panels = Arena(NULL, 0), costs = Arena(NULL, 0)
    cdef Matrix matrix
    cdef Status status = DONE
    if blocks:
        lay_out_block(&job, &matrix, &panels, min(<Py_ssize_t>NODE_BLOCK, classes))
        status = run_phase(&job, True, blocks, total / blocks, panels)
    if status == DONE:
        reserve(&costs, 3 * (classes * group_size + vlen) * classifier.kernels.itemsize)
        status = run_phase(&job, False, (samples + group_size - 1) // group_size,
                           50 + (2.0 + group_size) * classes, costs)
    return status
