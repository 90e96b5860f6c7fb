"""What the ImageNet classifiers share: a command line, photographs in, and class names out."""

import argparse
import json
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import gpudnn as dnn
import pretrained

# From `pretrained_cfg` in the models' config.json. They differ only in how much of a photograph they crop.
SIZE = 224
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)


def sample(filename: str) -> Path:
    """A photograph that comes with scikit-image. `skimage.data` says who took each."""
    return Path(str(files("skimage") / "data" / filename))


def command_line(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo", nargs="?", type=Path, help="default: scikit-image's cat, by Stefan van der Walt")
    parser.add_argument("--engine", help="sycl, sycl:gpu, sycl:cpu, cuda or host; default: the best that there is")
    parser.add_argument("--weights", type=Path, metavar="FILE", help="a safetensors file, in place of a download")
    return parser


def open_engine(name: str | None) -> dnn.Engine:
    try:
        return dnn.Engine(name)
    except (ValueError, dnn.DeviceError) as error:
        sys.exit(str(error))


def load_photos(paths: Sequence[Path], crop: float) -> np.ndarray:
    """A normalized batch. Its shape is (N, 3, 224, 224), and its strides keep the channels last in memory."""
    pixels = np.stack([_centre(path, crop) for path in paths]).astype(np.float32)
    return ((pixels / 255 - MEAN) / STD).transpose(0, 3, 1, 2)


def _centre(path: Path, crop: float) -> np.ndarray:
    """The central square, whose side is the share `crop` of the photograph's shorter one."""
    try:
        with Image.open(path) as file:
            photo = ImageOps.exif_transpose(file).convert("RGB")
    except OSError as error:
        sys.exit(f"cannot read the photograph {path}: {error.strerror or error}")
    width, height = (side * int(SIZE / crop) // min(photo.size) for side in photo.size)
    left, top = round((width - SIZE) / 2), round((height - SIZE) / 2)
    return np.asarray(photo.resize((width, height), Image.Resampling.BICUBIC))[top : top + SIZE, left : left + SIZE]


def class_names(download: bool) -> dict[str, str]:
    """By class number; none if they are out of reach. timm's repositories have no names, but Microsoft's does."""
    try:
        config = pretrained.fetch("microsoft/resnet-50", "config.json", download=download)
    except (ImportError, OSError):
        return {}
    return json.loads(config.read_text(encoding="utf-8"))["id2label"]


def print_top_five(logits: np.ndarray, names: dict[str, str]) -> None:
    odds = np.exp(logits.ravel() - logits.max())
    for number in np.argsort(-odds)[:5]:
        print(f"{odds[number] / odds.sum():6.1%}  class {number:<3}  {names.get(str(number), '')}".rstrip())
