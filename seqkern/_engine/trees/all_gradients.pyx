"""Finds the gradients of every class's log-probability, for a batch of samples at a time.

A pass up the tree gives the slopes, which are the logits' gradients. Then grad_weight is
slopes.T @ x, and grad_x is slopes @ weight. For both, the nodes are cut into stretches that do not
depend on the threads. Each has its own part of grad_x, and the parts are added in order.
"""

from cython cimport floating
from libc.stdint cimport int64_t
from libc.string cimport memset

from seqkern._base.arena cimport Arena, allocate, release, reserve, round_up
from seqkern._base.status cimport DONE, OUT_OF_MEMORY
from seqkern._engine.linear.matrix cimport (
    Matrix,
    fill_matrix,
    lay_out_matrix,
    multiply,
    plain_product,
)
from seqkern._engine.ragged.rows cimport copy_rows
from seqkern._engine.trees.all_classes cimport (
    FEW_SAMPLES,
    NODE_BLOCK,
    PRODUCT_ROWS,
    nanoseconds_per_class,
    samples_at_once,
    score_all_classes,
)
from seqkern._engine.trees.stepwise cimport Work, run_work
from seqkern._simd.table cimport Product, Strided

# Enough for the threads of a large machine.
cdef Py_ssize_t MOST_STRETCHES = 64

cdef struct Job:
    Classifier classifier  # whose x begins at this batch
    Py_ssize_t samples  # in this batch
    bint first_batch
    Py_ssize_t classes
    Gradients out
    Py_ssize_t stretches
    Py_ssize_t blocks_per_stretch
    Py_ssize_t padded_row  # bytes
    Matrix x
    char* slopes  # (samples, classes)
    char* parts  # of grad_x: (stretches, samples) padded rows
    char* zeros  # a padded row

# One thread's memory for a block of nodes.
cdef struct Block:
    Matrix weight
    char* slopes  # (samples, NODE_BLOCK): a copy, since the batch's rows lie pages apart
    char* grad_weight  # padded rows


cdef void lay_out_block(
    const Job* job, Block* block, Arena* arena, Py_ssize_t nodes
) noexcept nogil:
    cdef const Classifier* c = &job.classifier
    block.slopes = reserve(arena, job.samples * NODE_BLOCK * c.kernels.itemsize)
    block.grad_weight = reserve(arena, nodes * job.padded_row)
    lay_out_matrix(&block.weight, arena, c.kernels, nodes, c.weight.width, 1, False)


cdef void add_column_sums(
    const floating* slopes, Py_ssize_t samples, Py_ssize_t nodes, floating* grad_bias
) noexcept nogil:
    """Add each node's slopes, summed over the samples in float64, to grad_bias."""
    cdef double sums[NODE_BLOCK]
    cdef Py_ssize_t sample, j
    for j in range(nodes):
        sums[j] = grad_bias[j]
    for sample in range(samples):
        for j in range(nodes):
            sums[j] += slopes[sample * NODE_BLOCK + j]
    for j in range(nodes):
        grad_bias[j] = sums[j]


cdef void add_to_grad_x(
    const Job* job, Block* block, Py_ssize_t node, Py_ssize_t nodes, char* part, bint begun
) noexcept nogil:
    """Add a block's slopes @ weight to a stretch's `part`, or overwrite one not yet `begun`."""
    cdef const Classifier* c = &job.classifier
    cdef Py_ssize_t size = c.kernels.itemsize, row = c.weight.width * size, first = 0, i
    cdef Py_ssize_t pitch = NODE_BLOCK * size
    cdef Strided weight = Strided(
        data=c.weight.data + node * row, depth_stride=row, column_stride=size
    )
    cdef int64_t listed[NODE_BLOCK]
    cdef Product product
    if job.samples <= FEW_SAMPLES:
        if not begun:
            memset(part, 0, job.samples * job.padded_row)
        for i in range(nodes):
            listed[i] = node + i
        for i in range(job.samples):
            c.kernels.trees.combine_rows(&c.weight, listed, nodes, block.slopes + i * pitch,
                                         part + i * job.padded_row)
        return
    fill_matrix(&block.weight, &weight, False)
    while first < job.samples:
        product = plain_product(
            &block.weight, block.slopes + first * pitch, pitch,
            min(<Py_ssize_t>PRODUCT_ROWS, job.samples - first), job.zeros,
            part + first * job.padded_row, job.padded_row,
        )
        product.add_to_out = begun
        multiply(&block.weight, &product)
        first += PRODUCT_ROWS


cdef void add_to_grad_weight(
    const Job* job, const Block* block, Py_ssize_t node, Py_ssize_t nodes
) noexcept nogil:
    """Add a block's slopes.T @ x to its rows of grad_weight."""
    cdef const Classifier* c = &job.classifier
    cdef Py_ssize_t size = c.kernels.itemsize, row = c.weight.width * size, i
    cdef char* target = job.out.weight + node * row
    cdef Product product = plain_product(
        &job.x, block.slopes, size, nodes, job.zeros, block.grad_weight, job.padded_row
    )
    product.left_depth_stride = NODE_BLOCK * size
    multiply(&job.x, &product)
    if job.first_batch:  # reading a new page before writing it would fault twice
        copy_rows(target, row, block.grad_weight, job.padded_row, nodes, row)
    else:
        for i in range(nodes):
            c.kernels.rows.add_to_row(target + i * row, block.grad_weight + i * job.padded_row,
                                      c.weight.width)


cdef void add_block(void* task, Py_ssize_t stretch, Py_ssize_t step, char* scratch) noexcept nogil:
    """Add one block of a stretch's nodes to all three gradients."""
    cdef const Job* job = <const Job*>task
    cdef Py_ssize_t size = job.classifier.kernels.itemsize
    cdef Py_ssize_t node = (stretch * job.blocks_per_stretch + step) * NODE_BLOCK
    cdef Py_ssize_t nodes = min(<Py_ssize_t>NODE_BLOCK, job.classes - 1 - node)
    cdef Arena arena = Arena(NULL, <size_t>scratch)
    cdef Block block
    if nodes <= 0:
        return
    lay_out_block(job, &block, &arena, nodes)
    copy_rows(block.slopes, NODE_BLOCK * size, job.slopes + node * size, job.classes * size,
              job.samples, nodes * size)
    add_to_grad_x(job, &block, node, nodes, job.parts + stretch * job.samples * job.padded_row,
                  step > 0)
    add_to_grad_weight(job, &block, node, nodes)
    if job.out.bias and size == 4:
        add_column_sums(<float*>block.slopes, job.samples, nodes, <float*>job.out.bias + node)
    elif job.out.bias:
        add_column_sums(<double*>block.slopes, job.samples, nodes, <double*>job.out.bias + node)


cdef void lay_out_batch(Job* job, Arena* arena) noexcept nogil:
    cdef const Classifier* c = &job.classifier
    job.zeros = reserve(arena, job.padded_row)
    job.slopes = reserve(arena, job.samples * job.classes * c.kernels.itemsize)
    job.parts = reserve(arena, job.stretches * job.samples * job.padded_row)
    lay_out_matrix(&job.x, arena, c.kernels, job.samples, c.weight.width, 1, False)


cdef Status add_batch(Job* job, const Plan* plan, const char* grad, Arena memory) noexcept nogil:
    """Find one batch's slopes, and add its gradients to the results."""
    cdef const Classifier* c = &job.classifier
    cdef Py_ssize_t row = c.weight.width * c.kernels.itemsize, i
    cdef Strided x = Strided(data=c.x, depth_stride=row, column_stride=c.kernels.itemsize)
    cdef Arena scratch = Arena(NULL, 0)
    cdef Block block
    lay_out_batch(job, &memory)
    memset(job.zeros, 0, job.padded_row)
    fill_matrix(&job.x, &x, False)
    cdef Status status = score_all_classes(c, job.samples, plan, grad, job.slopes)
    if status != DONE:
        return status
    lay_out_block(job, &block, &scratch, min(<Py_ssize_t>NODE_BLOCK, job.classes))
    cdef double each = 2 * nanoseconds_per_class(c, job.samples) * job.samples * job.classes
    status = run_work(Work(
        step=add_block, job=job, items=job.stretches, steps=job.blocks_per_stretch,
        scratch_bytes=scratch.position, usual_nanoseconds=each / job.stretches,
        most_nanoseconds=each / job.stretches,
    ))
    if status == DONE:
        for i in range(job.stretches * job.samples):
            c.kernels.rows.add_to_row(job.out.x + i % job.samples * row,
                                      job.parts + i * job.padded_row, c.weight.width)
    return status


cdef Status find_all_gradients(
    const Classifier* classifier, Py_ssize_t samples, const Plan* plan, const char* grad_log_probs,
    Gradients out,
) noexcept nogil:
    cdef Py_ssize_t size = classifier.kernels.itemsize, width = classifier.weight.width, first = 0
    cdef Py_ssize_t blocks = (plan.classes - 1 + NODE_BLOCK - 1) // NODE_BLOCK
    cdef Arena arena = Arena(NULL, 0)
    cdef Status status = DONE
    cdef Job job
    if blocks == 0 or samples == 0:
        return DONE
    job.classifier, job.classes, job.out = classifier[0], plan.classes, out
    job.blocks_per_stretch = 1 + (blocks - 1) // MOST_STRETCHES
    job.stretches = 1 + (blocks - 1) // job.blocks_per_stretch
    job.padded_row = round_up(width, classifier.kernels.vlen) * size
    job.samples = samples_at_once(classifier, samples, plan.classes + job.stretches * width)
    lay_out_batch(&job, &arena)
    if not allocate(&arena):
        return OUT_OF_MEMORY
    while first < samples and status == DONE:
        job.samples, job.first_batch = min(job.samples, samples - first), first == 0
        job.classifier.x = classifier.x + first * width * size
        job.out.x = out.x + first * width * size
        status = add_batch(&job, plan, grad_log_probs + first * plan.classes * size, arena)
        first += job.samples
    release(&arena)
    return status
