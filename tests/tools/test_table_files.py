import codecs

import pytest

from yali_numba.dispatch.table import load_table, parse_table, shipped_tables
from yali_numba.dispatch.table_writer import format_table

TABLE = """# Größen
format = 1
kernel = [
  { ranks = [1, 2], up_to = "64MiB", use = "flash" },
  { dtypes = ["bfloat16"], use = "nccl" },
]
stream = [{ lanes = 16, slot_bytes = "32KiB" }]
"""
SECTIONS = {
    "kernel": (
        {"ranks": (1, 2), "up_to": 64 << 20, "use": "flash"},
        {"dtypes": ("bfloat16",), "use": "nccl"},
    ),
    "packet": (),
    "flash": (),
    "stream": ({"lanes": 16, "slot_bytes": 32 << 10},),
}
SAVED_AS = {
    "plain": TABLE.encode(),
    "bom": codecs.BOM_UTF8 + TABLE.encode(),
    "utf-16": TABLE.encode("utf-16"),
    "code page": TABLE.encode("cp1252"),
    "crlf": TABLE.replace("\n", "\r\n").encode(),
    "no-break spaces": TABLE.replace(" ", "\xa0").encode(),
    "capitals": TABLE.upper().encode(),
    "short units": TABLE.replace("MiB", "M").replace("KiB", " kb").encode(),
    "bytes": TABLE.replace('"64MiB"', "67_108_864").encode(),
    "fractions": TABLE.replace("64MiB", "0.0625GiB").encode(),
    "quoted numbers": TABLE.replace("= 16", '= "16"').replace("= 1\n", '= "1"\n').encode(),
    "bare dtype": TABLE.replace('["bfloat16"]', '"bf16"').encode(),
    "long form": TABLE.replace(
        'stream = [{ lanes = 16, slot_bytes = "32KiB" }]', '[[stream]]\nlanes=16\nslot_bytes="32K"'
    ).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_edited_by_hand_says_the_same(form, tmp_path):
    (tmp_path / "table.toml").write_bytes(SAVED_AS[form])
    assert load_table(tmp_path / "table.toml").sections == SECTIONS


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ('"64MiB"', "64MiB", "line 4.*up_to = 64MiB.*straight quotes"),
        ('"nccl"', "\u201cnccl\u201d", "line 5.*straight quotes"),
        ("64MiB", "65.536", "kernel entry 1: up_to = '65.536': bytes are whole"),
        ("64MiB", "64,5M", "kernel entry 1: up_to.*not a size"),
        ("64MiB", "9999999T", "kernel entry 1: up_to"),
        ("up_to", 'from = "1G", up_to', "kernel entry 1: from is above up_to"),
        ("nccl", "ring", "kernel entry 2: use = 'ring'"),
        ("bfloat16", "bfloat", "kernel entry 2: dtypes"),
        ("[1, 2]", "[1, 9]", "kernel entry 1: ranks"),
        ("lanes = 16", "lanes = 1000000000", "stream entry 1: lanes.*1 to 128"),
        ("lanes = 16", "lanes = true", "stream entry 1: lanes.*whole number"),
        ("lanes", "lane", "stream entry 1: unknown key 'lane'"),
        ("32KiB", "1000", "stream entry 1: slot_bytes.*multiple of 256"),
        ("stream", "streams", "unknown section 'streams'"),
        ("format = 1", "format = 2", "format 2"),
        ("format = 1", "format = true", "format True"),
        ("format = 1", "", "no format"),
        pytest.param("# G", "#" * (2 << 20), "larger than 1 MiB", id="huge"),
    ],
)
def test_a_wrong_table_is_refused_by_file_and_entry(right, wrong, message, tmp_path):
    (tmp_path / "table.toml").write_text(TABLE.replace(right, wrong), encoding="utf-8")
    with pytest.raises(ValueError, match=rf"table\.toml.*{message}"):
        load_table(tmp_path / "table.toml")


@pytest.mark.parametrize("name", shipped_tables())
def test_a_written_table_reads_back_the_same(name):
    table = load_table(name)
    assert parse_table("copy", format_table(table.sections, ["a note"])).digest == table.digest
