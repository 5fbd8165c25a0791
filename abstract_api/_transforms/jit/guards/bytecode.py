"""Python's bytecode as statements on named variables, the same for every version of Python.

    return self.rate * x      1 = attribute self "rate"
                              2 = compute 1 x
                              "<result>" = move 2

If a function has an instruction that is not known here, everything that it names escapes.
"""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

Variable = str | int
"""A local variable by its name, or an entry of the stack by a number."""
RESULT, YIELDED = "<result>", "<yielded>"
RAISES = "raises"
"""The first action of a block that does nothing but make an exception and raise it."""
_NULL = "<null>"  # What CPython pushes beside a callable that has no `self`.


@dataclass(frozen=True, eq=False)
class Statement:
    """`result = action(*operands)`. `Frame` has a method for each action."""

    action: str
    result: Variable
    operands: tuple[Variable, ...]
    detail: Any
    offsets: range | None = None
    """The bytecode offsets from the start of its block to it, to tell whether a trace ran it."""


Blocks = dict[int, list[Statement]]
"""Basic blocks, by the offset at which they start."""


def _each(value: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


# Instructions that may do anything with what they pop, and how many values each pushes.
_PUSHES = {
    **_each(0, "DELETE_NAME POP_EXCEPT RAISE_VARARGS RERAISE STORE_NAME"),
    **_each(1, "BINARY_OP UNARY_INVERT UNARY_NEGATIVE UNARY_POSITIVE CALL_INTRINSIC_1"),
    **_each(1, "BUILD_STRING CONVERT_VALUE FORMAT_SIMPLE FORMAT_VALUE FORMAT_WITH_SPEC"),
    **_each(1, "LOAD_ASSERTION_ERROR LOAD_BUILD_CLASS LOAD_COMMON_CONSTANT LOAD_LOCALS"),
    **_each(1, "WITH_EXCEPT_START MATCH_CLASS END_SEND GET_YIELD_FROM_ITER"),
    **_each(2, "CLEANUP_THROW GET_LEN MATCH_MAPPING MATCH_SEQUENCE PUSH_EXC_INFO"),
    **_each(3, "MATCH_KEYS"),
}
# Of these, the ones that only compute a new value. An operator in place, such as `+=`, does more.
_COMPUTES = "BINARY_OP", "BUILD_STRING", "CONVERT_VALUE", "FORMAT_"
_IGNORED = {
    *("CACHE", "COPY_FREE_VARS", "DELETE_FAST", "EXTENDED_ARG", "GET_ITER", "LIST_TO_TUPLE"),
    *("MAKE_CELL", "NOP", "NOT_TAKEN", "PRECALL", "RESUME", "SETUP_ANNOTATIONS"),
}
_BUILT = {"BUILD_TUPLE": tuple, "BUILD_LIST": list, "BUILD_SET": set, "BUILD_SLICE": slice}
_GOTOS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_ENDS = {*_GOTOS, "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_DEFAULTS, _KEYWORD_DEFAULTS = 1, 2  # Flags of MAKE_FUNCTION.


class _UnknownInstruction(Exception):
    pass


@functools.lru_cache(1024)
def blocks_of(code: CodeType) -> Blocks:
    """The basic blocks of `code`."""
    try:
        return _Decoder(code).decode()
    except (_UnknownInstruction, LookupError):
        return {0: _coarse(code)}


@functools.lru_cache(1024)
def uses_of(code: CodeType) -> dict[Variable, list[Statement]]:
    """The statements that read each variable, for the variables that no other code can read."""
    uses: dict[Variable, list[Statement]] = {}
    for stmt in itertools.chain(*blocks_of(code).values()):
        for operand in stmt.operands:
            uses.setdefault(operand, []).append(stmt)
    if {"locals", "vars", "eval", "exec"}.intersection(code.co_names):
        return {}
    return {name: stmts for name, stmts in uses.items() if name not in code.co_cellvars}


def _coarse(code: CodeType) -> list[Statement]:
    """The fallback for code that cannot be decoded: all that it names escapes."""
    named = [
        *(("free", name) for name in code.co_freevars),
        *((action, name) for name in code.co_names for action in ("name", "unknown_attr")),
        *(("import", (name, 0, True)) for name in code.co_names),
        *(("function", inner) for inner in code.co_consts if isinstance(inner, CodeType)),
    ]
    stmts = [Statement(action, i, (), detail) for i, (action, detail) in enumerate(named)]
    local = (*code.co_varnames, *code.co_cellvars)
    stmts.append(Statement("other", RESULT, (*range(len(stmts)), *local), None))
    return stmts + [Statement("move", name, (RESULT,), None) for name in (*local, YIELDED)]


class _Decoder:
    """Follows each path through the code once, with variables on the stack in place of values."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._numbers = itertools.count()
        self._constants: dict[Variable, Any] = {}
        self._entries: dict[int, list[Variable]] = {0: []}
        self._pending = [0]
        self._stack: list[Variable] = []
        self._stmts: list[Statement] = []
        self._keywords: tuple[str, ...] = ()
        self._offsets = range(0)

    def decode(self) -> Blocks:
        bytecode: Any = dis.Bytecode(self._code)
        instructions = list(bytecode)
        index = {instruction.offset: i for i, instruction in enumerate(instructions)}
        handlers = {
            offset: entry
            for entry in bytecode.exception_entries
            for offset in range(entry.start, entry.end, 2)
        }
        starts = {entry.target for entry in handlers.values()}
        starts |= {each.argval for each in instructions if each.opcode in dis.hasjrel}
        blocks: Blocks = {}
        for start in self._pending:
            self._stmts = blocks[start] = []
            self._stack = list(self._entries[start])
            handler = None
            for i in range(index[start], len(instructions)):
                instruction = instructions[i]
                self._offsets = range(start, instruction.offset + 1)
                if instruction.offset in starts and instruction.offset != start:
                    self._jump(instruction.offset, self._stack)
                    break
                if (entry := handlers.get(instruction.offset)) and entry is not handler:
                    raised = [self._emit("other")] * (1 + entry.lasti)
                    self._jump(entry.target, self._stack[: entry.depth] + raised)
                    handler = entry
                if instruction.opname in _ENDS or instruction.opcode in dis.hasjrel:
                    self._leave(instruction, instructions[min(i + 1, len(index) - 1)].offset)
                    break
                self._translate(instruction)
        return dict(sorted(blocks.items()))

    def _emit(self, action: str, *operands: Variable, detail: Any = None) -> Variable:
        if _NULL in operands:
            raise _UnknownInstruction
        result = next(self._numbers)
        self._stmts.append(Statement(action, result, operands, detail, self._offsets))
        return result

    def _push(self, action: str, *operands: Variable, detail: Any = None) -> None:
        self._stack.append(self._emit(action, *operands, detail=detail))

    def _pop(self, count: int) -> list[Variable]:
        if not 0 <= count <= len(self._stack):
            raise _UnknownInstruction
        return [self._stack.pop() for _ in range(count)][::-1]

    def _move(self, source: Variable, target: Variable) -> None:
        self._stmts.append(Statement("move", target, (source,), None))

    def _constant(self, value: object) -> Variable:
        self._constants[variable := self._emit("constant", detail=value)] = value
        return variable

    def _jump(
        self, target: int, stack: Sequence[Variable], *test: Variable, on: bool = True
    ) -> None:
        if target not in self._entries:
            self._entries[target] = [x if x == _NULL else next(self._numbers) for x in stack]
            self._pending.append(target)
        if len(stack) != len(self._entries[target]):
            raise _UnknownInstruction
        for source, variable in zip(stack, self._entries[target], strict=True):
            if source != _NULL:
                self._move(source, variable)
        self._emit("jump", *test, detail=(target, on))

    def _leave(self, instruction: dis.Instruction, following: int) -> None:
        """An instruction that ends a block."""
        name, target, stack = instruction.opname, instruction.argval, self._stack
        if name in _GOTOS:
            self._jump(target, stack)
        elif name.startswith("RETURN"):
            self._move(self._constant(target) if "CONST" in name else self._pop(1)[0], RESULT)
        elif name in _ENDS:
            self._translate(instruction)
            if not any(stmt.action.startswith(("set_", "jump")) for stmt in self._stmts):
                self._stmts.insert(0, Statement(RAISES, RESULT, (), None))
        elif name in ("FOR_ITER", "SEND"):
            effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=True)
            size = len(stack) + effect
            if name == "SEND":
                self._push("other", *self._pop(1))
            else:
                self._push("iterate", stack[-1])
            self._jump(following, stack)
            self._jump(target, stack[:size])
        elif "JUMP" in name and "_IF_" in name:
            (value,) = self._pop(1)
            if "NONE" in name:
                test, on = self._emit("is", value, self._constant(None)), "NOT" not in name
            else:
                test, on = self._emit("truth", value), "TRUE" in name
            self._jump(target, [*stack, value] if "OR_POP" in name else stack, test, on=on)
            self._jump(following, stack, test, on=not on)
        else:
            raise _UnknownInstruction

    def _translate(self, instruction: dis.Instruction) -> None:
        name, size = instruction.opname, len(self._stack)
        if name in _IGNORED or instruction.argrepr == "INTRINSIC_LIST_TO_TUPLE":
            return
        effect = dis.stack_effect(instruction.opcode, instruction.arg)
        families = self._variables, self._members, self._containers, self._calls, self._rest
        if not any(family(name, instruction, effect) for family in families):
            raise _UnknownInstruction
        # Python 3.11 misstates the effect of these two.
        if len(self._stack) != size + effect and name not in ("CALL", "RETURN_GENERATOR"):
            raise _UnknownInstruction

    def _variables(self, name: str, instruction: dis.Instruction, effect: int) -> bool:
        value = instruction.argval
        is_free = "DEREF" in name and value in self._code.co_freevars
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            self._stack.append(self._constant(value))
        elif name == "LOAD_GLOBAL":
            pushed = [self._emit("global", detail=value), *[_NULL] * (effect - 1)]
            self._stack += pushed[::-1] if instruction.argrepr.startswith("NULL") else pushed
        elif name == "LOAD_NAME":
            self._push("name", detail=value)
        elif name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            self._emit("set_global", *self._pop(-effect), detail=value)
        elif is_free and name.startswith("LOAD"):
            self._pop(1 - effect)
            self._push("free", detail=value)
        elif is_free:
            self._emit("set_free", *self._pop(-effect), detail=value)
        elif "_FAST" in name or name in ("LOAD_DEREF", "STORE_DEREF", "LOAD_CLOSURE"):
            # One instruction may do the work of two, as STORE_FAST_LOAD_FAST does.
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
            names = value if isinstance(value, tuple) else (value,)
            for verb, local in zip(verbs, names, strict=False):
                if verb == "LOAD":
                    self._stack.append(local)
                else:
                    self._move(self._pop(1)[0], local)
        elif name == "IMPORT_NAME":
            level, wanted = map(self._constants.get, self._pop(2))
            self._push("import", detail=(value, level, bool(wanted)))
        else:
            return name == "DELETE_DEREF"
        return True

    def _members(self, name: str, instruction: dis.Instruction, effect: int) -> bool:
        value = instruction.argval
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            self._push("attribute", *self._pop(1), detail=value)
            self._stack += [_NULL] * effect
        elif name == "LOAD_SUPER_ATTR":
            self._push("attribute", self._emit("call", *self._pop(3), detail=()), detail=value)
            self._stack += [_NULL] * (effect + 2)
        elif name == "IMPORT_FROM":
            self._push("attribute", self._stack[-1], detail=value)
        elif name in ("STORE_ATTR", "DELETE_ATTR"):
            self._emit("set_attribute", *reversed(self._pop(-effect)), detail=value)
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
            self._push("item", *self._pop(2))
        elif name == "BINARY_SLICE":
            holder, *ends = self._pop(3)
            self._push("item", holder, self._emit("build", *ends, detail=slice))
        elif name in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            *stored, holder, key = self._pop(-effect)
            self._emit("set_item", holder, key, *stored)
        elif name == "STORE_SLICE":
            self._emit("other", *self._pop(4))
        else:
            return False
        return True

    def _containers(self, name: str, instruction: dis.Instruction, effect: int) -> bool:
        count = instruction.arg or 0
        if name in _BUILT:
            self._push("build", *self._pop(1 - effect), detail=_BUILT[name])
        elif name in ("BUILD_MAP", "BUILD_CONST_KEY_MAP"):
            popped = self._pop(1 - effect)
            keys, values = popped[::2], popped[1::2]
            if name == "BUILD_CONST_KEY_MAP":
                keys, values = list(map(self._constant, self._constants[popped[-1]])), popped[:-1]
            self._push("build", detail=dict)
            for key, value in zip(keys, values, strict=True):
                self._emit("set_item", self._stack[-1], key, value)
        elif name == "MAP_ADD":
            entry = self._pop(2)
            self._emit("set_item", self._stack[-count], *entry)
        elif name in ("LIST_APPEND", "SET_ADD", "LIST_EXTEND", "SET_UPDATE"):
            (item,) = self._pop(1)
            item = item if name in ("LIST_APPEND", "SET_ADD") else self._emit("iterate", item)
            self._emit("append", self._stack[-count], item)
        elif name in ("DICT_MERGE", "DICT_UPDATE"):
            (source,) = self._pop(1)
            self._emit("merge", self._stack[-count], source)
        elif name == "UNPACK_SEQUENCE":
            (source,) = self._pop(1)
            for position in reversed(range(count)):
                self._push("unpack", source, detail=position)
        elif name == "UNPACK_EX":
            item = self._emit("iterate", *self._pop(1))
            self._emit("append", starred := self._emit("build", detail=list), item)
            self._stack += [item] * (count >> 8) + [starred] + [item] * (count & 0xFF)
        else:
            return False
        return True

    def _calls(self, name: str, instruction: dis.Instruction, effect: int) -> bool:
        count = instruction.arg or 0
        if name == "PUSH_NULL":
            self._stack.append(_NULL)
        elif name == "KW_NAMES":
            self._keywords = self._code.co_consts[count]
        elif name in ("CALL", "CALL_KW"):
            keywords = self._constants[self._pop(1)[0]] if name == "CALL_KW" else self._keywords
            self._push("call", *(x for x in self._pop(count + 2) if x != _NULL), detail=keywords)
            self._keywords = ()
        elif name == "CALL_FUNCTION_EX":
            self._push("spread", *(x for x in self._pop(1 - effect) if x != _NULL))
        elif name == "MAKE_FUNCTION":
            *extras, code = self._pop(1 - effect)
            self._push("function", detail=self._constants[code])
            for defaults in extras[: (count & (_DEFAULTS | _KEYWORD_DEFAULTS)).bit_count()]:
                self._emit("defaults", self._stack[-1], defaults)
        elif name == "SET_FUNCTION_ATTRIBUTE":
            extra, function = self._pop(2)
            self._stack.append(function)
            if count in (_DEFAULTS, _KEYWORD_DEFAULTS):
                self._emit("defaults", function, extra)
        elif name in ("BEFORE_WITH", "LOAD_SPECIAL"):
            (manager,) = self._pop(1)
            leave = self._emit("attribute", manager, detail="__exit__")
            self._emit("call", leave, *[self._emit("other")] * 3, detail=())
            enter = self._emit("attribute", manager, detail="__enter__")
            if name == "BEFORE_WITH":
                self._stack += leave, self._emit("call", enter, detail=())
            else:
                self._stack += enter if "enter" in instruction.argrepr else leave, _NULL
        else:
            return False
        return True

    def _rest(self, name: str, instruction: dis.Instruction, effect: int) -> bool:
        count, stack = instruction.arg or 0, self._stack
        if name in ("POP_TOP", "POP_ITER", "END_FOR"):
            self._pop(-effect)
        elif name == "COPY":
            stack.append(stack[-count])
        elif name == "SWAP":
            stack[-1], stack[-count] = stack[-count], stack[-1]
        elif name in ("TO_BOOL", "UNARY_NOT", "IS_OP", "CONTAINS_OP"):
            action = {"IS_OP": "is", "CONTAINS_OP": "contains"}.get(name, "truth")
            self._push(action, *self._pop(1 - effect))
            if count or name == "UNARY_NOT":
                self._push("not", *self._pop(1))
        elif name == "COMPARE_OP":
            self._push("compare", *self._pop(2), detail=instruction.argval)
        elif name == "YIELD_VALUE":
            self._move(self._pop(1)[0], YIELDED)
            self._push("other")
        elif name == "RETURN_GENERATOR":
            self._push("other")
        elif name == "CHECK_EXC_MATCH":
            self._pop(1)
            self._push("catch")
        elif name.startswith(_COMPUTES) and name in _PUSHES and "=" not in instruction.argrepr:
            self._push("compute", *self._pop(1 - effect))
        elif name in _PUSHES:
            stack += [self._emit("other", *self._pop(_PUSHES[name] - effect))] * _PUSHES[name]
        else:
            return False
        return True
