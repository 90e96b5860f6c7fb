"""One PTX instruction as a function of values, for what only NVIDIA's GPUs can do."""

from __future__ import annotations

from collections.abc import Sequence

from gpudnn.kernels.language.target import builder, current_target
from gpudnn.kernels.language.value import Value, register_bits
from llvmlite import ir

from gpudnn.descriptors.types import DataType, f32, f64


def _constraint(dtype: DataType) -> str:
    return {f32: "f", f64: "d"}.get(dtype) or {16: "h", 32: "r", 64: "l"}[register_bits(dtype)]


def ptx(
    text: str, results: Sequence[DataType], *operands: Value, updates: Sequence[Value] = (), is_pure: bool = True
) -> list[Value]:
    """`$0`, `$1`, ... name the `updates`, which change in place, or else the results; and then the operands.

    An instruction that is not pure keeps its place among all others that touch memory.
    """
    results = [*(x.dtype for x in updates), *results]
    kinds = [current_target().llvm_type(dtype) for dtype in results]
    returns = ir.LiteralStructType(kinds) if len(kinds) > 1 else kinds[0] if kinds else ir.VoidType()
    constraints = [f"={_constraint(dtype)}" for dtype in results] + [_constraint(x.dtype) for x in operands]
    constraints += [str(tied) for tied in range(len(updates))] + ["~{memory}"] * (not is_pure)
    registers = [x.ir for x in (*operands, *updates)]
    signature = ir.FunctionType(returns, [register.type for register in registers])
    call = builder().call(ir.InlineAsm(signature, text, ",".join(constraints), side_effect=not is_pure), registers)
    if is_pure:
        call.attributes.add("readnone")
    fields = [builder().extract_value(call, i) for i in range(len(kinds))] if len(kinds) > 1 else [call]
    return [Value(field, dtype) for field, dtype in zip(fields, results, strict=False)]
