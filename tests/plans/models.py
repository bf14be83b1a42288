"""Small streaming models, written out."""

import numpy as np

from plans.planning import parsed

WIDE = 160  # enough for integers


def noise(*shape, scale=1):
    return (np.random.default_rng(shape).standard_normal(shape) * scale).astype(np.float32)


def denoiser():
    """A cached convolution, an LSTM and a mask. Returns StreamingModel's arguments."""
    model = parsed(
        f"""g (float[1, 24, 1] x, float[1, 24, 20] cache, float[1, 1, {WIDE}] h,
               float[1, 1, {WIDE}] c, float gain)
            => (float[1, 24, 1] y, float[1, 24, 20] next_cache, float[1, 1, {WIDE}] next_h,
                float[1, 1, {WIDE}] next_c) {{
            seen = Concat <axis = 2> (cache, x)  next_cache = Slice (seen, one, end, two)
            features = Conv <dilations = [4]> (seen, filters)  row = Reshape (features, flat)
            out, next_h, next_c = LSTM <hidden_size = {WIDE}> (row, w, r, , , h, c)
            scores = MatMul (next_h, head)  mask = Sigmoid (scores)
            column = Transpose <perm = [0, 2, 1]> (mask)  masked = Mul (x, column)
            y = Mul (masked, gain) }}""",
        one=[1],
        end=[21],
        two=[2],
        flat=[1, 1, -1],
        filters=noise(WIDE, 24, 6, scale=0.1),
        w=noise(1, 4 * WIDE, WIDE, scale=0.1),
        r=noise(1, 4 * WIDE, WIDE, scale=0.05)[:, ::-1],
        head=noise(WIDE, 24, scale=0.3),
    )
    feeds = {"x": noise(1, 24, 1), "cache": noise(1, 24, 20), "gain": np.array(2, "f")}
    feeds |= dict.fromkeys("hc", np.zeros((1, 1, WIDE), "f"))
    return model, feeds, {name: f"next_{name}" for name in ("cache", "h", "c")}


def decoder():
    """An embedding, a GRU and the best next token. `mode` picks a branch."""
    model = parsed(
        """g (int64[1] token, float[1, 1, 12] h, int64 mode)
            => (int64[1, 1] best, float[1, 1, 30] scores, float[1, 1, 12] next_h) {
            embedded = Gather (table, token)  row = Unsqueeze (embedded, zeros)
            out, next_h = GRU <hidden_size = 12> (row, w, r, , , h)  plain = MatMul (next_h, head)
            is_plain = Equal (mode, zero)
            scores = If (is_plain) <
                then_branch = a () => (float[1, 1, 30] same) { same = Identity (plain) },
                else_branch = b () => (float[1, 1, 30] logs) { logs = LogSoftmax (plain) }>
            best = ArgMax <axis = 2, keepdims = 0> (scores) }""",
        zero=0,
        zeros=[0],
        table=noise(30, 7),
        w=noise(1, 36, 7),
        r=noise(1, 36, 12, scale=0.3),
        head=noise(12, 30),
    )
    feeds = {"token": np.array([3]), "h": np.zeros((1, 1, 12), "f"), "mode": np.array(1)}
    return model, feeds, {"h": "next_h"}


def run_stream(session, feeds, states, frames):
    """Take one stream through a session. Returns its other outputs by name, and its last state."""
    names, feeds, results = [each.name for each in session.get_outputs()], dict(feeds), []
    for row in range(len(next(iter(frames.values())))):
        feeds |= {name: rows[row].reshape(feeds[name].shape) for name, rows in frames.items()}
        results.append(dict(zip(names, session.run(None, feeds), strict=True)))
        feeds |= {name: results[-1][output] for name, output in states.items()}
    outputs = {
        n: np.stack([each[n] for each in results]) for n in names if n not in states.values()
    }
    return outputs, np.concatenate([np.zeros(0, "f"), *(feeds[name].ravel() for name in states)])
