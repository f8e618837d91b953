"""An interpreter of TTIR, the typed form in which Triton's compiler holds a kernel before it chooses layouts.

It runs many programs of the grid at once. So each value is a tensor whose first axis is the program, and any axis
along which the value does not vary has length 1.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

TYPES = {
    "i1": torch.bool, "i8": torch.int8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64,
    "f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64,
    "f8E4M3FN": torch.float8_e4m3fn, "f8E5M2": torch.float8_e5m2,
}  # fmt: skip
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes
NAME = r"%[\w$.#-]+"
AT_ONCE = 1 << 17  # elements in the largest value, over all the programs that run together


class Pointer(NamedTuple):
    memory: Tensor  # the whole storage that it came from, as words: leaving that is an error
    offsets: Tensor  # in words


@dataclass
class Block:
    parameters: list[str]
    ops: list["Op"] = field(default_factory=list)


@dataclass
class Op:
    text: str
    name: str
    results: list[str]
    operands: list[str]
    blocks: list[Block] = field(default_factory=list)
    last_uses: list[str] = field(default_factory=list)

    @functools.cached_property
    def shape(self) -> list[int]:
        """Of the last type that is written. For most operations that is the result's."""
        return [int(n) for n in re.findall(r"(\d+)x", re.split(r" (?::|to|->) |, ", self.text)[-1])]

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        return TYPES[re.findall(rf"({'|'.join(TYPES)})\b", self.text)[-1]]

    def find(self, pattern: str) -> str:
        return re.findall(pattern, self.text)[0]

    def uses(self) -> Iterator[str]:
        yield from self.operands
        yield from (name for block in self.blocks for op in block.ops for name in op.uses())


def parse(lines: Iterator[str], block: Block) -> str:
    """Fill a block from its lines. Returns the line that closes it."""
    while not (line := next(lines).strip()).startswith("}"):
        if line.startswith("^"):
            block.parameters = re.findall(NAME, line)
            continue
        ((written, name, rest),) = re.findall(r'^(?:(%.*?) = )?"?([\w.]+)"?(.*)', line)
        results = []
        for result, count in re.findall(rf"({NAME})(?::(\d+))?", written):
            results += [f"{result}#{i}" for i in range(int(count))] if count else [result]
        bound = re.findall(rf"({NAME}) = ", rest)  # a loop's variables
        op = Op(line, name, results, re.findall(NAME, re.sub(rf'{NAME} = |".*"', "", rest)))
        while line.endswith("{"):
            op.blocks.append(Block(bound))
            line = parse(lines, op.blocks[-1])
        block.ops.append(op)

    last_user = {name: op for op in block.ops for name in op.uses()}
    for name in (name for op in block.ops for name in op.results if name in last_user):
        last_user[name].last_uses.append(name)
    return line


def unsigned(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.bool, torch.int64) else x.long() & (256**x.itemsize - 1)


def divide(a: Tensor, b: Tensor) -> Tensor:
    """As in C. A lane that is masked off may divide by zero."""
    if a.dtype == torch.int64:
        return torch.div(a, b.masked_fill(b == 0, 1), rounding_mode="trunc")
    return (a.double() / b.double()).to(a.dtype)  # exact, and quicker


def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point and dtype.itemsize == 1:  # the GPU's conversion to FP8 saturates
        x = x.float().clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return x.to(dtype)


def select(condition: Tensor, a: Any, b: Any) -> Any:
    if isinstance(a, Pointer):
        assert a.memory is b.memory, "a choice between pointers into two tensors is not emulated"
        return Pointer(a.memory, select(condition, a.offsets, b.offsets))
    words = WORDS[a.itemsize]
    return torch.where(per_program(condition, a.ndim), a.view(words), b.view(words)).view(a.dtype)


def per_program(x: Tensor, ndim: int) -> Tensor:
    return x.view(*x.shape, *[1] * (ndim - x.ndim))


def full(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.expand(len(x), *shape)


def on_values(x: Any, function: Callable[[Tensor], Tensor]) -> Any:
    return Pointer(x.memory, function(x.offsets)) if isinstance(x, Pointer) else function(x)


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "addi": torch.add, "subi": torch.sub, "muli": torch.mul,
    "divsi": divide, "remsi": lambda a, b: a - b * divide(a, b),
    "addf": torch.add, "subf": torch.sub, "mulf": torch.mul, "divf": torch.div, "remf": torch.fmod, "negf": torch.neg,
    "andi": torch.bitwise_and, "ori": torch.bitwise_or, "xori": torch.bitwise_xor,
    "shli": torch.bitwise_left_shift, "shrsi": torch.bitwise_right_shift,
    "shrui": lambda a, b: (unsigned(a) >> b).to(a.dtype), "select": select,
    "maxsi": torch.maximum, "minsi": torch.minimum, "maximumf": torch.maximum, "minimumf": torch.minimum,
    "maxnumf": torch.fmax, "minnumf": torch.fmin, "clampf": torch.clamp, "absf": torch.abs, "absi": torch.abs,
    "precise_sqrt": torch.sqrt, "precise_divf": torch.div, "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "exp": torch.exp, "exp2": torch.exp2, "log": torch.log, "log2": torch.log2, "sin": torch.sin, "cos": torch.cos,
    "sqrt": torch.sqrt, "rsqrt": torch.rsqrt, "erf": torch.erf, "floor": torch.floor, "ceil": torch.ceil,
}  # fmt: skip
CASTS = {"extf", "truncf", "extsi", "trunci", "sitofp", "fptosi", "fptoui", "fp_to_fp"}
IGNORED = {"barrier", "assume"}
ENDS = {"yield", "return", "condition"}


class Programs:
    """Some programs of one launch, in lockstep. Each method `op_name` is the operation of that name."""

    def __init__(self, values: dict[str, Any], ids: Tensor, grid: Sequence[int]) -> None:
        self.values = values
        self.ids = ids
        self.grid = grid
        self.active: Tensor | None = None  # which programs have taken the present branch, if not all

    def run(self, block: Block, *arguments: Any) -> list[Any]:
        values = self.values
        values.update(zip(block.parameters, arguments, strict=True))
        for op in block.ops:
            name, operands = op.name.rpartition(".")[2], [values[operand] for operand in op.operands]
            if name in ENDS:
                return operands
            try:
                if name in ELEMENTWISE:
                    result = ELEMENTWISE[name](*operands)
                elif name in CASTS:
                    result = convert(operands[0], op.dtype)
                else:
                    result = None if name in IGNORED else getattr(self, f"op_{name}")(op, *operands)
            except Exception as error:
                raise RuntimeError(f"{error}\n  in {op.text}") from error
            values.update(zip(op.results, result if isinstance(result, list) else [result], strict=False))
            for dead in op.last_uses:
                del values[dead]
        return []

    # Making and reshaping values

    def op_constant(self, op: Op) -> Tensor:
        if not hasattr(op, "value"):
            literal = op.find(r"constant (?:dense<)?([^ >]+)")
            if literal in ("true", "false"):
                value = torch.tensor(literal == "true")
            elif literal.startswith("0x"):
                value = torch.tensor([int(literal, 16)]).to(WORDS[op.dtype.itemsize]).view(op.dtype)
            else:
                value = torch.tensor(float(literal) if op.dtype.is_floating_point else int(literal), dtype=op.dtype)
            vars(op)["value"] = value.view([1] * (1 + len(op.shape)))
        return vars(op)["value"]

    def op_poison(self, op: Op) -> Tensor:
        return torch.full([1] * (1 + len(op.shape)), -1, dtype=WORDS[op.dtype.itemsize]).view(op.dtype)

    def op_get_program_id(self, op: Op) -> Tensor:
        axis = "xyz".index(op.find(r"id ([xyz])"))
        return self.ids // math.prod(self.grid[:axis]) % self.grid[axis]

    def op_get_num_programs(self, op: Op) -> Tensor:
        return self.ids.new_tensor([self.grid["xyz".index(op.find(r"programs ([xyz])"))]])

    def op_make_range(self, op: Op) -> Tensor:
        return torch.arange(int(op.find(r"start = (\d+)")), int(op.find(r"end = (\d+)")), dtype=torch.int32)[None]

    def op_splat(self, op: Op, x: Any) -> Any:
        return on_values(x, lambda x: per_program(x, 1 + len(op.shape)))

    def op_broadcast(self, op: Op, x: Any) -> Any:
        return x

    def op_expand_dims(self, op: Op, x: Any) -> Any:
        return on_values(x, lambda x: x.unsqueeze(1 + int(op.find(r"axis = (\d+)"))))

    def op_reshape(self, op: Op, x: Any) -> Any:
        before = [int(n) for n in re.findall(r"(\d+)x", op.find(r" : (.*) -> "))]
        return on_values(x, lambda x: full(x, before).reshape(len(x), *op.shape))

    def op_trans(self, op: Op, x: Tensor) -> Tensor:
        return x.permute(0, *(1 + int(axis) for axis in op.find(r"array<i32: (.*?)>").split(",")))

    # Arithmetic

    def op_bitcast(self, op: Op, x: Any) -> Any:
        assert not isinstance(x, Pointer) or x.memory.itemsize == op.dtype.itemsize, "this cast is not emulated"
        return x if isinstance(x, Pointer) else x.view(op.dtype)

    def op_extui(self, op: Op, x: Tensor) -> Tensor:
        return unsigned(x).to(op.dtype)

    op_uitofp = op_extui

    def op_cmpi(self, op: Op, a: Tensor, b: Tensor) -> Tensor:
        test = op.find(r"cmpi (\w+)")
        return getattr(torch, test[-2:])(*(map(unsigned, (a, b)) if test[0] == "u" else (a, b)))

    def op_cmpf(self, op: Op, a: Tensor, b: Tensor) -> Tensor:
        test = op.find(r"cmpf (\w+)")
        assert test in ("oeq", "olt", "ole", "ogt", "oge", "une"), "this comparison is not emulated"
        return getattr(torch, test[1:])(a, b)

    def op_extern_elementwise(self, op: Op, *operands: Tensor) -> Tensor:
        name = op.find(r'symbol = "__nv_(\w+)"').removesuffix("f" if operands[0].dtype == torch.float32 else "")
        name = {"fsqrt_rn": "sqrt", "fabs": "abs", "nearbyint": "round", "powi": "pow"}.get(name, name)
        return (ELEMENTWISE.get(name) or getattr(torch, name))(*operands).to(op.dtype)

    def op_elementwise_inline_asm(self, op: Op, x: Tensor) -> Tensor:
        assert '"tanh.approx.f32 $0, $1;"' in op.text, "this assembly is not emulated"
        return x.tanh().half().float()  # as coarse as the instruction is allowed to be

    def op_dot(self, op: Op, a: Tensor, b: Tensor, total: Tensor) -> Tensor:
        rows, depth = map(int, op.find(r": tensor<(\d+x\d+)x").split("x"))
        return (total + full(a.float(), (rows, depth)) @ full(b.float(), (depth, op.shape[1]))).to(op.dtype)

    def op_reduce(self, op: Op, *operands: Tensor) -> list[Tensor]:
        axis = 1 + int(op.find(r"axis = (\d+)"))
        parts = [full(x, op.shape) for x in operands]
        while parts[0].shape[axis] > 1:
            low, high = zip(*(x.chunk(2, axis) for x in parts), strict=True)
            parts = self.run(op.blocks[0], *low, *high)
        return [x.squeeze(axis) for x in parts]

    def op_scan(self, op: Op, *operands: Tensor) -> list[Tensor]:
        """In each round, every element takes in the one that is twice as far back as before."""
        axis = 1 + int(op.find(r"axis = (\d+)"))
        flipped = [axis] if "reverse = true" in op.text else []
        parts = [full(x, op.shape).flip(flipped) for x in operands]
        length, back = parts[0].shape[axis], 1
        while back < length:
            earlier, later = ([x.narrow(axis, start, length - back) for x in parts] for start in (0, back))
            combined = self.run(op.blocks[0], *earlier, *later)
            parts = [torch.cat((x.narrow(axis, 0, back), y), axis) for x, y in zip(parts, combined, strict=True)]
            back *= 2
        return [x.flip(flipped) for x in parts]

    # Memory

    def op_addptr(self, op: Op, pointer: Pointer, offsets: Tensor) -> Pointer:
        return Pointer(pointer.memory, pointer.offsets + offsets)

    def enabled(self, mask: Tensor | None, ndim: int) -> Tensor | None:
        """The lanes that take part in an access, or None if all do."""
        if self.active is not None:
            mask = per_program(self.active, ndim) if mask is None else mask & per_program(self.active, ndim)
        return None if mask is None or mask.all() else mask

    def op_load(self, op: Op, pointer: Pointer, mask: Tensor | None = None, other: Tensor | None = None) -> Tensor:
        memory, offsets = pointer
        mask = self.enabled(mask, offsets.ndim)
        if mask is not None and not mask.any():  # the tensor may be empty
            words = memory.new_zeros([1] * offsets.ndim)
        else:
            offsets = offsets if mask is None else offsets * mask
            words = memory.gather(0, offsets.flatten()).view(offsets.shape)
        if mask is not None:
            words = words * mask if other is None else torch.where(mask, words, other.view(words.dtype))
        return words.view(op.dtype)

    def lanes(self, op: Op, offsets: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """The offset and the word of each lane that writes."""
        mask = self.enabled(mask, offsets.ndim)
        shape = len(self.ids), *op.shape
        offsets, words = (x.expand(shape).flatten() for x in (offsets, value.view(WORDS[value.itemsize])))
        if mask is None:
            return offsets, words
        chosen = torch.from_numpy(mask.expand(shape).flatten().numpy().nonzero()[0])
        return offsets.gather(0, chosen), words.gather(0, chosen)

    def op_store(self, op: Op, pointer: Pointer, value: Tensor, mask: Tensor | None = None) -> None:
        pointer.memory.scatter_(0, *self.lanes(op, pointer.offsets, value, mask))

    def op_atomic_rmw(self, op: Op, pointer: Pointer, value: Tensor, mask: Tensor | None = None) -> None:
        """Its result is not emulated: to use that is an error."""
        assert op.find(r"rmw (\w+)") in ("add", "fadd"), "only atomic sums are emulated"
        offsets, words = self.lanes(op, pointer.offsets, value, mask)
        pointer.memory.view(value.dtype).index_add_(0, offsets, words.view(value.dtype))

    def tiles(self, op: Op, whole: Tensor, corner: Sequence[Tensor]) -> Iterator[tuple[Tensor, tuple[Any, ...]]]:
        """For each program, the part of its tile that lies inside the tensor, and where that is in the value."""
        assert self.active is None, "a descriptor in a branch that only some programs take is not emulated"
        for program, starts in enumerate(zip(*(x.expand(len(self.ids)).tolist() for x in corner), strict=True)):
            assert min(starts) >= 0 and starts[-1] * whole.itemsize % 16 == 0, "a tile starts at a bad offset"
            part = whole[tuple(slice(start, start + size) for start, size in zip(starts, op.shape, strict=True))]
            yield part, (program, *map(slice, part.shape))

    def op_descriptor_load(self, op: Op, whole: Tensor, *corner: Tensor) -> Tensor:
        value = whole.new_zeros(len(self.ids), *op.shape)
        for part, place in self.tiles(op, whole, corner):
            value[place] = part
        return value

    def op_descriptor_store(self, op: Op, whole: Tensor, *rest: Tensor) -> None:
        for part, place in self.tiles(op, whole, rest[:-1]):
            part.copy_(rest[-1].expand(len(self.ids), *op.shape)[place])

    # Control

    def op_assert(self, op: Op, holds: Tensor) -> None:
        failing = self.enabled(~holds, holds.ndim)
        assert failing is not None and not failing.any(), "an assertion has failed on the device"

    def branch(self, taken: Tensor, block: Block, *arguments: Any) -> list[Any] | None:
        """Run a block in the programs that take it, if there are any."""
        outer, self.active = self.active, self.enabled(taken, 1)
        results = self.run(block, *arguments) if self.active is None or self.active.any() else None
        self.active = outer
        return results

    def op_if(self, op: Op, condition: Tensor) -> list[Any]:
        a, b, *_ = *map(self.branch, (condition, ~condition), op.blocks), None
        return [select(condition, x, y) for x, y in zip(a, b, strict=True)] if a and b else a or b or []

    def op_for(self, op: Op, index: Tensor, end: Tensor, step: Tensor, *carried: Any) -> list[Any]:
        while (results := self.branch(going := index < end, op.blocks[0], index, *carried)) is not None:
            carried = tuple(results if going.all() else map(functools.partial(select, going), results, carried))
            index = index + step
        return list(carried)

    def op_while(self, op: Op, *carried: Any) -> list[Any]:
        """A program that has left the loop keeps its values, so its test keeps failing."""
        test, body = op.blocks
        going, *passed = self.run(test, *carried)
        while (results := self.branch(going, body, *passed)) is not None:
            carried = tuple(map(functools.partial(select, going), results, carried))
            going, *passed = self.run(test, *carried)
        return passed


class Kernel:
    def __init__(self, text: str) -> None:
        # A reduction's or a scan's types follow its block. Move its input's to the first line, as all others have it.
        text = re.sub(
            r'(?s)("tt\.(?:reduce|scan)"[^\n]*) \(\{(.*?\n *\}\)) : \((tensor<\w+>)[^\n]*', r"\1 : \3 {\2", text
        )
        lines = iter(text[text.index("tt.func public") :].splitlines())
        header = next(lines)
        self.name = re.findall(r"@(\w+)", header)[0]
        self.parameters: list[tuple[str, str]] = re.findall(rf"({NAME}): ([^%]*)", header)  # with their types
        self.body = Block([])
        parse(lines, self.body)
        shapes = re.findall(r"tensor<((?:\d+x)+)", text)
        self.together = max(1, AT_ONCE // max((math.prod(map(int, x[:-1].split("x"))) for x in shapes), default=1))

    def __call__(self, grid: Sequence[int], arguments: Sequence[Any]) -> None:
        """Each argument is a number, a Pointer or, for a descriptor, the tensor that it describes."""
        values = {
            name: x if isinstance(x, Pointer | Tensor) else torch.tensor([x], dtype=TYPES[re.split(r"\W", kind)[0]])
            for (name, kind), x in zip(self.parameters, arguments, strict=True)
        }
        for ids in torch.arange(math.prod(grid), dtype=torch.int32).split(self.together):
            Programs(dict(values), ids, grid).run(self.body)
