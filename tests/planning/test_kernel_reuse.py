"""New image and batch sizes must not keep the compiler busy."""

import random

import hardware
import pytest

import gpudnn as dnn
from gpudnn import post
from gpudnn.runtime.offline import OfflineEngine

GPUS = {"Intel": hardware.INTEL, "Ampere": hardware.AMPERE, "Hopper": hardware.HOPPER}
LAYERS = {  # the shape of the weights, the stride, and the groups
    "3x3": ((64, 64, 3, 3), 1, 1),
    "3x3 deep": ((256, 256, 3, 3), 2, 1),
    "1x1": ((64, 256, 1, 1), 1, 1),
    "1x1 strided": ((128, 64, 1, 1), 2, 1),
    "stem": ((64, 3, 7, 7), 2, 1),
    "odd channels": ((37, 19, 3, 3), 1, 1),
    "many odd channels": ((133, 67, 3, 3), 1, 1),
    "groups": ((128, 32, 3, 3), 1, 4),
    "small groups": ((64, 4, 3, 3), 1, 16),
    "depthwise": ((96, 1, 3, 3), 1, 96),
}


def layer(planner, name, dtype, layout, batch, image, weights_layout=None):
    shape, stride, groups = LAYERS[name]
    src, weights = dnn.Desc((batch, shape[1] * groups, *image), dtype, layout), dnn.Desc(shape, dtype, weights_layout)
    options = {"stride": stride, "padding": shape[2] // 2, "groups": groups, "post": [post.relu()]}
    return dnn.Convolution(planner, src, weights, dnn.Desc(shape[:1]), **options)


def kernels_for_sixty_sizes(planner, *kind):
    sizes, kernels = random.Random(0), set()
    for _ in range(60):
        conv = layer(planner, *kind, sizes.randint(1, 16), (sizes.randint(8, 120), sizes.randint(8, 120)))
        kernels |= {launch.kernel for launch in conv.plan.launches}
    return len(kernels)


@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
@pytest.mark.parametrize("dtype", [dnn.f32, dnn.bf16, dnn.s8], ids=str)
@pytest.mark.parametrize("name", LAYERS)
class TestSixtySizesOfOneConvolutionNeedAtMostTwelveKernels:
    def test_on_each_engine(self, engine, name, dtype, layout):
        assert kernels_for_sixty_sizes(OfflineEngine(engine.toolchain), name, dtype, layout) <= 12

    @pytest.mark.parametrize("gpu", GPUS)
    def test_on_a_gpu(self, gpu, name, dtype, layout):
        assert kernels_for_sixty_sizes(GPUS[gpu], name, dtype, layout) <= 12


def test_sizes_still_get_tiles_that_suit_them():
    convs = (layer(hardware.HOPPER, "3x3 deep", dnn.bf16, "nhwc", batch, (28, 28)) for batch in range(1, 99))
    assert len({conv.plan.tunings[0]._replace(splits=1) for conv in convs}) >= 4


def test_so_do_those_of_a_gradient():
    def tile(batch):
        diff, weights = dnn.Desc((batch, 256, 14, 14), dnn.bf16, "nhwc"), dnn.Desc((256, 256, 3, 3), dnn.bf16)
        gradient = dnn.ConvolutionBackwardData(hardware.HOPPER, diff, weights, diff.shape, padding=1)
        return gradient.plan.tunings[0]._replace(splits=1)

    assert len({tile(batch) for batch in range(1, 99)}) > 4
