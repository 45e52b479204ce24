"""Prints the text in a picture, with this bundle's recognition model, and its detection model if it has one.

pip install numpy pillow onnxruntime onnxruntime-qnn && python examples/read_text.py PICTURE [--soc SM8650]

To stay short, it finds only upright text, in rectangles.
"""

import argparse
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from run import ROOT, binaries_for, session  # type: ignore[import-not-found]

Box = tuple[float, float, float, float]


def infer(graph: Any, picture: Image.Image) -> np.ndarray:
    steps = graph["preprocess"]
    height, width = steps["height"], steps["width"]
    used = (
        min(width, math.ceil(picture.width * height / picture.height)) if steps["resize"] == "pad" else width
    )
    picture = picture.convert("L" if steps["color"] == "GRAY" else "RGB")
    pixels = np.atleast_3d(np.asarray(picture.resize((used, height), Image.Resampling.BILINEAR)))
    pixels = pixels[..., :: -1 if steps["color"] == "BGR" else 1] * steps["scale"]
    values = np.full((1, height, width, pixels.shape[2]), steps.get("pad_value", 0), np.float32)
    values[0, :, :used] = (pixels - steps["mean"]) / steps["std"]
    values = values.transpose(0, 3, 1, 2).copy() if steps["layout"] == "NCHW" else values
    return session(graph["wrapper"], graph["soc_id"]).run(
        None, {graph["inputs"][0]["source"]["name"]: values}
    )[0][0]


def regions(mask: np.ndarray) -> Iterator[Box]:
    """The rectangle round each connected region, from the top down."""
    left = {(int(y), int(x)) for y, x in np.argwhere(mask)}
    for start in sorted(left):
        found = [start] if start in left else []
        left.discard(start)
        for y, x in found:
            near = left.intersection([(y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)])
            left -= near
            found += near
        if len(found) > 8:
            (top, first), (bottom, last) = np.min(found, 0), np.max(found, 0) + 1
            yield first, top, last, bottom


def lines(graph: Any, picture: Image.Image) -> Iterator[Image.Image]:
    settings, scores = graph.get("postprocess", {}).get("settings", {}), infer(graph, picture)[0]
    scale = np.tile(np.divide(picture.size, scores.shape[::-1]), 2)
    for region in regions(scores > settings.get("thresh", 0.3)):
        left, top, right, bottom = region * scale
        width, height = right - left, bottom - top  # The model marks text shrunk, so it is grown again.
        more = settings.get("unclip_ratio", 1.5) * width * height / (2 * (width + height))
        ends = min(right + more, picture.width), min(bottom + more, picture.height)
        yield picture.crop((max(left - more, 0), max(top - more, 0), *ends))


def text(graphs: list[Any], line: Image.Image) -> str:
    """By the narrowest graph that the line fits. Class 0 is the blank, and the last may be a space."""
    wanted = line.width * graphs[0]["preprocess"]["height"] / line.height
    graph = next((each for each in graphs if each["preprocess"]["width"] >= wanted), graphs[-1])
    dictionary = ROOT / graph.get("postprocess", {}).get("dictionary", "files/dictionary.txt")
    characters, best = (
        ["", *dictionary.read_text("utf-8").removesuffix("\n").split("\n"), " "],
        infer(graph, line).argmax(-1),
    )
    return "".join(characters[index] for index in best[np.diff(best, prepend=-1) != 0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture")
    parser.add_argument("--soc")
    given = parser.parse_args()
    sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # Qualcomm's libraries print as they load, and that is no text of the picture.
    graphs = [
        graph | {"soc_id": each["soc_id"]} for each in binaries_for(given.soc) for graph in each["graphs"]
    ]
    graphs = sorted(
        (g for g in graphs if "resize" in (g["preprocess"] or {})), key=lambda g: g["preprocess"]["width"]
    )
    readers, finders = (
        [g for g in graphs if len(g["outputs"][0]["source"]["shape"]) == rank] for rank in (3, 4)
    )
    picture = ImageOps.exif_transpose(Image.open(given.picture)).convert("RGB")
    is_line = not finders or picture.height <= 2 * readers[0]["preprocess"]["height"]
    for line in ([] if is_line else list(lines(finders[-1], picture))) or [picture]:
        print(text(readers, line), flush=True)


if __name__ == "__main__":
    main()
