"""The native function that calls CUDA's driver, with Python functions in the driver's place."""

import ctypes
import struct
from types import SimpleNamespace

import pytest
from gpudnn.kernels.language.records import Buffer, TensorMap

import gpudnn as dnn
from gpudnn.backends.cuda import launcher
from gpudnn.descriptors.numbers import Scalar
from gpudnn.runtime.arguments import packer

CONTEXT, STREAM = 0x7F00_0000_1234, 0x7F00_0000_5678
WORD, INT = ctypes.c_uint64, ctypes.c_uint32
TEMPLATE = (WORD * 16)(*range(16))
MAP = TensorMap(32, 2, (64, 64), (128,), (64, 64))


class Config(ctypes.Structure):
    _fields_ = [("sizes", INT * 7), ("stream", WORD), ("attributes", ctypes.POINTER(INT)), ("attribute_count", INT)]


def launch_of(groups, *arguments):
    slots = [SimpleNamespace(space=isinstance(x, Buffer), dtype=getattr(x, "dtype", dnn.s64)) for x in arguments]
    kernel = SimpleNamespace(group_size=128, slots=slots)
    return SimpleNamespace(kernel=kernel, groups=groups, shared_bytes=48, arguments=arguments)


@pytest.fixture
def driver():
    driver = SimpleNamespace(context=CONTEXT, error=0, map_error=0, launches=[], attributes=[])
    words = {11: (1, 1, 1), 12: (16, 1, 16)}  # of each argument

    @ctypes.CFUNCTYPE(INT, ctypes.POINTER(WORD))
    def get_context(context):
        context[0] = driver.context
        return 0

    @ctypes.CFUNCTYPE(INT, ctypes.POINTER(WORD), WORD)
    def replace_address(tensor_map, address):
        tensor_map[0] = address
        return driver.map_error or ctypes.addressof(tensor_map.contents) % 64

    @ctypes.CFUNCTYPE(INT, ctypes.POINTER(Config), WORD, ctypes.POINTER(ctypes.POINTER(WORD)), WORD)
    def launch_kernel(config, function, table, extra):
        arguments = [word for i, count in enumerate(words[function]) for word in table[i][:count]]
        driver.launches.append((function, *config[0].sizes, config[0].stream, arguments, extra))
        driver.attributes.append([config[0].attributes[18 * i : 18 * i + 3] for i in range(config[0].attribute_count)])
        return driver.error

    mapped = [Buffer(name, 0, 16, False, 16, MAP) for name in "ab"]
    launches = (
        (11, launch_of(5, Buffer("b", 0, 1, False, offset=8), 7, Scalar("x", dnn.f32))),
        (12, launch_of(2**31 - 1, mapped[0], Buffer("a", 0, 1, True), mapped[1])),
    )
    jobs = launcher.jobs_of(launches, {MAP: ctypes.addressof(TEMPLATE)}.get, early=True)
    pack = packer(jobs, ["a", "b", launcher.STREAM.name])
    addresses = (
        ctypes.cast(function, ctypes.c_void_p).value for function in (get_context, replace_address, launch_kernel)
    )
    launch = launcher.launcher(*addresses, CONTEXT)
    driver.run = lambda: launch(pack([1000, 2**47, STREAM], {"x": 1.5}))
    yield driver


def test_each_kernel_gets_its_sizes_and_arguments(driver):
    (bits,) = struct.unpack("I", struct.pack("f", 1.5))
    assert driver.run() == 0
    assert driver.launches == [
        (11, 5, 1, 1, 128, 1, 1, 48, STREAM, [2**47 + 8, 7, bits], 0),
        (12, 2**31 - 1, 1, 1, 128, 1, 1, 48, STREAM, [1048, *range(1, 16), 1000, 2**47 + 48, *range(1, 16)], 0),
    ]
    early, all_shared_memory = [6, 0, 1], [14, 0, 100]
    assert driver.attributes == [[early, all_shared_memory], [early]]
    assert list(TEMPLATE) == list(range(16))


def test_a_kernel_is_not_launched_if_its_tensor_map_is_refused(driver):
    driver.map_error = 1
    assert (driver.run(), len(driver.launches)) == (1, 1)


def test_the_first_error_ends_the_list(driver):
    driver.error = 701
    assert (driver.run(), len(driver.launches)) == (701, 1)


@pytest.mark.parametrize("context", [0, CONTEXT + 2**32])
def test_nothing_is_launched_in_another_context(driver, context):
    driver.context = context
    assert (driver.run(), driver.launches) == (launcher.OTHER_CONTEXT, [])
