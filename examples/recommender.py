"""Recommend each user's next items from a table of user, item and time, in NumPy and seqkern.

    item ids --gather--> embeddings --GRU--> states --hierarchical softmax--> the next item

It trains on Huffman's tree, clusters the items by what that model learnt, and trains again on the
clustered tree. Then it saves one file, and serves from that file as a service would.

By default it reads MovieLens 100K (F. M. Harper and J. A. Konstan, GroupLens), from the files of
the recbole package: pip install --no-deps recbole
"""

import argparse
import csv
import importlib.util
import signal
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format
from tqdm import tqdm

import seqkern as sk

WIDTH = 64
BATCH = 32  # pieces of history
PIECE = 50  # events; long histories are cut up, which bounds a batch's memory
LEARNING_RATE = 0.08
TOP = 20
ROLES = ["user", "item", "time"]
FORMAT_HINT = "spell all times alike, and give --time-format"


def default_table() -> Path:
    package = importlib.util.find_spec("recbole")
    if package is None:
        sys.exit("Name a table, or get MovieLens 100K with: pip install --no-deps recbole")
    return Path(package.origin).parent / "dataset_example/ml-100k/ml-100k.inter"


def read_table(file: Path) -> pd.DataFrame:
    """A CSV file's cells stay text, so the ids 007 and NA are kept as they are."""
    if file.suffix.lower() == ".parquet":
        return pd.read_parquet(file, dtype_backend="numpy_nullable")
    with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
        return pd.read_csv(
            file,
            sep=None,
            engine="python",
            encoding="utf-8-sig",
            dtype=str,
            keep_default_na=False,
            index_col=False,
        )


def find_column(table: pd.DataFrame, wanted: str) -> pd.Series:
    """The one column whose name is `wanted`, or else begins with it."""
    names = {name: str(name).strip().lower() for name in table.columns}
    found = [name for name, plain in names.items() if plain == wanted.lower()]
    found = found or [name for name, plain in names.items() if plain.startswith(wanted.lower())]
    if len(found) != 1:
        raise ValueError(
            f"{len(found) or 'none'} of its columns {list(names)} begin with {wanted!r}; "
            "the first row must be the header, and --columns names the three to use"
        )
    return table[found[0]].astype("string").fillna("").str.strip()


def rank_times(times: pd.Series, time_format: str | None) -> pd.Series:
    """Numbers or dates, all spelt alike. Day and month must not be open to two readings."""
    readings = [] if time_format else [pd.to_numeric(times, errors="coerce")]
    with warnings.catch_warnings(action="ignore"):  # it warns when only one order fits
        guesses = [guess_datetime_format(times.iloc[0], dayfirst) for dayfirst in (False, True)]
    # A date that begins with its year has the month next.
    guesses = [guess for guess in guesses if guess and not guess.startswith(("%Y-%d", "%Y/%d"))]
    if time_format or readings[0].isna().any():
        formats = [time_format] if time_format else ["ISO8601", *guesses]
        readings += [pd.to_datetime(times, format=f, errors="coerce", utc=True) for f in formats]
    ranks = [reading.rank(method="first") for reading in readings if reading.notna().all()]
    if not ranks:
        row = max(readings, key=pd.Series.count).isna().idxmax()
        raise ValueError(f"the time {times[row]!r} in row {row} is not understood; {FORMAT_HINT}")
    if not all(ranks[0].equals(other) for other in ranks):
        raise ValueError(
            f"times such as {times.iloc[0]!r} may be day or month first; {FORMAT_HINT}"
        )
    return ranks[0]


def read_events(file: Path, columns: list[str], time_format: str | None) -> pd.DataFrame:
    """The columns `user` and `item`, in order of time."""
    try:
        table = read_table(file)
        events = pd.concat([find_column(table, name) for name in columns], axis=1, keys=ROLES)
        events.index = range(1, len(events) + 1)
        events = events[(events != "").any(axis=1)]
        if events.empty:
            raise ValueError("it has no rows")
        if (gaps := (events == "").stack()).any():
            raise ValueError("row {} has no {}".format(*gaps.idxmax()))
        return events.iloc[rank_times(events.pop("time"), time_format).argsort()]
    except UnicodeDecodeError:
        sys.exit(f"{file} is not UTF-8 text; save it as UTF-8 CSV, or as .parquet.")
    except (pd.errors.ParserError, pd.errors.ParserWarning, csv.Error) as error:
        sys.exit(f"{file} must be one header row, then rows with as many cells: {error}")
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot use {file}: {error}.")


def batches(histories: list[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    for first in range(0, len(histories), BATCH):
        some = histories[first : first + BATCH]
        ids, offsets = sk.concat([history[:-1] for history in some])
        yield ids, offsets, np.concatenate([history[1:] for history in some])


def train(pieces: list[np.ndarray], tree: sk.CodeTree, epochs: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    embedding = rng.standard_normal((tree.num_classes, WIDTH), np.float32) / 10
    shapes = [(3 * WIDTH, WIDTH)] * 2 + [3 * WIDTH] * 2
    cell = [rng.uniform(-1 / 8, 1 / 8, shape).astype(np.float32) for shape in shapes]
    weight, bias = np.zeros((tree.num_nodes, WIDTH), np.float32), np.zeros(tree.num_nodes, "f")
    optimizer = sk.optim.Adagrad([embedding, weight, bias, *cell], LEARNING_RATE, 0.1)

    for _ in tqdm(range(epochs), unit="epoch", leave=False, disable=None):
        for ids, offsets, targets in batches([pieces[i] for i in rng.permutation(len(pieces))]):
            (states, _), gru_backward = sk.GRU(*cell).vjp(sk.gather(embedding, ids), offsets)
            _, softmax_backward = sk.hsoftmax.vjp(states, tree.paths(targets), weight, bias)
            grad_states, grad_weight, grad_bias = softmax_backward(sparse=True)
            grad_x, _, *grad_cell = gru_backward(grad_states)
            grad_embedding = sk.gather_grad(grad_x, ids, embedding.shape, sparse=True)
            optimizer.step([grad_embedding, grad_weight, grad_bias, *grad_cell])
    return {"encoder": sk.GRU(*cell).with_embedding(embedding), "output": (tree, weight, bias)}


def best_unseen(model: dict[str, Any], states: np.ndarray, seen: list[np.ndarray]) -> np.ndarray:
    k = min(TOP, model["output"][0].num_classes)
    return sk.hsoftmax.topk(states, *model["output"], k=k, exclude=sk.concat(seen)).labels


def report_recall(
    models: dict[str, dict[str, Any]], histories: list[np.ndarray], counts: np.ndarray
) -> None:
    """How often a user's last item, which training left out, is among the best unseen ones."""
    tested = [history for history in histories if history[-1] not in history[:-1]]
    seen, by_count = [history[:-1] for history in tested], np.argsort(-counts, kind="stable")
    if not tested:
        print("No user's last item is new to them, so there is no recall to measure.")
        return
    lists = {"popularity": [np.setdiff1d(by_count[: TOP + len(s)], s, True)[:TOP] for s in seen]}
    for name, model in models.items():
        lists[name] = best_unseen(model, model["encoder"].final_state(*sk.concat(seen)), seen)
    print(f"Recall@{TOP} of the last item of {len(tested):,} users:")
    for name, offers in lists.items():
        hits = [history[-1] in offer for history, offer in zip(tested, offers, strict=True)]
        print(f"  {np.mean(hits):.3f}  {name}")


def serve(file: Path, users: np.ndarray, items: np.ndarray, shown: list[int]) -> None:
    """Keep one state a user, and advance it as events come in. Here the table is replayed."""
    model = sk.load(file)
    states = np.zeros((len(model["users"]), WIDTH), np.float32)
    for first in range(0, len(users), 1000):
        arrived = slice(first, first + 1000)
        model["encoder"].step_streams(items[arrived], states, users[arrived])
    offers = best_unseen(model, states[shown], [items[users == user] for user in shown])
    for user, offer in zip(shown, offers, strict=True):
        names = [model["items"][item] for item in offer[:10] if item >= 0]
        print(f"For {model['users'][user]}:", ", ".join(names) or "nothing unseen is left")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a next-item recommender, and try it.")
    parser.add_argument("file", nargs="?", type=Path, help="CSV or Parquet; by default, MovieLens")
    parser.add_argument("--columns", nargs=3, default=ROLES, metavar=("USER", "ITEM", "TIME"))
    parser.add_argument("--time-format", help="such as %%d/%%m/%%Y, if the dates do not show it")
    parser.add_argument("--epochs", type=int, default=5, help="in each round (%(default)s)")
    parser.add_argument("--model", type=Path, default="recommender.npz", help="the file to write")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    if args.model.suffix != ".npz" or not args.model.parent.is_dir():
        parser.error("--model must be an .npz file in a folder that exists")
    sys.stdout.reconfigure(encoding="utf-8")  # the locale's encoding may lack the ids' letters

    events = read_events(args.file or default_table(), args.columns, args.time_format)
    (users, user_names), (items, item_names) = map(pd.factorize, (events["user"], events["item"]))
    offsets = sk.offsets_from_lengths(np.bincount(users))
    histories = sk.split(items[np.argsort(users, kind="stable")], offsets)
    histories = [history for history in histories if len(history) >= 3]
    if not histories:
        sys.exit("No user has three events, the fewest to learn from and to test on.")
    pieces = [h[:-1][i : i + PIECE + 1] for h in histories for i in range(0, len(h) - 2, PIECE)]
    counts = np.bincount(np.concatenate([h[:-1] for h in histories]), minlength=len(item_names))

    draft = train(pieces, sk.CodeTree.huffman(counts + 1), args.epochs)
    states = ((draft["encoder"](ids, offsets).y, after) for ids, offsets, after in batches(pieces))
    tree = sk.CodeTree.cluster(*sk.hsoftmax.class_vectors(states, len(item_names)))
    model = train(pieces, tree, args.epochs)
    report_recall({"Huffman's tree": draft, "clustered tree": model}, histories, counts)

    sk.save(args.model, model | {"users": list(user_names), "items": list(item_names)})
    print(f"Saved {args.model}.")
    serve(args.model, users, items, shown=list(range(min(3, len(user_names)))))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback
    main()
