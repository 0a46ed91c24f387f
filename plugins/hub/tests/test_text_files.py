"""A text or table file, in each ordinary way that it is saved, gives the same samples or names the cause."""

import csv
import io
import json

import pytest

import etx
from etx_plugin_hub.readers import text

TEXTS = ["Café au lait, please; no sugar.", 'She said "hello" twice.', "A third one | with a bar", "42 is a number"]


def table(separator=",", header=("id", "text", "label"), **format_):
    out = io.StringIO()
    rows = [(index, line, "good") for index, line in enumerate(TEXTS)]
    csv.writer(out, delimiter=separator, lineterminator="\n", **format_).writerows([header, *rows])
    return out.getvalue()


CLEAN = {
    "a.txt": "\n".join(TEXTS) + "\n",
    "a.csv": table(),
    "a.tsv": table("\t"),
    "a.jsonl": "".join(json.dumps({"id": 1, "text": line}, ensure_ascii=False) + "\n" for line in TEXTS),
}
SAVED = {
    "plain": str.encode,
    "BOM": lambda content: content.encode("utf-8-sig"),
    "UTF-16": lambda content: content.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no BOM": lambda content: content.encode("utf-16-be"),
    "CRLF": lambda content: content.replace("\n", "\r\n").encode(),
    "CR": lambda content: content.replace("\n", "\r").encode(),
    "blank rows": lambda content: ("\n" + content.replace("\n", "\n \n")).encode(),
    "no last newline": lambda content: content.rstrip().encode(),
    "decomposed accents": lambda content: content.replace("é", "e\u0301").encode(),
}
TABLES = {
    "semicolons": table(";"),
    "tabs": table("\t"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "a title": "Customer reviews, 2024\nExported by the shop\n\n" + table(),
    "a padded title": "Customer reviews;;\n;;\n" + table(";") + ";;\n",
    "a title that is a column's name": "Text\n" + table(),
    "sep=": "sep=;\n" + table(";"),
    "sep= with a rare separator": "sep=^\n" + table("^"),
    "another case": table(header=("ID", " Text ", "Label")),
    "another name": table(header=("id", "what they wrote", "label")),
    "another name, a title and semicolons": "Reviews of 2024\n" + table(";", header=("id", "remark", "label")),
    "a repeated header": table().replace("\n2,", "\nid,text,label\n2,"),
    "an empty last column": table().replace("\n", ",\n"),
    "one column, unquoted": "text\n" + CLEAN["a.txt"],
    "one column, no header": CLEAN["a.txt"],
    "unquoted tabs": "id\ttext\n" + "".join(f"1\t{line}\n" for line in TEXTS),
}


def read(tmp_path, name, content, **arguments):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [" / ".join(item) for item in text.read(tmp_path / name, **arguments)]


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("way", SAVED)
def test_encodings_and_line_ends(tmp_path, name, way):
    assert read(tmp_path, name, SAVED[way](CLEAN[name])) == TEXTS


@pytest.mark.parametrize("way", TABLES)
def test_tables(tmp_path, way):
    assert read(tmp_path, "A.CSV", TABLES[way]) == TEXTS


def test_a_text_over_two_lines_and_one_that_starts_with_a_quotation(tmp_path):
    assert read(tmp_path, "a.csv", 'text,n\n"one\ntwo",1\n') == ["one\ntwo"]
    assert read(tmp_path, "a.tsv", 'text\tn\n"Go" he said\t1\n') == ['"Go" he said']


def test_commas_in_a_title_or_in_the_only_column_are_text(tmp_path):
    assert read(tmp_path, "a.csv", "text\nWell, then\nYes, sir\nNo, never\n") == ["Well, then", "Yes, sir", "No, never"]
    assert read(tmp_path, "a.csv", "Reviews, 2024\n\ntext;label\nHard, but good;1\n") == ["Hard, but good"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "lines", [["“Go” he said", "and left"], ["plain words"] * 500 + ["Привет"], ["a" + "é" * 3000]]
)
def test_what_is_not_ascii_may_come_first_or_late(tmp_path, lines, encoding):
    assert read(tmp_path, "a.txt", "\n".join(lines).encode(encoding)) == lines


TWO = "question,context\nWho is it?,It is the postman\n"


def test_columns_can_be_chosen_and_paired(tmp_path):
    assert read(tmp_path, "a.csv", TWO, columns=["Context"]) == ["It is the postman"]
    assert read(tmp_path, "a.csv", TWO, pairs=True) == ["Who is it? / It is the postman"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", TWO, r"(?s)ambiguous: it could be question or context.*-M text_column=NAME"),
        ("a.csv", table().partition("\n")[2], "no header row"),
        ("a.csv", "id,text\n1,Well, then\n", "Line 2 .* 3 fields"),
        ("a.csv", 'id,text\n1,"Well\n2,then\n', "not valid"),
        ("a.csv", table().encode("cp1252"), "not UTF-8 or UTF-16 text, at line 2"),
        pytest.param("a.csv", "id,text\n1," + "long " * 30_000, "Line 2 .* larger than", id="a huge cell"),
        ("a.csv", b"PK\x03\x04....", "spreadsheet"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "Line 2 .* not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"txt": "b"}\n', "Line 2 .* no text under text"),
    ],
)
def test_what_cannot_be_read_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(etx.UsageError, match=message):
        read(tmp_path, name, content)
