"""A text or table file, in each ordinary way that it is saved, gives the same samples or names the cause."""

import csv
import io
import json
import tracemalloc

import pytest

import etx
from etx_plugin_hub import limits
from etx_plugin_hub.readers import text
from etx_plugin_hub.readers.columns import Takes, Wanted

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
    "one column, quoted, no header": "".join('"' + line.replace('"', '""') + '"\n' for line in TEXTS),
    "a title with a column's name and a comma": "Review, 2024, shop\n" + table(";"),
    "unquoted tabs": "id\ttext\n" + "".join(f"1\t{line}\n" for line in TEXTS),
}


def read(tmp_path, name, content, context=None, **wanted):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [" / ".join(item) for item in text.read(tmp_path / name, name, context or etx.Context(), Wanted(**wanted))]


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


@pytest.mark.parametrize("name", ["a.tsv", "a.csv"])
@pytest.mark.parametrize("separator", "\t|")
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(
    ("texts", "is_ambiguous"),
    [
        (['"It was fine', "and cheap", 'a screen of 15"', "the end"], True),
        (['"It was fine', "and cheap"], False),
        (['"One, two', '"Three, four', 'He said "go"; she went', '"', "the end"], False),
        (['"Open', *["plain words, here"] * 300, 'closed"'], True),
    ],
)
def test_a_stray_quotation_mark_is_text_or_names_its_line(tmp_path, name, separator, place, texts, is_ambiguous):
    def line(text, number, label):
        cells = [number, label]
        return separator.join([*cells[:place], text, *cells[place:]]) + "\n"

    content = line("text", "id", "label") + "".join(line(text, str(n), "good") for n, text in enumerate(texts))
    if is_ambiguous:
        with pytest.raises(etx.UsageError, match="mark on line 2 .* may be text"):
            read(tmp_path, name, content)
    else:
        assert read(tmp_path, name, content) == texts


def test_unpaired_marks_in_two_cells_of_a_row(tmp_path):
    content = 'premise\thypothesis\tlabel\n"It rains\tIt is wet"\t1\n'
    with pytest.raises(etx.UsageError, match="mark on line 2 .* may be text"):
        read(tmp_path, "a.tsv", content, takes=Takes.TEXT_OR_PAIR)


@pytest.mark.parametrize("header", [("id", "text"), ("text", "id")])
@pytest.mark.parametrize("cell", ["one\ntwo", 'one\n"Go" he said', "a\tb", '"Open'])
def test_a_tsv_that_was_written_with_quotes(tmp_path, header, cell):
    rows = [[{"id": 1, "text": text}[name] for name in header] for text in (cell, "the end")]
    assert read(tmp_path, "a.tsv", written("a.tsv", header, rows)) == [cell, "the end"]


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
    assert read(tmp_path, "a.csv", TWO, names=["Context"]) == ["It is the postman"]
    assert read(tmp_path, "a.csv", TWO, takes=Takes.QUESTION_AND_CONTEXT) == ["Who is it? / It is the postman"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", TWO, r"(?s)ambiguous: it could be question or context.*-M text_column=NAME"),
        ("a.csv", table().partition("\n")[2], "no header row"),
        ("a.csv", CLEAN["a.txt"], "(?s)no header row.*name the file .txt"),
        ("a.csv", "Well, then\nIt rains\nIt is wet\nYes, sir\n", "name the file .txt"),
        ("a.tsv", 'id\ttext\n1\t"def f():\n\treturn 1"\n', "mark on line 2 .* ends on line 3"),
        pytest.param("a.csv", 'remark,id\n"' + "a\tb c\n" * 300 + '",1\n', "-M text_column=NAME", id="lines with tabs"),
        ("a.csv", "sep=,\ntext\nWell, then we go\nYes, at once\n", "Line 3 .* 2 fields"),
        ("a.csv", "id,text\n1,Well, then\n", "Line 2 .* 3 fields"),
        ("a.csv", 'id,text\n1,"Well\n2,then\n', "not valid"),
        ("a.tsv", 'text\n"Well\nthen"\n', "(?s)mark on line 2 .* ends on line 3.*Name it .txt"),
        ("a.tsv", 'id\ttext\tn\n1\t"Well\t1\n2\tso\n3\tthen"\t1\n', "mark on line 2 .* ends on line 4"),
        ("a.csv", table().encode("cp1252"), "not UTF-8 or UTF-16 text, at line 2"),
        ("a.csv", b"PK\x03\x04....", "spreadsheet"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "Line 2 .* not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"txt": "b"}\n', "Line 2 .* no text under text"),
    ],
)
def test_what_cannot_be_read_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(etx.UsageError, match=message):
        read(tmp_path, name, content)


def written(name, header, rows, separator=None):
    if name.endswith(".jsonl"):
        return "".join(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows)
    out = io.StringIO()
    separator = separator or ("\t" if name.endswith(".tsv") else ",")
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows([header, *rows])
    return out.getvalue()


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl"])
@pytest.mark.parametrize(
    ("takes", "first", "second"),
    [
        (Takes.USUALLY_PAIR, "query", "passage"),
        (Takes.USUALLY_PAIR, "query", "text"),
        (Takes.USUALLY_PAIR, "Question", "Answer"),
        (Takes.TEXT_OR_PAIR, "query", "passage"),
        (Takes.TEXT_OR_PAIR, "Sentence 1", "sentence_2"),
        (Takes.TEXT_OR_PAIR, "premise", "hypothesis"),
        (Takes.TEXT_OR_PAIR, "question", "context"),
        (Takes.TEXT_OR_PAIR, "text", "text_pair"),
        (Takes.QUESTION_AND_CONTEXT, "query", "passage"),
    ],
)
def test_a_pair_is_read_in_its_own_order_and_noted(tmp_path, name, takes, first, second):
    context, rows = etx.Context(), [(1, line, "Who is it?") for line in TEXTS]
    found = read(tmp_path, name, written(name, ("id", second, first), rows), context, takes=takes)
    assert found == [f"Who is it? / {line}" for line in TEXTS]
    assert context.notes == [f"Pairs of texts were read from the columns {first} and {second}."]


def test_a_pair_under_a_title(tmp_path):
    content = "Entailment, 2024\n\npremise;hypothesis\nIt rains, hard;It is wet\n"
    assert read(tmp_path, "a.csv", content, takes=Takes.TEXT_OR_PAIR) == ["It rains, hard / It is wet"]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize(
    ("takes", "row", "column"),
    [
        (Takes.TEXT, {"query": "the one", "passage": "another text"}, "query"),
        (Takes.TEXT_OR_PAIR, {"query": "NO_QUERY", "text": "the one"}, "text"),
        (Takes.TEXT_OR_PAIR, {"query": "the one", "response": "another text"}, "query"),
        (Takes.TEXT_OR_PAIR, {"text": "the one", "question": "who is", "context": "it is"}, "text"),
        (Takes.USUALLY_PAIR, {"query": "the one", "document": 17}, "query"),
        (Takes.USUALLY_PAIR, {"remark": "the one", "label": "positive"}, "remark"),
    ],
)
def test_one_text_is_not_taken_for_a_pair(tmp_path, name, takes, row, column):
    context = etx.Context()
    assert read(tmp_path, name, written(name, list(row), [list(row.values())]), context, takes=takes) == ["the one"]
    assert (context.notes, context.warnings) == ([f"Texts were read from the column {column}."], [])


def test_a_first_line_with_half_a_pair(tmp_path):
    with pytest.raises(etx.UsageError, match="Line 2 .* the pair query and passage"):
        read(tmp_path, "a.jsonl", '{"query": "a"}\n{"query": "b", "passage": "c"}\n', takes=Takes.USUALLY_PAIR)


def test_a_reranker_leaves_out_no_prose_unasked(tmp_path):
    content = "query,hit\nwho is it,the postman\n"
    with pytest.raises(etx.UsageError, match="-M text_column=query,hit"):
        read(tmp_path, "a.csv", content, takes=Takes.USUALLY_PAIR)
    assert read(tmp_path, "a.csv", content, takes=Takes.USUALLY_PAIR, names=["query"]) == ["who is it"]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("column", ["text", "remark"])
@pytest.mark.parametrize("piece", ["long word ", "a; b ", 'He said, "go; now".\nYes, sir\n', "a\tb c", "x"], ids=repr)
def test_a_long_cell(tmp_path, separator, column, piece):
    texts, before = [(piece * (200_000 // len(piece))).strip(), *TEXTS], csv.field_size_limit()
    content = written("a.csv", (column, "id"), [(line, 1) for line in texts], separator)
    if column == "remark" and "\n" in piece and separator != ",":  # Only the long text's own lines are sniffed.
        with pytest.raises(etx.UsageError, match="If the separator is not ',', name it"):
            read(tmp_path, "a.csv", content)
        content = f"sep={separator}\n{content}"
    is_same = read(tmp_path, "a.csv", content) == texts  # A diff of these would take minutes.
    assert is_same
    assert csv.field_size_limit() == before


def test_the_header_outweighs_the_punctuation_of_a_long_text(tmp_path):
    long = "a; b " * 5000 + "c"
    assert read(tmp_path, "a.csv", f"text,id\n{long},1\none two,2\n") == [long, "one two"]


@pytest.mark.parametrize("name", CLEAN)
def test_a_line_of_a_gigabyte_is_refused_unread(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.write(b"word " * 1000)
        file.truncate(1 << 30)
    tracemalloc.start()
    try:
        with pytest.raises(etx.UsageError, match="Line 1 .* more than 10,000,000 characters") as caught:
            list(text.read(tmp_path / name, name, etx.Context(), Wanted()))
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
    assert caught.value.code == "over-limit"


def test_a_line_at_the_limit_is_read_and_a_longer_row_is_not(tmp_path):
    assert len(read(tmp_path, "a.txt", "a" * limits.MAX_LINE_CHARACTERS + "\nb\n")) == 2
    with pytest.raises(etx.UsageError, match="row from line 3 .* more than 10,000,000 characters") as caught:
        read(tmp_path, "a.csv", 'id,text\n1,one two\n2,"' + ("word " * 200 + "\n") * 10_001)
    assert caught.value.code == "over-limit"


def test_nesting(tmp_path):
    def nested(depth):
        return '{"text": "\\"' + "[" * 200 + '", "more": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}\n"

    assert read(tmp_path, "a.jsonl", nested(100)) == ['"' + "[" * 200]
    for depth in (101, 1_000_000):
        with pytest.raises(etx.UsageError, match="Line 2 .* more than 100 levels") as caught:
            read(tmp_path, "a.jsonl", nested(2) + nested(depth))
        assert caught.value.code == "over-limit"
