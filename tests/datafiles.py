"""Conversations written in each row format and file type, by other code than that which reads them."""

import csv
import gzip
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from ftswift.arguments.commands import DataArguments
from ftswift.run.data_setup import load_data


def read(dataset, **flags):
    """The rows as `ftswift data` prints them."""
    return [row.as_row() for row in load_data(DataArguments(dataset=dataset, **flags)).train]


def _pair_shape(question, answer):
    return lambda system, pairs: {question: pairs[-1][0], answer: pairs[-1][1], "system": system, "history": pairs[:-1]}


def _turn_shape(key, role_key, text_key, roles):
    def shape(system, pairs):
        turns = [("system", system)] * bool(system) + [turn for pair in pairs for turn in zip(roles, pair, strict=True)]
        return {key: [{role_key: role, text_key: text} for role, text in turns]}

    return shape


ROW_FORMATS = {
    "messages": _turn_shape("messages", "role", "content", ("user", "assistant")),
    "sharegpt": _turn_shape("conversations", "from", "value", ("human", "gpt")),
    "alpaca": _pair_shape("instruction", "output"),
    "query": _pair_shape("query", "response"),
    "completion": _pair_shape("prompt", "completion"),
    "question": _pair_shape("question", "answer"),
    "pairs": lambda system, pairs: {"system": system, "conversation": [{"human": q, "assistant": a} for q, a in pairs]},
}


def _table(rows):
    cells = [[value if isinstance(value, str) else json.dumps(value) for value in row.values()] for row in rows]
    return [list(rows[0]), *cells]


def _delimited(separator):
    def write(rows):
        csv.writer(text := io.StringIO(), delimiter=separator).writerows(_table(rows))
        return text.getvalue().encode()

    return write


def workbook(**sheets):
    """A cell is a value, or a value and its number format."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for number, row in enumerate(rows, start=1):
            for column, given in enumerate(row, start=1):
                value, form = given if isinstance(given, tuple) else (given, None)
                cell = sheet.cell(number, column, value)
                cell.number_format = form or cell.number_format
                if isinstance(value, str) and value.startswith("="):
                    cell.data_type = "s"
    book.save(content := io.BytesIO())
    return content.getvalue()


def _columnar(open_writer):
    def write(rows):
        table = pa.Table.from_pylist(rows)
        with open_writer(content := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        return content.getvalue().to_pybytes()

    return write


def _jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


FILE_TYPES = {
    "rows.jsonl": _jsonl,
    "array.json": lambda rows: json.dumps(rows).encode(),
    "pretty.json": lambda rows: "".join(json.dumps(row, indent=2) for row in rows).encode("utf-16"),
    "rows.csv": _delimited(","),
    "semicolons.csv": _delimited(";"),
    "rows.tsv": _delimited("\t"),
    "rows.xlsx": lambda rows: workbook(Rows=_table(rows)),
    "rows.parquet": _columnar(pq.ParquetWriter),
    "file.arrow": _columnar(pa.ipc.new_file),
    "stream.arrow": _columnar(pa.ipc.new_stream),
    "rows.jsonl.gz": lambda rows: gzip.compress(_jsonl(rows), mtime=0),
    "rows.csv.gz": lambda rows: gzip.compress(_delimited(",")(rows), mtime=0),
}
