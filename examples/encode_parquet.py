"""Encode each sequence in a Parquet list column as a GRU's or LSTM's final state, with Dask.

Each row group is one task, which streams its rows batch by batch into one output file. Sorted by
name, those files are in input order, where part.2 comes before part.10. Every worker needs seqkern
and pyarrow, and must see the input and the output at the same paths.
"""

import argparse
import logging
import re
import shutil
import signal
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until main() can clean up, Ctrl-C just ends it

import distributed
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import safetensors.numpy
from tqdm import tqdm

import seqkern as sk

STATE_COLUMN = "state"
# Without a buffer size, Arrow reads a row group's whole column into memory.
READ_BUFFER_BYTES = 1 << 20

Layer = sk.GRU | sk.LSTM
Stack = sk.GRUStack | sk.LSTMStack
Embedded = sk.EmbeddedGRU | sk.EmbeddedLSTM


@dataclass(frozen=True)
class Encoder:
    model: Stack | Embedded
    directions: int
    column: str
    keep: list[str]
    batch: int

    def encode(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The kept columns, and the last layer's final states side by side."""
        state = self.model.final_state(*sk.from_arrow(batch[self.column]))
        h = state.h if isinstance(state, tuple) else state  # an LSTM's state is (h, c)
        h = np.hstack(h[-self.directions :])
        states = pa.FixedSizeListArray.from_arrays(h.ravel(), h.shape[1])
        return batch.select(self.keep).append_column(STATE_COLUMN, states)


def encode_row_group(encoder: Encoder, source: str, group: int, target: Path, topic: str) -> None:
    with ExitStack() as stack:
        file = pq.ParquetFile(source, buffer_size=READ_BUFFER_BYTES, pre_buffer=False)
        stack.enter_context(file)
        columns = list(dict.fromkeys([encoder.column, *encoder.keep]))
        writer, done = None, 0
        for batch in file.iter_batches(encoder.batch, [group], columns, use_threads=False):
            try:
                encoded = encoder.encode(batch)
            except (ValueError, TypeError, IndexError, NotImplementedError) as error:
                place = f"{source}, row group {group}, in the batch from row {done}"
                raise ValueError(f"column {encoder.column!r} of {place}: {error}") from None
            writer = writer or stack.enter_context(pq.ParquetWriter(target, encoded.schema))
            writer.write_batch(encoded)
            done += len(batch)
            distributed.get_worker().log_event(topic, len(batch))


def load_parts(path: Path) -> dict[str, Any]:
    """Arrays and seqkern models by name. A model that was saved alone has the empty name."""
    if path.suffix not in (".safetensors", ".npz"):
        raise ValueError(f"{path} must be a .safetensors or .npz file")
    try:
        if path.suffix == ".safetensors":
            return safetensors.numpy.load_file(path)
        with np.lib.npyio.NpzFile(path) as archive:
            if "seqkern.json" not in archive:
                return dict(archive)
    except Exception as error:  # each kind of damage has its own type of error
        raise ValueError(f"{path} is not a readable {path.suffix} file: {error}") from None
    saved = sk.load(path)
    return saved if isinstance(saved, dict) else {"": saved}


def make_encoder(args: argparse.Namespace) -> Encoder:
    parts = load_parts(args.model)
    if args.embedding is not None and args.embedding not in parts:
        raise ValueError(f"{args.model} has no {args.embedding!r}, only {list(parts)}")
    table = parts.pop(args.embedding, None)
    has_models = any(isinstance(part, Layer | Stack | Embedded) for part in parts.values())
    model = parts.get(args.prefix) if has_models else sk.convert.from_torch(parts, args.prefix)
    if isinstance(model, Embedded):
        model, table = model.model, model.table if table is None else table
    if isinstance(model, Layer):
        model = sk.GRUStack([model]) if isinstance(model, sk.GRU) else sk.LSTMStack([model])
    if not isinstance(model, Stack):
        raise ValueError(f"--prefix {args.prefix!r} names no GRU or LSTM among {list(parts)}")
    directions = 2 if isinstance(model.layers[-1], tuple) else 1
    model = model if table is None else model.with_embedding(table)
    return Encoder(model, directions, args.column, list(dict.fromkeys(args.keep)), args.batch)


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that compares runs of digits as numbers."""
    parts = re.split("([0-9]+)", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def list_row_groups(source: Path, encoder: Encoder) -> list[tuple[str, int, int]]:
    """The file, number and row count of each row group that has rows."""
    if not source.exists():
        raise ValueError(f"{source} does not exist")
    groups = []
    files = pyarrow.dataset.dataset(source.resolve(), format="parquet").files
    for file in sorted(files, key=natural_order):
        schema, metadata = pq.read_schema(file), pq.read_metadata(file)
        for name in (encoder.column, *encoder.keep):
            if name not in schema.names:
                raise ValueError(f"{file} has no column {name!r}, only {schema.names}")
            if schema.names.count(name) > 1:
                raise ValueError(f"{file} has several columns named {name!r}")
        entry = getattr(schema.field(encoder.column).type, "value_type", pa.null())
        if isinstance(encoder.model, Stack) and pa.types.is_integer(entry):
            raise ValueError(f"column {encoder.column!r} holds token ids; name their --embedding")
        counts = (metadata.row_group(i).num_rows for i in range(metadata.num_row_groups))
        groups += [(file, i, count) for i, count in enumerate(counts) if count]
    if not groups:
        raise ValueError(f"{source} has no rows")
    return groups


def connect(scheduler: str | None, workers: int | None) -> distributed.Client:
    if scheduler:
        return distributed.Client(scheduler)
    # Ctrl-C reaches the workers too. Started while it is ignored, they leave it to this process.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        # Dask starts each worker with OMP_NUM_THREADS=1, so one task fills one core. A task's
        # error reaches us, so the workers need not log it too.
        return distributed.Client(
            n_workers=workers,
            threads_per_worker=1,
            dashboard_address="127.0.0.1:0",  # even None would open port 8787 to the network
            silence_logs=logging.CRITICAL,
        )
    finally:
        signal.signal(signal.SIGINT, handler)


def encode_all(
    client: distributed.Client, encoder: Encoder, groups: list[tuple[str, int, int]], folder: Path
) -> None:
    total, digits = sum(count for *_, count in groups), len(str(len(groups)))
    topic = f"rows-for-{client.id}"  # Dask logs its own events under the plain id
    with tqdm(total=total, unit=" rows") as bar:
        client.subscribe_topic(topic, lambda event: bar.update(min(event[1], total - bar.n)))
        # Submitted once, so that each worker fetches and prepares the weights once.
        shared = client.submit(lambda: encoder, pure=False)
        targets = (folder / f"part-{i:0{digits}}.parquet" for i in range(len(groups)))
        tasks = [
            client.submit(encode_row_group, shared, file, group, target, topic, pure=False)
            for (file, group, _), target in zip(groups, targets, strict=True)
        ]
        try:
            # After Ctrl-C, client.gather would log a traceback for each task.
            for task in distributed.as_completed(tasks):
                task.result()
        finally:
            # After a failure, the other tasks would go on reporting to a closed client.
            client.unsubscribe_topic(topic)
            client.cancel(tasks)
        bar.update(total - bar.n)


def run(args: argparse.Namespace) -> None:
    encoder = make_encoder(args)
    groups = list_row_groups(args.input, encoder)
    output = args.output.resolve()
    # The output gets its name only when it is whole.
    unfinished = output.with_name(output.name + ".unfinished")
    for folder in (output, unfinished):
        if folder.exists():
            raise ValueError(f"{folder} already exists; remove it or choose another output")
    unfinished.mkdir(parents=True)
    try:
        with connect(args.scheduler, args.workers) as client:
            encode_all(client, encoder, groups, unfinished)
    except BaseException:
        shutil.rmtree(unfinished, ignore_errors=True)
        raise
    unfinished.rename(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("input", type=Path, help="a Parquet file, or a folder of them")
    add("output", type=Path, help="a new folder for Parquet files with a 'state' column")
    add("--column", required=True, help="lists of feature rows, or of token ids")
    add("--model", type=Path, required=True, help="from seqkern.save, or a PyTorch state dict")
    add("--prefix", default="", help="the layer's name in the model file")
    add("--embedding", help="for token ids, the name of their table in the model file")
    add("--keep", nargs="+", default=[], metavar="COLUMN", help="columns to copy to the output")
    add("--batch", type=int, default=4096, help="sequences a worker holds; %(default)s by default")
    add("--scheduler", help="the address of a Dask scheduler; by default a local one is started")
    add("--workers", type=int, help="the local cluster's size; by default one per core")
    args = parser.parse_args()
    if args.batch < 1 or (args.workers is not None and args.workers < 1):
        parser.error("--batch and --workers must be at least 1")
    if STATE_COLUMN in args.keep:
        parser.error(f"cannot keep a column named {STATE_COLUMN!r}, which the output has already")
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        run(args)
    except (OSError, TypeError, ValueError) as error:
        sys.exit(f"Cannot encode: {error}")
    except KeyboardInterrupt:
        print("Interrupted; nothing was written.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
