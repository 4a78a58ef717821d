"""Checks that a kernel is well formed: types, scopes, mutability and instructions' arguments."""

from typing import NoReturn

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.ops import type_mismatch
from tilewright.compiler.ir.types import BOOL, Type
from tilewright.errors import KernelError


def verify(kernel: ir.Kernel) -> set[str]:
    """Gives the names that the kernel's effects depend on, with an @ before those of launch values.

    A KernelError names the Python line that is wrong.
    """
    verifier = _Verifier(kernel)
    verifier.block(kernel.body)
    live = verifier.used
    for constant, used in reversed(verifier.used_by.items()):
        if constant in live:
            live |= used
    return live


class _Verifier:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        declared = kernel.parameters + kernel.shared + kernel.register_arrays
        self.visible: dict[str, ir.Parameter] = {each.name: each for each in declared}
        self.used: set[str] = set()
        self.used_by: dict[str, set[str]] = {}
        """The names in each constant's value. They count as used only if the constant is."""
        self.line = ir.NO_LINE
        self.inside_role = False

    def require(self, condition: bool, message: str, *details: object) -> None:
        if not condition:
            self.fail(message.format(*details))

    def fail(self, message: str) -> NoReturn:
        raise KernelError(f"{self.line}: in kernel {self.kernel.name}: {message}")

    def block(self, block: ir.Block, *declared: ir.Var) -> None:
        outer = dict(self.visible)
        for var in declared:
            self.declare(var)
        for statement in block:
            self.line = statement.line
            self.statement(statement)
        self.visible = outer

    def statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Call(instruction, args):
                self.call(instruction, args)
            case ir.Let(var, None):
                self.require(var.mutable, "the constant {} has no value", var.name)
                self.declare(var)
            case ir.Let(var, value) if value is not None:
                outer = self.used
                if not var.mutable:
                    self.used = self.used_by[var.name] = set()
                self.expect(value, var.type)
                self.used = outer
                self.declare(var)
            case ir.Assign(var, value):
                self.require(var.mutable, "{} is a constant, and cannot be assigned", var.name)
                self.expect(value, self.type_of(var))
            case ir.Load(var, source, mask):
                self.access(source, var.type, mask)
                self.declare(var)
            case ir.Store(target, value, mask):
                self.require(target.buffer.writable, "{} is read-only", target.buffer.name)
                self.access(target, self.type_of(value), mask)
            case ir.For(var, start, stop, step, _, body):
                self.require(var.type.dtype.is_integer, "a loop cannot count in {}", var.type)
                for bound in (start, stop, step):
                    self.expect(bound, Type(var.type.dtype))
                self.block(body, var)
            case ir.If(condition, then, otherwise):
                self.expect(condition, Type(BOOL))
                self.block(then)
                self.block(otherwise)
            case ir.Barrier():
                self.require(not self.inside_role, "a block-wide barrier inside a role would deadlock")
            case ir.Roles(warpgroup, roles):
                self.type_of(warpgroup)
                threads = ir.WARPGROUP_THREADS * sum(role.warpgroups for role in roles)
                self.require(threads == self.kernel.threads, "the roles cover {} threads, not the block", threads)
                self.inside_role = True
                for role in roles:
                    self.block(role.body)
                self.inside_role = False

    def declare(self, var: ir.Var) -> None:
        self.require(var.name not in self.visible, "{} is declared twice", var.name)
        self.visible[var.name] = var

    def in_scope(self, named: ir.Parameter) -> None:
        if self.visible.get(named.name) is not named:
            self.fail(f"{named.name} is used outside its scope")
        self.used.add(named.name)

    def type_of(self, expr: ir.Expr) -> Type:
        if type(expr) is ir.Op:  # No `match`, which is slower: this runs for every node.
            if mismatch := type_mismatch(expr.name, expr.type, *map(self.type_of, expr.args)):
                self.fail(mismatch)
            if not expr.args:
                self.used.add(f"@{expr.name}")
        elif type(expr) is ir.Var:
            self.in_scope(expr)
        elif type(expr) is ir.Pick:
            types, lanes = [self.type_of(source) for source in expr.sources], expr.lanes
            available = sum(each.lanes for each in types)
            fits = len(lanes) == expr.type.lanes and min(lanes) >= 0 and max(lanes) < available
            fits = fits and all(each.dtype is expr.type.dtype for each in types)
            self.require(fits, "lanes {} of {} do not make {}", lanes, types, expr.type)
        return expr.type

    def expect(self, expr: ir.Expr, wanted: Type) -> None:
        self.require(self.type_of(expr) == wanted, "expected {}, found {}", wanted, expr.type)

    def element(self, element: ir.Element) -> None:
        self.in_scope(element.buffer)
        index = self.type_of(element.flat)
        self.require((element.row is None) == (not element.buffer.pitch), "only a table has rows, and it needs them")
        self.require(index.dtype.is_integer and index.lanes == 1, "an index cannot be {}", index)

    def access(self, element: ir.Element, moved: Type, mask: ir.Expr | None) -> None:
        self.element(element)
        buffer = element.buffer
        self.require(buffer.dtype is moved.dtype, "{} holds {}, not {}", buffer.name, buffer.dtype, moved)
        self.require(buffer.space != "registers" or moved.lanes == 1, "{} takes no vectors", buffer.name)
        if mask is not None:
            fits = self.type_of(mask) in (Type(BOOL), Type(BOOL, moved.lanes))
            self.require(fits, "{} cannot mask {}", mask.type, moved)

    def call(self, instruction: ir.Instruction, args: tuple[ir.Argument, ...]) -> None:
        name, formals = instruction.name, instruction.formals
        self.require(len(args) == len(formals), "{} takes {} arguments, not {}", name, len(formals), len(args))
        for formal, arg in zip(formals, args, strict=True):
            if isinstance(arg, ir.Element):
                self.element(arg)
                fits = arg.buffer.space == formal.kind
            elif isinstance(arg, ir.TensorMap):
                self.in_scope(arg)
                fits = formal.kind == "tensor_map"
            else:
                writable = isinstance(arg, ir.Var) and arg.mutable
                fits = self.type_of(arg) == formal.kind and (formal.mode == "in" or writable)
            self.require(fits, "{}: {} must be {} {}", name, formal.name, formal.mode, formal.kind)
