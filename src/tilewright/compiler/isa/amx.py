"""Intel's AMX: eight tile registers of 16 rows by 64 bytes, and products of whole tiles.

The registers are named by number, so LLVM neither allocates nor spills them. Every instruction also takes `registers`,
8 KiB of scratch in which the plain spellings keep them.
"""

from functools import cache

from tilewright.compiler.ir.nodes import Instruction
from tilewright.compiler.ir.types import BF16, I8, U8, DType
from tilewright.compiler.isa.common import define
from tilewright.compiler.isa.cpu import PLAIN_LLVM, plain_dot

TILE_ROWS = TILE_WORDS = 16
TILE_SIZE = TILE_ROWS * TILE_WORDS
"""In 32-bit words."""
TILES = 8
_ROW = f"<{TILE_WORDS} x i32>"
_CONFIG = [1, *[0] * 15, *[4 * TILE_WORDS, 0] * TILES, *[0] * 16, *[TILE_ROWS] * TILES, *[0] * 8]
"""Palette 1; then each tile's bytes in a row, in 16 bits; then each tile's rows."""

LDTILECFG = define(
    "ldtilecfg(shared registers)",
    "Gives every tile its full size. Other code on this thread may have changed that.",
    {
        "llvm": f"store <64 x i8> <{', '.join(f'i8 {byte}' for byte in _CONFIG)}>, ptr $registers\n"
        "call void @llvm.x86.ldtilecfg(ptr $registers)",
        PLAIN_LLVM: "",
    },
)
TILERELEASE = define(
    "tilerelease()",
    "Spares the operating system saving the tiles, and lets the core sleep.",
    {"llvm": "call void @llvm.x86.tilerelease()", PLAIN_LLVM: ""},
)


@cache
def tilezero(tile: int) -> Instruction:
    plain = _repeated(TILE_ROWS, f"{_row('$to', tile, '$i')}\nstore {_ROW} zeroinitializer, ptr $to")
    spellings = {"llvm": f"call void @llvm.x86.tilezero(i8 {tile})", PLAIN_LLVM: plain}
    return define(f"tilezero_{tile}(shared registers)", "Fills a tile with zeros.", spellings)


@cache
def tileloadd(tile: int, space: str, streaming: bool = False) -> Instruction:
    """`streaming` is the T1 hint: the lines will not be wanted again soon, and should not displace others from L1."""
    name = "tileloaddt1" if streaming else "tileloadd"
    return _move(name, tile, space, "Loads a tile from rows that are `stride` bytes apart.", "$memory", "$own")


@cache
def tilestored(tile: int) -> Instruction:
    return _move(
        "tilestored", tile, "shared", "Stores a tile as rows that are `stride` bytes apart.", "$own", "$memory"
    )


def _move(name: str, tile: int, space: str, summary: str, source: str, target: str) -> Instruction:
    plain = (
        f"{_row('$own', tile, '$i')}\n$offset = mul i64 $i, $stride\n"
        "$memory = getelementptr i8, ptr $first, i64 $offset\n"
        f"$row = load {_ROW}, ptr {source}, align 1\nstore {_ROW} $row, ptr {target}, align 1"
    )
    own = f"call void @llvm.x86.{name}64(i8 {tile}, ptr $first, i64 $stride)"
    signature = f"{name}_{tile}(shared registers, {space} first, i64 stride)"
    return define(signature, summary, {"llvm": own, PLAIN_LLVM: _repeated(TILE_ROWS, plain)})


@cache
def tdp(acc: int, x: int, y: int, types: tuple[DType, DType]) -> Instruction:
    """Tile `x` has a row of words along K for each row of `acc`. Tile `y` has a row for each word of K: VNNI order."""
    name = "tdpbf16ps" if types[0] is BF16 else f"tdpb{''.join({I8: 's', U8: 'u'}[each] for each in types)}d"
    sums = f"<{TILE_WORDS} x {'float' if types[0] is BF16 else 'i32'}>"
    plain = (
        f"$m = udiv i64 $i, {TILE_WORDS}\n$k = urem i64 $i, {TILE_WORDS}\n"
        f"{_row('$acc_at', acc, '$m')}\n{_row('$x_row', x, '$m')}\n{_row('$y_at', y, '$k')}\n"
        "$x_at = getelementptr i32, ptr $x_row, i64 $k\n$word = load <1 x i32>, ptr $x_at\n"
        f"$x = shufflevector <1 x i32> $word, <1 x i32> poison, {_ROW} zeroinitializer\n"
        f"$y = load {_ROW}, ptr $y_at\n$acc = load {sums}, ptr $acc_at\n"
        f"{plain_dot(TILE_WORDS, *types)}\nstore {sums} $sum, ptr $acc_at"
    )
    own = f"call void @llvm.x86.{name}(i8 {acc}, i8 {x}, i8 {y})"
    summary = f"Adds the product of a tile of {types[0]} and a tile of {types[1]} to a third."
    return define(f"{name}_{acc}(shared registers)", summary, {"llvm": own, PLAIN_LLVM: _repeated(TILE_SIZE, plain)})


def _row(name: str, tile: int, row: str) -> str:
    return f"{name} = getelementptr [{TILE_ROWS} x {_ROW}], ptr $registers, i64 {tile}, i64 {row}"


def _repeated(count: int, body: str) -> str:
    """A loop in which `$i` counts. It is not worth the time that unrolling would take."""
    return (
        f"br label $before\n$before:\nbr label $again\n$again:\n$i = phi i64 [0, $before], [$next, $again]\n{body}\n"
        f"$next = add i64 $i, 1\n$more = icmp ult i64 $next, {count}\nbr i1 $more, label $again, label $done\n$done:"
    )
