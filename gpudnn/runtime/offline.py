"""An engine with no device behind it, to plan and compile for hardware that is not at hand."""

from __future__ import annotations

from typing import Any, NoReturn

from gpudnn.descriptors.errors import DeviceError
from gpudnn.kernels.plan import Plan
from gpudnn.runtime.engine import Engine, Program
from gpudnn.runtime.toolchain import Toolchain


class OfflineEngine(Engine):
    """Its primitives have a `plan`, whose kernels `toolchain.build` compiles. They cannot be called."""

    name = hardware = memory = "offline"

    def __init__(self, toolchain: Toolchain) -> None:
        self.toolchain, self.device = toolchain, toolchain.device

    def program(self, plan: Plan) -> Program:
        return _Refusal(plan)


class _Refusal(Program):
    def launch(self, *arguments: Any) -> NoReturn:
        raise DeviceError("an offline engine only plans and compiles")
