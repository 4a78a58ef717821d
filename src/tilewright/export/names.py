"""The user's own names for an export, its entries and their arguments, where every wrapper's language can take them."""

import inspect
import re
from collections.abc import Callable, Container, Sequence
from typing import Any

from tilewright.gemm.epilogue.expression import Expression

_C_AND_CPP = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
    concept const const_cast consteval constexpr constinit continue contract_assert decltype default delete do double
    dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable namespace new
    noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
    return short signed sizeof static static_assert static_cast struct switch template this thread_local throw true try
    typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq
"""
_MACROS = """
    blockDim blockIdx cdecl complex errno far gridDim h_addr h_errno hyper i386 imaginary linux math_errhandling near
    noreturn pascal sched_priority small stderr stdin stdout sun threadIdx unix warpSize
"""
_JAVASCRIPT = """
    arguments await constructor debugger eval extends finally function hasOwnProperty implements import in instanceof
    interface isPrototypeOf let null package propertyIsEnumerable super toLocaleString toString undefined valueOf var
    with yield
"""
_WRAPPERS = "workspace adapter call create device fprintf kernel manifest queue status stream threads"
"""A member of every call's arguments, and then the variables of the READMEs' examples."""
_OF_PRODUCTS = ("m", "n", "k", "scalars")
_RESERVED = frozenset(f"{_C_AND_CPP} {_MACROS} {_JAVASCRIPT} {_WRAPPERS}".split())
_PLAIN = re.compile(r"[a-z][A-Za-z0-9_]{0,47}")
"""A capital would be any header's to define as a macro."""
_RESERVED_FORMS = re.compile(
    r"(operand|scalar)\d+"  # Ours.
    r"|.*(__.*|_t|_bytes)"  # The compiler's, types, and the READMEs' sizes.
    r"|(cl|cuda|hip)[A-Z_].*|(bit|sa|si|sigev|signature)_.*|st_.time"  # Families of macros in system headers.
)


def parameter_names(epilogue: Callable[..., Any] | None) -> dict[str, str]:
    """What an epilogue calls each operand, by the operand's origin. One that `*args` takes has no name."""
    if isinstance(epilogue, Expression):
        names = list(epilogue.operands)
    else:
        try:
            parameters = inspect.signature(epilogue).parameters.values() if epilogue else ()
        except (TypeError, ValueError):  # Some built-in functions have no signature.
            parameters = ()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][1:]
    return {f"operands[{at}]": name for at, name in enumerate(names)}


def is_usable(name: str, prefix: str, arrays: Container[str]) -> bool:
    """For a product's operand. `prefix` is the export's name, and `arrays` are the names that its arrays have."""
    return _is_free(name) and not (name in _OF_PRODUCTS or name in arrays or name.startswith(f"{prefix}_"))


def parameter_name(name: str, place: int, prefix: str) -> str:
    """For a written kernel's parameter. Of the lone capitals, headers define only `I`."""
    is_ours = re.fullmatch(rf"blocks|parameter\d+|{prefix}_(in|out)put", name)
    return name if re.fullmatch("[A-HJ-Z]", name) or (_is_free(name) and not is_ours) else f"parameter{place}"


def _is_free(name: str) -> bool:
    return bool(_PLAIN.fullmatch(name)) and not (name in _RESERVED or _RESERVED_FORMS.fullmatch(name))


def check_names(export: str, entries: Sequence[str]) -> None:
    """These become parts of symbols and of files' names, so nothing can stand in for them."""
    for subject, name in [("name", export), *(("entries: a name", each) for each in entries)]:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,47}", name):
            raise ValueError(
                f"{subject} must be a letter and then up to 47 letters, digits and underscores, but is {name!r}"
            )
    owners: dict[str, str] = {}
    for name in entries:
        if name in ("compile", "destroy"):
            raise ValueError(f"entries: {name!r} is a method of a bundle in JavaScript; choose another name")
        # An entry has macros that end in _M and _MIN_M, and symbols that end in _scalars and _default_scalars.
        for stem in (name.upper(), f"{name.upper()}_MIN", f"{name.upper()}_DEFAULT"):
            if (other := owners.setdefault(stem, name)) != name:
                raise ValueError(f"entries: {other!r} and {name!r} would give the same symbols in C; rename one")
