"""Lists of shapes, as spreadsheets and people write them."""

import pytest
from commands import assert_refused

from tilewright.bench.cases import Row
from tilewright.bench.shape_files import read_shapes

PLAIN = "name,m,n,k,batch,trans_a,trans_b\ncafé,1,4224,128,1,0,1\nb,700,35,2560,2,1,0\n"
ROWS = [Row("café", (1, 4224, 128), 1, ("nt",), True), Row("b", (700, 35, 2560), 2, ("tn",), True)]


@pytest.fixture
def read(tmp_path):
    def read(content):
        (path := tmp_path / "shapes.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_shapes(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        *(PLAIN.replace(",", separator) for separator in (",", ";", "\t", "|", ":", "   ", " , ")),
        *(PLAIN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        ("\ufeff" + PLAIN).encode("utf-16-be"),
        PLAIN.replace("4224", "4\xa0224").replace("2560", "2\u2019560").encode("cp1252"),
        "# \u3001\n".encode("shift_jis") + PLAIN.encode("cp1252"),  # With a byte that Windows-1252 lacks.
        *(PLAIN.replace("\n", ending) for ending in ("\r\n", "\r", ",,\n", "\n\n,,,,,,\n")),
        *(title + PLAIN for title in ("sep=,\n", "Shapes; m, n and k\n\n", "Run 7,,2024,,,,\n", "# a, b\n")),
        PLAIN.replace("\nb,", "\n# the second\nname,m,n,k,batch,trans_a,trans_b\nb,"),
        '"Trans B";K;Notes;"N (columns)";NAME;transA;M;Batch size\nWAHR;128,0;"a;\nb";4 224;café;FALSE;1.0;\n'
        "n;2.560,00;;35;b;T;7E+02;2\n",
    ],
)
def test_every_spelling_gives_the_same_rows(read, content):
    assert read(content) == ROWS


@pytest.mark.parametrize("content", ["m,n,k\n3,1000000,5", "My shapes\n3 1000000 5\n", "k;m;n\n5;3;1.000.000\n"])
def test_only_the_sizes_are_needed(read, content):
    assert read(content) == [Row("", (3, 1000000, 5), 1, ("nn",), False)]


@pytest.mark.parametrize("letters", ["((", "[(", "\u0301\u0316"], ids=["parentheses", "brackets", "accents"])
def test_a_title_of_100_000_letters_is_skipped(read, letters):
    assert read(f"{letters * 50_000},Run,7\n{PLAIN}") == ROWS


def test_a_file_over_1_mib_is_refused(read):
    full = PLAIN.encode().ljust(1 << 20, b"\n")
    assert read(full) == ROWS
    with pytest.raises(ValueError, match=r"shapes\.csv exceeds the 1 MiB limit"):
        read(full + b"\n")


def test_a_name_stays_text(read):
    (row,) = read('name,m,n,k\n"#1 \x1b]0;[red]=A1\r\n\u202etwo",1,2,3\n')
    assert row.name == "#1 ]0;[red]=A1 two"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m,n,k,M\n1,2,3,4", "line 1: columns 1 and 4 are both m"),
        ('Title\n\nm,n,k\n1,2,3\n"1,024",2,3', "line 5: m is '1,024', which could be 1024 or a decimal"),
        ("m;n;k\n1;2;1.000", "line 2: k is '1.000'"),
        ("m,n,k\n1,024,2,3", "line 2: there are 4 values for 3 columns"),
        ("m,n,k\n1,2,1.05E+06", "line 2: k is '1.05E+06', which may have been rounded"),
        ("m,n,k\n1,2.5,3", "line 2: n should be a whole number above 0, but is '2.5'"),
        ("m,n,k\n1,2", "line 2: k should be a whole number above 0, but is empty"),
        ("m,n,k,batch\n1,2,3,0", "line 2: batch should be"),
        ("m,n,k\n-1,2,3", "line 2: m should be"),
        ("m,n,k,trans_b\n1,2,3,2", "line 2: trans_b should be 0 or 1"),
        ("name,m,n,k\na,1,2,3\nb,1,2,3\nTotal,2,4,6", "line 4: 'Total' looks like a sum"),
        ("1,2,3,4\n5,6,7,8", "line 1: expected a header"),
        ("1,2,3\n5,6,7,8", "line 2: there are 4 values for 3 columns"),
        ("Title\nm,depth,n\n1,2,3", "line 2: expected a header with the columns m, n and k, but found no k"),
        ("1,2,3\nm,n,k\n4,5,6", "line 1: these numbers come before the header"),
        ("m,n,k\n", "line 1: no shapes"),
        ("", "line 1: expected a header"),
        (b"PK\x03\x04\x14\x00", "save it as CSV"),
        (bytes(range(256)), "expected a header"),
    ],
)
def test_what_could_be_misread_is_refused(read, content, message):
    with pytest.raises(ValueError, match=r"shapes\.csv") as refusal:
        read(content)
    assert message in str(refusal.value) and str(refusal.value).isprintable()


def test_an_empty_file_gets_one_complaint(run, tmp_path, caplog):
    (tmp_path / "empty.csv").touch()
    assert_refused(run("check --device cpu --shapes empty.csv"), "expected a header")
    assert not caplog.records
