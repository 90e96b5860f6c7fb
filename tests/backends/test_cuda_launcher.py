"""The native function that calls CUDA's driver, with Python functions in the driver's place."""

import ctypes
import struct
from types import SimpleNamespace

import pytest
from gpudnn.kernels.language.records import Buffer

import gpudnn as dnn
from gpudnn.backends.cuda import launcher
from gpudnn.descriptors.numbers import Scalar
from gpudnn.runtime.arguments import packer

CONTEXT, STREAM = 0x7F00_0000_1234, 0x7F00_0000_5678
WORD, INT = ctypes.c_uint64, ctypes.c_uint32


def launch_of(groups, *arguments):
    slots = [SimpleNamespace(space=isinstance(x, Buffer), dtype=getattr(x, "dtype", dnn.s64)) for x in arguments]
    kernel = SimpleNamespace(lanes=128, slots=slots)
    return SimpleNamespace(kernel=kernel, groups=groups, shared_bytes=48, arguments=arguments)


@pytest.fixture
def driver():
    driver = SimpleNamespace(context=CONTEXT, error=0, launches=[])
    counts = {11: 3, 12: 1}

    @ctypes.CFUNCTYPE(INT, ctypes.POINTER(WORD))
    def get_context(context):
        context[0] = driver.context
        return 0

    @ctypes.CFUNCTYPE(INT, WORD, *[INT] * 7, WORD, ctypes.POINTER(ctypes.POINTER(WORD)), WORD)
    def launch_kernel(function, *rest):
        *sizes, table, extra = rest
        driver.launches.append((function, *sizes, [table[i][0] for i in range(counts[function])], extra))
        return driver.error

    launches = (
        (11, launch_of(5, Buffer("b", 0, 1, False, offset=8), 7, Scalar("x", dnn.f32))),
        (12, launch_of(2**31 - 1, Buffer("a", 0, 1, True))),
    )
    pack = packer(launcher.jobs_of(launches), ["a", "b", launcher.STREAM.name])
    addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in (get_context, launch_kernel))
    launch = launcher.launcher(*addresses, CONTEXT)
    driver.run = lambda: launch(pack([1000, 2**47, STREAM], {"x": 1.5}))
    yield driver


def test_each_kernel_gets_its_sizes_and_arguments(driver):
    (bits,) = struct.unpack("I", struct.pack("f", 1.5))
    assert driver.run() == 0
    assert driver.launches == [
        (11, 5, 1, 1, 128, 1, 1, 48, STREAM, [2**47 + 8, 7, bits], 0),
        (12, 2**31 - 1, 1, 1, 128, 1, 1, 48, STREAM, [1000], 0),
    ]


def test_the_first_error_ends_the_list(driver):
    driver.error = 701
    assert (driver.run(), len(driver.launches)) == (701, 1)


@pytest.mark.parametrize("context", [0, CONTEXT + 2**32])
def test_nothing_is_launched_in_another_context(driver, context):
    driver.context = context
    assert (driver.run(), driver.launches) == (launcher.OTHER_CONTEXT, [])
