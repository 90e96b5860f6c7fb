"""Small relatives of well-known networks, as torch exports them."""

import io
import warnings

import onnx
import torch
from torch import nn
from torch.nn import functional


class Convolutional(nn.Module):
    """A ResNet's stem, MobileNet's and ConvNeXt's blocks, and a U-Net's skip."""

    shape, opset = (3, 16, 16), 17

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6())
        self.depthwise, self.norm = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.LayerNorm(8)
        self.linear, self.up = nn.Linear(8, 8), nn.Sequential(nn.ConvTranspose2d(8, 8, 2, 2), nn.BatchNorm2d(8))

    def forward(self, x):
        skip = self.stem(x)
        x = functional.max_pool2d(skip, 3, 2, 1)
        x = x + functional.gelu(self.linear(self.norm(self.depthwise(x).permute(0, 2, 3, 1)))).permute(0, 3, 1, 2)
        return torch.cat([skip, self.up(x)], 1), functional.interpolate(x, scale_factor=2, mode="bilinear")


class Encoder(nn.Module):
    """A ViT's class token and a block, in an opset that has neither GELU nor a norm."""

    shape, opset = (5, 8), 14

    def __init__(self):
        super().__init__()
        self.token, self.qkv, self.norm = nn.Parameter(torch.randn(1, 1, 8)), nn.Linear(8, 24), nn.LayerNorm(8)

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)
        q, k, v = self.qkv(self.norm(x)).reshape(x.shape[0], -1, 3, 2, 4).permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape)
        return functional.gelu(x + y)[:, 0]


def exported(kind):
    """With a symbolic batch."""
    torch.manual_seed(0)
    network, file = kind().eval(), io.BytesIO()
    for name, values in network.state_dict().items():
        if name.endswith(("running_mean", "running_var", "norm.weight", "norm.bias")):
            values.uniform_(0.5, 2)
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "opset_version": kind.opset}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(network, (torch.zeros(1, *kind.shape),), file, dynamo=False, **options)
    return onnx.load_model_from_string(file.getvalue())
