"""Finds every class's log-probability: one product for all logits, then one pass over the tree.

The logits go into the result's own rows, which have one column to spare.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from seqkern._base.arena cimport Arena, reserve
from seqkern._base.status cimport DONE
from seqkern._engine.linear.matrix cimport (
    Matrix,
    fill_matrix,
    lay_out_matrix,
    multiply,
    plain_product,
)
from seqkern._engine.trees.bitcode cimport find_logits
from seqkern._engine.trees.stepwise cimport Work, run_work
from seqkern._simd.table cimport Product, Strided
from seqkern._simd.tree_table cimport READ_GRADIENTS, READ_LOGITS, Phase, TreePass

cdef enum:
    # How far ahead of a dot product the weights are prefetched.
    ROWS_AHEAD = 8
    # Scores that a caller holds at once, if it needs them only for a while: about a last cache.
    SCORE_BYTES = 32 << 20
    # With fewer samples at once, packing the weights takes longer than the product.
    SAMPLES_TO_REPAY_PACKING = 32

cdef struct Job:
    Classifier classifier
    Py_ssize_t samples
    Plan plan
    const char* gradients
    char* out
    Py_ssize_t node_blocks
    Py_ssize_t group_size  # samples that pass over the tree together
    Py_ssize_t steps_per_phase


cdef double nanoseconds_per_class(const Classifier* classifier, Py_ssize_t samples) noexcept nogil:
    """Estimate one class's time for one of `samples` samples.

    The terms are the pass over the tree, the product, and the sample's part of reading the weights.
    """
    cdef double size = classifier.weight.width * classifier.kernels.itemsize
    return 1.5 + size / 200 + size / 20 / max(1, samples)


cdef Py_ssize_t samples_at_once(
    const Classifier* classifier, Py_ssize_t samples, Py_ssize_t numbers_each
) noexcept nogil:
    """Choose how many samples to score at once, so that the batches are about equal.

    A sample needs `numbers_each` numbers. A batch takes at most SCORE_BYTES, or else about as much
    as the weights.
    """
    cdef Py_ssize_t fitting = SCORE_BYTES // (numbers_each * classifier.kernels.itemsize)
    cdef Py_ssize_t least = min(<Py_ssize_t>SAMPLES_TO_REPAY_PACKING, classifier.weight.width)
    cdef Py_ssize_t most = min(<Py_ssize_t>SAMPLE_BLOCK, max(fitting, least, 1))
    cdef Py_ssize_t batches = 1 + (samples - 1) // most
    return 1 + (samples - 1) // batches if samples else 1


cdef char* lay_out_block(
    const Classifier* c, Matrix* matrix, Arena* arena, Py_ssize_t nodes
) noexcept nogil:
    """Reserve a matrix for that many nodes, and return room for their biases."""
    lay_out_matrix(matrix, arena, c.kernels, c.weight.width, nodes, 1, False)
    return reserve(arena, nodes * c.kernels.itemsize)


cdef void multiply_block(
    const Job* job, Py_ssize_t sample, Py_ssize_t stop, Py_ssize_t node, Py_ssize_t nodes,
    char* scratch,
) noexcept nogil:
    """Pack `nodes` nodes from `node` on, and write their logits for samples [sample, stop)."""
    cdef const Classifier* c = &job.classifier
    cdef Py_ssize_t size = c.kernels.itemsize, row = c.weight.width * size
    cdef Arena arena = Arena(NULL, <size_t>scratch)
    cdef Matrix matrix
    cdef char* bias = lay_out_block(c, &matrix, &arena, nodes)
    cdef Strided weights = Strided(
        data=c.weight.data + node * row, depth_stride=size, column_stride=row
    )
    cdef Product product
    fill_matrix(&matrix, &weights, False)
    if c.bias:
        memcpy(bias, c.bias + node * size, nodes * size)
    else:
        memset(bias, 0, nodes * size)
    while sample < stop:
        product = plain_product(
            &matrix, c.x + sample * row, row, min(<Py_ssize_t>PRODUCT_ROWS, stop - sample), bias,
            job.out + (sample * job.plan.classes + node) * size, job.plan.classes * size,
        )
        multiply(&matrix, &product)
        sample += PRODUCT_ROWS


cdef void find_block_logits(
    void* task, Py_ssize_t block, Py_ssize_t _step, char* scratch
) noexcept nogil:
    """Write the logits of one block of nodes, for one block of samples."""
    cdef const Job* job = <const Job*>task
    cdef Py_ssize_t size = job.classifier.kernels.itemsize, classes = job.plan.classes, sample, j
    cdef Py_ssize_t node = block % job.node_blocks * NODE_BLOCK
    cdef Py_ssize_t first = block // job.node_blocks * SAMPLE_BLOCK
    cdef Py_ssize_t stop = min(job.samples, first + SAMPLE_BLOCK)
    cdef Py_ssize_t count = min(<Py_ssize_t>NODE_BLOCK, classes - 1 - node)
    # A product writes whole vectors, so the last few nodes are taken one by one.
    cdef Py_ssize_t packed = count - count % job.classifier.kernels.vlen
    cdef int64_t rest[NODE_BLOCK + ROWS_AHEAD]
    if job.samples <= FEW_SAMPLES:
        packed = 0
    if packed:
        multiply_block(job, first, stop, node, packed, scratch)
    if packed < count:
        for j in range(count - packed + ROWS_AHEAD):
            rest[j] = node + packed + j
        for sample in range(first, stop):
            find_logits(&job.classifier, sample, rest, rest + ROWS_AHEAD, count - packed,
                        job.out + (sample * classes + node + packed) * size)


cdef void pass_group(void* task, Py_ssize_t group, Py_ssize_t step, char* scratch) noexcept nogil:
    """Take one step of a group of samples' pass over the tree: a part of one phase."""
    cdef const Job* job = <const Job*>task
    cdef Py_ssize_t row = job.plan.classes * job.classifier.kernels.itemsize
    cdef Py_ssize_t sample = group * job.group_size
    cdef Py_ssize_t first = step % job.steps_per_phase * CLASSES_PER_STEP
    cdef int first_phase = READ_GRADIENTS if job.gradients else READ_LOGITS
    cdef TreePass part = TreePass(
        plan=job.plan, phase=<Phase>(first_phase + step // job.steps_per_phase), first=first,
        stop=min(job.plan.classes, first + CLASSES_PER_STEP),
        samples=min(job.group_size, job.samples - sample), rows=job.out + sample * row,
        gradients=NULL, slots=scratch, logits=NULL,
    )
    if job.gradients:
        part.gradients, part.logits = job.gradients + sample * row, scratch + job.group_size * row
    job.classifier.kernels.trees.run_phase(&part)


cdef Status score_all_classes(
    const Classifier* classifier, Py_ssize_t samples, const Plan* plan, const char* gradients,
    char* out,
) noexcept nogil:
    """Fill the (samples, classes) of `out` with log-probabilities.

    Given their `gradients`, fill it with the slopes instead: the gradient of each node's logit.
    """
    cdef Py_ssize_t classes = plan.classes, vlen = classifier.kernels.vlen
    cdef Job job = Job(
        classifier=classifier[0], samples=samples, plan=plan[0], gradients=gradients, out=out,
        node_blocks=(classes - 1 + NODE_BLOCK - 1) // NODE_BLOCK,
        # A whole vector of samples costs about as much as vlen / 3 single ones, and at least 3.
        group_size=1 if samples < 3 or 3 * samples <= vlen else vlen,
        steps_per_phase=1 + (classes - 1) // CLASSES_PER_STEP,
    )
    cdef Py_ssize_t blocks = job.node_blocks * ((samples + SAMPLE_BLOCK - 1) // SAMPLE_BLOCK)
    cdef double total = nanoseconds_per_class(classifier, samples) * samples * classes
    cdef double each = total / max(1, blocks)
    cdef Arena panels = Arena(NULL, 0)
    cdef Matrix matrix
    lay_out_block(classifier, &matrix, &panels, min(<Py_ssize_t>NODE_BLOCK, classes))
    cdef Status status = run_work(Work(
        step=find_block_logits, job=&job, items=blocks, steps=1, scratch_bytes=panels.position,
        usual_nanoseconds=each, most_nanoseconds=each,
    ))
    if status != DONE:
        return status
    cdef Py_ssize_t slot_bytes = job.group_size * classifier.kernels.itemsize
    return run_work(Work(
        step=pass_group, job=&job, items=(samples + job.group_size - 1) // job.group_size,
        steps=(4 if gradients else 3) * job.steps_per_phase,
        scratch_bytes=(2 if gradients else 1) * classes * slot_bytes,
        usual_nanoseconds=50 + (2.0 + job.group_size) * classes,
        most_nanoseconds=classes * NANOSECONDS_PER_SLOW_CLASS,
    ))
