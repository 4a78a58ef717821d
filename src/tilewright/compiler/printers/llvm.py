"""LLVM IR for CPUs, where a block is one thread and its shared memory is that thread's scratch.

The entry point is `void name(arguments, scratch, block, blocks)`. `arguments` holds each parameter
in the low bytes of a 64-bit word.
"""

import re
import struct
from collections.abc import Sequence

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import BOOL, F16, F32, F64, I64, DType, Type
from tilewright.compiler.printers.header import header
from tilewright.errors import KernelError

_KINDS = {"int": 0, "uint": 1, "bool": 1, "float": 2}
# name: the opcode for (signed, unsigned, float)
_BINARY = {
    **{name: (name, name, f"f{name}") for name in ("add", "sub", "mul")},
    **{name: (f"s{name}", f"u{name}", f"f{name}") for name in ("div", "rem")},
    **{name: (name, name, "") for name in ("and", "or", "xor", "shl")},
    **{name: (f"icmp s{name}", f"icmp u{name}", f"fcmp o{name}") for name in ("lt", "le", "gt", "ge")},
    "shr": ("ashr", "lshr", ""),
    "eq": ("icmp eq", "icmp eq", "fcmp oeq"),
    "ne": ("icmp ne", "icmp ne", "fcmp une"),
}
_INTRINSICS = {
    **{name: (f"s{name}", f"u{name}", f"{name}num") for name in ("min", "max")},
    **{name: ("", "", name) for name in ("fma", "sqrt", "floor")},
    "abs": ("", "", "fabs"),
    "round": ("", "", "rint"),
}
_LAUNCH_VALUES = {"thread_id": "0", "block_x": "%.block", "blocks_x": "%.blocks", "block_z": "0"}
_CALL = re.compile(r"call ([^(]+)\((.*)\)")
_ARGUMENT_TYPE = re.compile(r"(?:^|, )(<[^>]+>|\w+)")


def print_llvm(kernel: ir.Kernel, variants: tuple[str, ...] = ()) -> str:
    """`variants` are the spellings to prefer, where an instruction has them."""
    return _LlvmPrinter(variants).source(kernel)


def _element(dtype: DType) -> str:
    return {BOOL: "i1", F32: "float", F64: "double"}.get(dtype) or f"i{dtype.bits}"


def _vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _type(type_: Type) -> str:
    return _vector(_element(type_.dtype), type_.lanes)


def _suffix(type_: Type) -> str:
    scalar = f"{'f' if type_.dtype in (F32, F64) else 'i'}{type_.dtype.bits}"
    return scalar if type_.lanes == 1 else f"v{type_.lanes}{scalar}"


def _constant(const: ir.Const) -> str:
    dtype, value = const.type.dtype, const.value
    if dtype in (F32, F64):
        text = "0x" + struct.pack(">d", float(dtype.numpy.type(value))).hex().upper()
    else:
        text = str(dtype.bits_of(value) if dtype.is_float else int(value))
    return text if const.type.lanes == 1 else f"splat ({_element(dtype)} {text})"


class _LlvmPrinter:
    def __init__(self, variants: tuple[str, ...]) -> None:
        self._variants = (*variants, "llvm")
        self._lines: list[str] = []
        self._allocations: list[str] = []
        self._declarations = dict[str, None]()
        self._metadata: list[str] = []
        self._values: dict[str, str] = {}
        self._count = 0

    def source(self, kernel: ir.Kernel) -> str:
        for position, parameter in enumerate(kernel.parameters):
            word = self._emit(f"getelementptr i64, ptr %.arguments, i64 {position}")
            kind = _type(parameter.type) if isinstance(parameter, ir.Var) else "ptr"
            self._values[parameter.name] = self._emit(f"load {kind}, ptr {word}", parameter.name)
        for buffer in kernel.shared:
            start = f"getelementptr i8, ptr %.scratch, i64 {buffer.byte_offset}"
            self._values[buffer.name] = self._emit(start, buffer.name)
        for array in kernel.register_arrays:
            self._values[array.name] = self._emit(f"alloca {_element(array.dtype)}, i32 {array.length}", array.name)
        self._block(kernel.body)
        launch = (
            f"Call it once for each block, with {kernel.shared_bytes} bytes of scratch aligned to 64. The "
            f"arguments are 64-bit words: {', '.join(each.name for each in kernel.parameters)}."
        )
        if kernel.axes > 1:
            launch += " A block's number is x + blocks_x * (y + blocks_y * z)."
        parameters = "ptr noalias %.arguments, ptr noalias align 64 %.scratch, i32 %.block, i32 %.blocks"
        body = "\n".join([*self._allocations, *self._lines, "  ret void"])
        definition = f"\ndefine void @{kernel.name}({parameters}) #0 {{\n{body}\n}}\n"
        attributes = 'attributes #0 = { nounwind "no-builtins" "min-legal-vector-width"="512" }'
        parts = [header(kernel, launch, ";"), definition, *self._declarations, attributes, *self._metadata]
        return "\n".join(parts) + "\n"

    def _emit(self, instruction: str, name: str | None = None) -> str:
        self._count += 1
        register = f"%{name or f'.{self._count}'}"
        self._lines.append(f"  {register} = {instruction}")
        return register

    def _do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def _declared(self, text: str) -> str:
        """Gives `text` back, having declared each function that it calls."""
        for callee, args in _CALL.findall(text):
            self._declarations[f"declare {callee}({', '.join(_ARGUMENT_TYPE.findall(args))})"] = None
        return text

    # ---- Statements

    def _block(self, block: ir.Block) -> None:
        for statement in block:
            match statement:
                case ir.Comment(text):
                    self._lines.append(f"\n  ; {text}")
                case ir.Let(var, value) | ir.Assign(var, value) if var.mutable:
                    if isinstance(statement, ir.Let):
                        self._allocations.append(f"  %{var.name} = alloca {_type(var.type)}")
                    if value is not None:
                        self._do(f"store {self._typed(value)}, ptr %{var.name}")
                case ir.Let(var, value) if value is not None:
                    self._values[var.name] = self._value(value, var.name)
                case ir.Load(var):
                    self._values[var.name] = self._load(statement)
                case ir.Store():
                    self._store(statement)
                case ir.For():
                    self._loop(statement)
                case ir.If():
                    self._branch(statement)
                case ir.Call(instruction, args) if "llvm" in instruction.spellings:
                    self._call(instruction, args)
                case ir.Barrier():
                    pass  # A block of one thread has nothing to wait for.
                case _:
                    raise KernelError(f"{statement.line}: a CPU has no such instruction")

    def _call(self, instruction: ir.Instruction, args: tuple[ir.Argument, ...]) -> None:
        """A spelling's other `$names` are temporaries or labels. Its last line gives any result."""
        texts = {
            formal.name: self._address(arg) if isinstance(arg, ir.Element) else self._value(arg)
            for formal, arg in zip(instruction.formals, args, strict=True)
            if not isinstance(arg, ir.TensorMap) and formal.mode != "out"
        }
        spelling = next(instruction.spellings[each] for each in self._variants if each in instruction.spellings)
        if not spelling:
            return
        self._count += 1
        spelling = re.sub(r"\$(\w+)", lambda found: texts.get(found[1], f"%.{self._count}.{found[1]}"), spelling)
        lines = self._declared(spelling).splitlines()
        *steps, last = (line.removeprefix("%") if line.endswith(":") else line for line in lines)
        for step in steps:
            self._do(step)
        if args and isinstance(args[0], ir.Var) and instruction.formals[0].mode != "in":
            self._do(f"store {_type(args[0].type)} {self._emit(last)}, ptr %{args[0].name}")
        else:
            self._do(last)

    def _loop(self, loop: ir.For) -> None:
        name, kind = loop.var.name, _type(loop.var.type)
        start, stop, step = self._value(loop.start), self._value(loop.stop), self._value(loop.step)
        node = len(self._metadata)
        self._metadata.append(f'!{node} = distinct !{{!{node}, !{{!"llvm.loop.unroll.count", i32 {loop.unroll}}}}}')
        self._do(f"br label %{name}.before\n{name}.before:\n  br label %{name}.test\n{name}.test:")
        counter = self._emit(f"phi {kind} [{start}, %{name}.before], [%{name}.next, %{name}.step]", name)
        self._values[name] = counter
        sign = "u" if loop.var.type.dtype.kind == "uint" else "s"
        more = self._emit(f"icmp {sign}lt {kind} {counter}, {stop}")
        self._do(f"br i1 {more}, label %{name}.body, label %{name}.done\n{name}.body:")
        self._block(loop.body)
        self._do(f"br label %{name}.step\n{name}.step:\n  %{name}.next = add n{sign}w {kind} {counter}, {step}")
        self._do(f"br label %{name}.test, !llvm.loop !{node}\n{name}.done:")

    def _branch(self, branch: ir.If) -> None:
        condition = self._value(branch.condition)
        self._count += 1
        label = f"if.{self._count}"
        self._do(f"br i1 {condition}, label %{label}.then, label %{label}.else\n{label}.then:")
        self._block(branch.then)
        self._do(f"br label %{label}.end\n{label}.else:")
        self._block(branch.otherwise)
        self._do(f"br label %{label}.end\n{label}.end:")

    def _address(self, element: ir.Element) -> str:
        index = element.flat if element.flat.type.dtype.size == 8 else ir.Op(Type(I64), "cast", (element.flat,))
        base = self._values[element.buffer.name]
        return self._emit(f"getelementptr {_element(element.buffer.dtype)}, ptr {base}, {self._typed(index)}")

    def _masked(self, moved: Type, mask: ir.Expr) -> tuple[str, str, str]:
        """A masked access is always of vectors: the vector's type, the intrinsic's suffix, and the typed mask."""
        lanes, value = moved.lanes, self._value(mask)
        if mask.type.lanes == 1:
            value = self._emit(f"select i1 {value}, <{lanes} x i1> splat (i1 1), <{lanes} x i1> zeroinitializer")
        suffix = f"v{lanes}{_suffix(Type(moved.dtype))}.p0"
        return f"<{lanes} x {_element(moved.dtype)}>", suffix, f"<{lanes} x i1> {value}"

    def _load(self, load: ir.Load) -> str:
        type_, address = load.var.type, self._address(load.source)
        if load.mask is None:
            return self._emit(f"load {_type(type_)}, ptr {address}, align 1", load.var.name)
        vector, suffix, mask = self._masked(type_, load.mask)
        call = f"call {vector} @llvm.masked.load.{suffix}(ptr {address}, i32 1, {mask}, {vector} zeroinitializer)"
        loaded = self._emit(self._declared(call), load.var.name)
        return loaded if type_.lanes > 1 else self._emit(f"extractelement {vector} {loaded}, i32 0")

    def _store(self, store: ir.Store) -> None:
        type_, address, value = store.value.type, self._address(store.target), self._value(store.value)
        if store.mask is None:
            self._do(f"store {_type(type_)} {value}, ptr {address}, align 1")
            return
        vector, suffix, mask = self._masked(type_, store.mask)
        if type_.lanes == 1:
            value = self._emit(f"insertelement {vector} poison, {_type(type_)} {value}, i32 0")
        call = f"call void @llvm.masked.store.{suffix}({vector} {value}, ptr {address}, i32 1, {mask})"
        self._do(self._declared(call))

    # ---- Expressions

    def _typed(self, expr: ir.Expr) -> str:
        return f"{_type(expr.type)} {self._value(expr)}"

    def _value(self, expr: ir.Expr, name: str | None = None) -> str:
        match expr:
            case ir.Const():
                return _constant(expr)
            case ir.Var(type_, own, mutable):
                return self._emit(f"load {_type(type_)}, ptr %{own}", name) if mutable else self._values[own]
            case ir.Pick():
                return self._pick(expr, name)
            case ir.Op():
                return self._operation(expr, name)

    def _operation(self, op: ir.Op, name: str | None) -> str:
        if op.name in _LAUNCH_VALUES:
            return _LAUNCH_VALUES[op.name]
        source, result = op.args[0].type, _type(op.type)
        if op.name == "cast":
            return self._cast(self._value(op.args[0]), source, op.type, name)
        if op.name in _BINARY:
            opcode = _BINARY[op.name][_KINDS[source.dtype.kind]]
            return self._emit(f"{opcode} {self._typed(op.args[0])}, {self._value(op.args[1])}", name)
        args = ", ".join(map(self._typed, op.args))
        if op.name in _INTRINSICS:
            intrinsic = f"{_INTRINSICS[op.name][_KINDS[source.dtype.kind]]}.{_suffix(source)}"
            return self._emit(self._declared(f"call {result} @llvm.{intrinsic}({args})"), name)
        if op.name == "bitcast":
            return self._emit(f"bitcast {args} to {result}", name)
        return self._emit(f"{'fneg' if op.name == 'neg' else 'select'} {args}", name)

    def _cast(self, value: str, source: Type, result: Type, name: str | None) -> str:
        old, new, half = source.dtype, result.dtype, _vector("half", source.lanes)
        if old is F16:
            as_half = self._emit(f"bitcast {_type(source)} {value} to {half}")
            return self._emit(f"fpext {half} {as_half} to {_type(result)}", name)
        if new is F16:
            as_half = self._emit(f"fptrunc {_type(source)} {value} to {half}")
            return self._emit(f"bitcast {half} {as_half} to {_type(result)}", name)
        if old.is_float and new.is_float:
            opcode = "fpext" if new is F64 else "fptrunc"
        elif old.is_float:
            opcode = "fptosi" if new.kind == "int" else "fptoui"
        elif new.is_float:
            opcode = "sitofp" if old.kind == "int" else "uitofp"
        elif old is BOOL or new.size > old.size:
            opcode = "sext" if old.kind == "int" else "zext"
        else:
            opcode = "trunc" if new.size < old.size else "bitcast"
        return self._emit(f"{opcode} {_type(source)} {value} to {_type(result)}", name)

    def _pick(self, pick: ir.Pick, name: str | None) -> str:
        """Fills the result's lanes source by source. LLVM merges the steps into as few shuffles as it can."""
        element, lanes = _element(pick.type.dtype), pick.type.lanes
        origins = [pick.origin(place) for place in range(lanes)]
        if lanes == 1:
            source, lane = origins[0]
            if source.type.lanes == 1:
                return self._value(source, name)
            return self._emit(f"extractelement {self._typed(source)}, i32 {lane}", name)

        def shuffle(kind: str, first: str, second: str, chosen: Sequence[int | None]) -> str:
            mask = ", ".join(f"i32 {'poison' if lane is None else lane}" for lane in chosen)
            return self._emit(f"shufflevector {kind} {first}, {kind} {second}, <{lanes} x i32> <{mask}>")

        result = ""
        for source in {id(source): source for source, _ in origins}.values():
            value, kind = self._value(source), f"<{source.type.lanes} x {element}>"
            if source.type.lanes == 1:
                value = self._emit(f"insertelement {kind} poison, {element} {value}, i32 0")
            own = [lane if origin is source else None for origin, lane in origins]
            placed = shuffle(kind, value, "poison", own)
            merged = [at if lane is None else lanes + at for at, lane in enumerate(own)]
            result = shuffle(_type(pick.type), result, placed, merged) if result else placed
        return result
