"""How a function's code uses its variables, which decides where a stand-in can take the place of a value."""

from __future__ import annotations

import dis
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import NamedTuple

_NEED_REAL_GLOBALS = frozenset(["STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"])
_ATTRIBUTE_ACCESS = frozenset(["LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"])
_PASSED_OVER = frozenset(["EXTENDED_ARG", "COPY", "DUP_TOP", "LOAD_CLOSURE"])
_OPERATORS = frozenset(["BINARY_OP", "COMPARE_OP", "BINARY_SUBSCR", "STORE_SUBSCR", "BINARY_SLICE", "STORE_SLICE"])
_REFLECTION = frozenset(["globals", "locals", "eval", "exec"])
_UNSEEN = {"IMPORT_NAME": "imports", "DELETE_GLOBAL": "deletes a global", "LOAD_BUILD_CLASS": "defines a class"}
_UNSEEN |= dict.fromkeys(["MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"], "matches a pattern")
_HARMLESS = ("__array_namespace__", "__name__", "__module__")
_LEAKING = frozenset(["tofile", "dump", "ctypes", "gi_frame", "cr_frame", "ag_frame", "mro"])  # attributes


class Usage(NamedTuple):
    """Of a function together with those that it defines."""

    needs_real_globals: bool  # as to assign to them
    imports: bool
    assigned_cells: frozenset[str]
    # Variables, and attributes as ".name", that it does more with than to call them and use their attributes.
    escaping: frozenset[str]
    callees: frozenset[str]  # those with which the expression for a called function begins
    compares_identities: bool  # by `is`, with anything but a constant such as None

    def cannot_tell(self, name: str, value: object) -> bool:
        """Whether it would do the same with something that only passes on calls and attribute access."""
        return name not in self.escaping and (name not in self.callees or callable(value))


@lru_cache(4096)
def usage(code: CodeType) -> Usage:
    instructions = [x for x in dis.get_instructions(code) if x.opname not in _PASSED_OVER]
    inner = [usage(x) for x in code.co_consts if isinstance(x, CodeType)]
    reflects = not _REFLECTION.isdisjoint(code.co_names)
    escaping = {*code.co_varnames, *code.co_freevars} if reflects or "super" in code.co_names else set()
    callees = set[str]()
    for load, following in pairwise(instructions):
        if "LOAD" in load.opname and load.opname != "LOAD_CONST":
            *others, last = load.argval if isinstance(load.argval, tuple) else [load.argval]  # one may load two
            last = f".{last}" if load.opname in _ATTRIBUTE_ACCESS else last
            escaping.update(others)
            if following.opname not in _ATTRIBUTE_ACCESS:
                is_callee = load.opname == "LOAD_METHOD" or " + " in load.argrepr  # as "NULL + name"
                (callees if is_callee else escaping).add(last)
    opnames = {x.opname for x in instructions}
    assigned = {x.argval for x in instructions if x.opname in ("STORE_DEREF", "DELETE_DEREF")}
    return Usage(
        reflects or bool(opnames & _NEED_REAL_GLOBALS) or any(x.needs_real_globals for x in inner),
        "IMPORT_NAME" in opnames or any(x.imports for x in inner),
        frozenset(assigned.union(*(x.assigned_cells for x in inner))),
        frozenset(escaping.union(*(x.escaping for x in inner))),
        frozenset(callees.union(*(x.callees for x in inner))),
        any(a.opname != "LOAD_CONST" and b.opname == "IS_OP" for a, b in pairwise(instructions))
        or any(x.compares_identities for x in inner),
    )


@lru_cache(4096)
def way_out(code: CodeType) -> str | None:
    """How the code could reach anything but the values that its variables name, or tell those from stand-ins."""
    opnames = [x.opname for x in dis.get_instructions(code)]
    found = [_UNSEEN[name] for name in opnames if name in _UNSEEN]
    special = (name for name in code.co_names if name.startswith("__") and name not in _HARMLESS)
    found += [f"uses {name}" for name in (*special, *_LEAKING.intersection(code.co_names))]
    # A stand-in may raise where the real thing would not. Since Python 3.11, a `with` has a handler too.
    if "SETUP_FINALLY" in opnames or opnames.count("PUSH_EXC_INFO") > opnames.count("WITH_EXCEPT_START"):
        found.append("has a try statement")
    return next(filter(None, [*found, *(way_out(x) for x in code.co_consts if isinstance(x, CodeType))]), None)


def runs_operator(frame: FrameType) -> bool:
    """Whether it waits for an operator or a subscript, and not for a call. CuPy's frames answer for their caller."""
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in ("cupy", "cupyx"):
        frame = frame.f_back
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in _OPERATORS
