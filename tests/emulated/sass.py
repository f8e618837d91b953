"""Follows FP8 bytes through NVIDIA's machine code, from the instruction that converts them to the stores.

Each byte of each register holds a set of origins: the floats whose FP8 form it may be. The code is read once, from top
to bottom, which suits a kernel's epilogue. A byte that goes through shared memory counts as stored when it gets there.
"""

import re
from collections import Counter

NOTHING = frozenset()
CLEAN = (NOTHING,) * 4  # a register with no FP8 in it, the lowest byte first
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?\s*([A-Z][\w.]*)(.*?);")
PREDICATE = re.compile(r"!?U?P(T|\d)")


def either(*registers):
    return tuple(NOTHING.union(*origins) for origins in zip(*registers, strict=True))


def shifted_left(register, bits):
    return tuple(register[i - bits // 8] if 0 <= i - bits // 8 < 4 else NOTHING for i in range(4))


def run_of_registers(first, opcode):
    """A wide instruction names only the first."""
    count = 1
    if ".128" in opcode or opcode.endswith(".4"):
        count = 4
    elif ".64" in opcode or opcode.endswith(".2") or "WIDE" in opcode:
        count = 2
    return [f"R{int(first[1:]) + i}" for i in range(count)]


class Thread:
    def __init__(self):
        self.registers = {}
        self.written_at = {}  # a register's name and this address identify the float in it
        self.stores = Counter()  # by origin

    def read(self, name):
        return self.registers.get(name, CLEAN)

    def origin(self, name, half=0):
        return NOTHING if name == "RZ" else frozenset([(name, self.written_at.get(name), half)])

    def store(self, opcode, source):
        size = {"U8": 1, "U16": 2}.get(opcode.rpartition(".")[2], 4)
        for name in run_of_registers(source, opcode) if source != "RZ" else ():
            for origins in self.read(name)[:size]:
                self.stores.update(origins)

    def convert(self, opcode, sources):
        """F2FP makes the two low bytes, and takes the high ones from its last operand."""
        if ".F16" in opcode:  # sm_89 goes through a pair of halves
            made, rest = [self.origin(sources[0], half) for half in range(2)], sources[1:]
        else:
            made, rest = [self.origin(sources[1]), self.origin(sources[0])], sources[2:]
        return (*made, *(self.read(rest[0]) if rest else CLEAN)[:2])

    def result(self, opcode, sources):
        kind = opcode.partition(".")[0]
        if kind == "F2FP" and re.search(r"SATFINITE\.E[45]M[23]", opcode):
            return self.convert(opcode, sources)
        values = [self.read(name) for name in sources]
        if all(value == CLEAN for value in values):
            return CLEAN
        if kind in ("MOV", "SEL", "SHFL", "MOVM") or opcode.startswith("IMAD.MOV"):
            return either(*values)

        number = int(sources[1], 16) if sources[1:] and sources[1].startswith("0x") else None
        if number is not None:
            if kind == "PRMT":  # each digit picks one of eight bytes; from 8 up, only that byte's sign
                digits = [number >> 4 * i & 15 for i in range(4)]
                return tuple((values[0] + values[2])[digit] if digit < 8 else NOTHING for digit in digits)
            if opcode.startswith("SHF.R") and sources[0] == "RZ":
                return shifted_left(values[2], -number)
            if opcode.startswith("SHF.L"):
                return shifted_left(values[0], number)
            if kind == "IMAD" and number in (1 << 8, 1 << 16, 1 << 24):
                return either(shifted_left(values[0], number.bit_length() - 1), values[2])
            if kind == "LOP3" and sources[3] == "0xc0":  # a bitwise and
                return tuple(origins if number >> 8 * i & 255 else NOTHING for i, origins in enumerate(values[0]))
        raise NotImplementedError(f"FP8 bytes go through {opcode} {sources}, which is not followed")

    def execute(self, address, guarded, opcode, operands):
        kind = opcode.partition(".")[0]
        if kind in ("STS", "STG", "STSM"):
            self.store(opcode, operands[-1])
            return
        target, *sources = [name for name in operands if not PREDICATE.fullmatch(name)] or [""]
        if not re.fullmatch(r"R\d+", target) or kind in ("ISETP", "FSETP", "R2P"):  # these write only predicates
            return
        value = self.result(opcode, sources)
        may_keep_its_value = guarded and kind in ("MOV", "IMAD", "PRMT")
        for name in run_of_registers(target, opcode):
            self.written_at[name] = address
            self.registers[name] = either(value, self.read(name)) if may_keep_its_value else value


def stored_fp8_bytes(listing):
    """How many converted bytes one thread stores, from nvdisasm's listing of a kernel."""
    thread = Thread()
    for address, guard, opcode, rest in INSTRUCTION.findall(listing):
        thread.execute(address, bool(guard), opcode, [x.strip().replace(".reuse", "") for x in rest.split(",")])
    return thread.stores.total()
