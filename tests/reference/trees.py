import heapq

import numpy as np
from scipy.special import expit


def balanced_path(classes, label):
    """(node, bit) pairs, leaf first."""
    v = int(label) + classes
    return [((v >> (j + 1)) - 1, (v >> j) & 1) for j in range(v.bit_length() - 1)]


def huffman_cost(counts):
    heap, cost = sorted(counts), 0
    while len(heap) > 1:
        merged = heapq.heappop(heap) + heapq.heappop(heap)
        heapq.heappush(heap, merged)
        cost += merged
    return cost


def fasttext_paths(counts):
    """One heap, ordered as fastText's two queues are: nodes before leaves, later leaves first."""
    heap = sorted((count, 1, -label, [label]) for label, count in enumerate(counts))
    paths = [[] for _ in counts]
    for node in range(len(counts) - 1):
        pair = heapq.heappop(heap), heapq.heappop(heap)
        for bit, (*_, labels) in enumerate(pair):
            for label in labels:
                paths[label].append((node, bit))
        heapq.heappush(heap, (pair[0][0] + pair[1][0], 0, node, pair[0][3] + pair[1][3]))
    return paths


def as_pairs(paths):
    rows = zip(paths.path_table.tolist(), paths.path_code.tolist(), paths.lengths, strict=True)
    return [list(zip(nodes[:n], bits[:n], strict=True)) for nodes, bits, n in rows]


def loss_and_gradients(x, paths, weight, bias, grad):
    x, weight = x.astype(np.float64), weight.astype(np.float64)
    loss = np.zeros(len(x))
    grad_x, grad_weight, grad_bias = np.zeros_like(x), np.zeros_like(weight), np.zeros(len(weight))
    for i, path in enumerate(as_pairs(paths)):
        for node, bit in path:
            z = weight[node] @ x[i] + (0 if bias is None else bias.ravel()[node])
            loss[i] += np.logaddexp(0, -z if bit else z)
            slope = grad[i] * (expit(z) - bit)
            grad_x[i] += slope * weight[node]
            grad_weight[node] += slope * x[i]
            grad_bias[node] += slope
    return loss, grad_x, grad_weight, grad_bias


def log_probs(x, tree, weight, bias):
    logits = x.astype(np.float64) @ weight.astype(np.float64).T
    logits += 0 if bias is None else bias.ravel()
    result = np.zeros((len(x), tree.num_classes))
    for label, path in enumerate(as_pairs(tree.paths(range(tree.num_classes)))):
        for node, bit in path:
            result[:, label] -= np.logaddexp(0, -logits[:, node] if bit else logits[:, node])
    return result


def log_probs_gradients(grad, x, tree, weight, bias):
    x, weight = x.astype(np.float64), weight.astype(np.float64)
    ones = expit(x @ weight.T + (0 if bias is None else bias.ravel()))
    slopes = np.zeros_like(ones)
    for label, path in enumerate(all_pairs(tree)):
        for node, bit in path:
            slopes[:, node] += grad[:, label] * (bit - ones[:, node])
    return (
        slopes @ weight,
        slopes.T @ x,
        bias if bias is None else slopes.sum(0).reshape(bias.shape),
    )


def all_pairs(tree):
    return as_pairs(tree.paths(range(tree.num_classes)))


def grow_tree(rng, classes):
    """Each class's (node, bit) pairs, root first, in a tree of any shape and numbering."""
    paths = [[]]
    for node in rng.permutation(classes - 1).tolist():
        above = paths.pop(rng.choice([-1, rng.integers(len(paths))]))
        paths += [[*above, (node, 0)], [*above, (node, 1)]]
    return [paths[label] for label in rng.permutation(classes)]


def links_of(paths):
    """The links of a tree, from each class's leaf-first path."""
    links = np.zeros((len(paths) - 1, 2), np.int64)
    for label, path in enumerate(paths):
        below = ~label
        for node, bit in path:
            links[node, bit], below = below, node
    return links


def paths_from_links(links):
    """Each class's leaf-first path, or None if the links form no tree."""
    nodes = len(links)
    above = {int(child): place for place, child in np.ndenumerate(links)}
    if len(above) < 2 * nodes or not set(above) < set(range(~nodes, nodes)):
        return None
    paths = []
    for label in range(nodes + 1):
        vertex, path = ~label, []
        while vertex in above and len(path) <= nodes:
            path.append(above[vertex])
            vertex = path[-1][0]
        paths.append(path)
    return paths if all(0 < len(path) <= nodes for path in paths) else None
