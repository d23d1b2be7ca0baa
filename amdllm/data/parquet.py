"""Parquet in and out, a batch at a time."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from amdllm.data.records import DataError, Record
from amdllm.files import replacing
from amdllm.problems import first_line

BATCH_ROWS, BATCH_BYTES = 1024, 16 * 2**20
_MISFITS = (pa.ArrowException, OverflowError, TypeError, UnicodeError)


def read_parquet(path: Path) -> Iterator[Record]:
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            stored = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
            batch_rows = min(max(BATCH_BYTES * file.metadata.num_rows // max(stored, 1), 1), 256)
            yield from records_of(file.iter_batches(batch_size=batch_rows, use_threads=False), str(path))
    except (pa.ArrowException, OSError, ValueError, OverflowError) as cause:
        fault = f"is not whole Parquet: {first_line(cause).rstrip('.')}"
        raise DataError(str(path), fault, "copy or write the file again") from None


def records_of(batches: Iterable[pa.RecordBatch | pa.Table], name: str) -> Iterator[Record]:
    number = 0
    for batch in batches:
        for index, column in enumerate(batch.schema):
            if column.type == pa.float32():  # Widened directly, 0.1 becomes 0.10000000149011612.
                batch = batch.set_column(index, column.name, batch[index].cast(pa.string()).cast(pa.float64()))
        size = batch.nbytes // max(len(batch), 1)
        for fields in batch.to_pylist():
            number += 1
            yield Record(f"{name}, row {number}", fields, size)


def stored_columns(path: Path) -> str:
    return ", ".join(sorted(f"{column.name}: {column.type}" for column in pq.read_schema(path)))


def in_batches(rows: Iterable[Record]) -> Iterator[list[Record]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += row.size
        if len(batch) == BATCH_ROWS or size > BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def as_table(batch: list[Record], earlier: pa.Schema) -> tuple[pa.Table, pa.Schema]:
    """The rows, and the schema that holds both them and all before. verl reads one table, with one type a field."""
    try:
        table = pa.Table.from_struct_array(pa.array([row.fields for row in batch]))
        return table, _joined(earlier, table.schema)
    except _MISFITS as cause:
        if len(batch) > 1:
            for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):  # Narrow it down to a row.
                _, earlier = as_table(half, earlier)
        raise _misfit(batch[0].place, cause) from None


def conflict(serialised_schemas: list[bytes]) -> str | None:
    try:
        _joined(*(pa.ipc.read_schema(pa.py_buffer(schema)) for schema in serialised_schemas))
    except _MISFITS as cause:
        return _detail(cause)
    return None


def write_parquet(rows: Iterable[Record], target: Path) -> int:
    """A field may first appear in the last row, so the batches wait on disk until the whole schema is known."""
    schema, count, batches = pa.schema([]), 0, 0
    with replacing(target) as path, tempfile.TemporaryFile(dir=path.parent) as waiting:
        for batch in in_batches(rows):
            table, schema = as_table(batch, schema)
            with pa.ipc.new_stream(waiting, table.schema) as stream:
                stream.write_table(table)
            batches += 1
            count += len(batch)
        waiting.seek(0)
        try:
            with pq.ParquetWriter(path, schema, use_dictionary=False, write_statistics=False) as writer:
                for _ in range(batches):
                    writer.write_table(_widened(pa.ipc.open_stream(waiting).read_all(), schema))
        except _MISFITS as cause:
            raise _misfit("A row", cause) from None
    return count


def _joined(*schemas: pa.Schema) -> pa.Schema:
    return pa.unify_schemas(schemas, promote_options="permissive")


def _misfit(place: str, cause: Exception) -> DataError:
    fault = f"does not fit one table with the rest: {_detail(cause)}"
    return DataError(place, fault, "give each field one type in all rows")


def _detail(cause: Exception) -> str:
    return first_line(cause).replace("Unable to merge: ", "").rstrip(".")


def _widened(table: pa.Table, schema: pa.Schema) -> pa.Table:
    return table if table.schema == schema else pa.Table.from_pylist(table.to_pylist(), schema)
