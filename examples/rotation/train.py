"""Train the bundled example with Paddle 3: by how many quarter turns is this text rotated?

`python examples/rotation/train.py` rewrites `model/` and `samples/` beside this file. The images are rendered
here, with the font that comes with Pillow.
"""

import random
import shutil
import string
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from PIL import Image, ImageDraw, ImageFilter, ImageFont

HERE = Path(__file__).parent
SIZE = 48
ANGLES = (0, 90, 180, 270)
FONTS = [ImageFont.load_default(size) for size in range(13, 22)]
INFERENCE_YML = f"""\
Global:
  model_name: text_rotation
PreProcess:
  transform_ops:
  - ResizeImage:
      size: [{SIZE}, {SIZE}]
  - NormalizeImage:
      scale: 1./255.
      mean: [0.5, 0.5, 0.5]
      std: [0.5, 0.5, 0.5]
  - ToCHWImage: null
PostProcess:
  Topk:
    topk: 1
    label_list: [{", ".join(f"{angle}_degree" for angle in ANGLES)}]
"""


def render(rng: random.Random, angle: int) -> Image.Image:
    """A patch of made-up words, turned anticlockwise."""
    light, dark = (tuple(rng.randrange(*shades) for _ in range(3)) for shades in ((170, 256), (0, 100)))
    paper, ink = (light, dark) if rng.random() < 0.75 else (dark, light)
    image = Image.new("RGB", (SIZE, SIZE), paper)
    font = rng.choice(FONTS)
    for top in range(-rng.randrange(6), SIZE, int(font.size) + rng.randrange(1, 5)):
        text = "".join(rng.choices(string.ascii_lowercase + "aeirt  ", k=9))
        ImageDraw.Draw(image).text((-rng.randrange(6), top), rng.choice([text, text.title()]), ink, font)
    image = image.rotate(angle + rng.uniform(-4, 4), Image.Resampling.BICUBIC, fillcolor=paper)
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 0.6)))


def dataset(seed: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = random.Random(seed)
    labels = np.arange(count) % len(ANGLES)
    pixels = np.stack([np.asarray(render(rng, ANGLES[label])) for label in labels])
    return pixels.transpose(0, 3, 1, 2).astype(np.float32) / 127.5 - 1, labels


def conv_bn(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Layer:
    conv = nn.Conv2D(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias_attr=False)
    return nn.Sequential(conv, nn.BatchNorm2D(outputs), nn.Hardswish())


class SqueezeExcite(nn.Layer):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2D(1),
            nn.Conv2D(channels, channels // 4, 1),
            nn.ReLU(),
            nn.Conv2D(channels // 4, channels, 1),
            nn.Hardsigmoid(),
        )

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return x * self.gate(x)


def separable(inputs: int, outputs: int, stride: int, excite: bool = False) -> nn.Layer:
    middle = [SqueezeExcite(inputs)] if excite else []
    return nn.Sequential(conv_bn(inputs, inputs, 3, stride, inputs), *middle, conv_bn(inputs, outputs, 1))


def network() -> nn.Layer:
    return nn.Sequential(
        conv_bn(3, 16, 3, stride=2),
        separable(16, 24, 1),
        separable(24, 32, 2),
        separable(32, 48, 1, excite=True),
        separable(48, 64, 2, excite=True),
        nn.AdaptiveAvgPool2D(1),
        nn.Flatten(),
        nn.Linear(64, len(ANGLES)),
    )


def train(model: nn.Layer, epochs: int = 12, batch: int = 32) -> None:
    images, labels = dataset(seed=0, count=6400)
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.01, epochs * len(images) // batch)
    optimizer = paddle.optimizer.AdamW(schedule, parameters=model.parameters())
    order = np.random.default_rng(0)
    for epoch in range(epochs):
        for chosen in order.permutation(len(images)).reshape(-1, batch):
            logits = model(paddle.to_tensor(images[chosen]))
            loss = nn.functional.cross_entropy(logits, paddle.to_tensor(labels[chosen]), label_smoothing=0.05)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            schedule.step()
        print(f"epoch {epoch + 1}: loss {float(loss):.3f}", flush=True)


def export(model: nn.Layer) -> None:
    for folder in ("model", "samples"):
        shutil.rmtree(HERE / folder, ignore_errors=True)
        (HERE / folder).mkdir()
    signature = [paddle.static.InputSpec([None, 3, SIZE, SIZE], "float32", "x")]
    paddle.jit.save(model, str(HERE / "model" / "inference"), signature)
    (HERE / "model" / "inference.pdiparams.info").unlink(missing_ok=True)
    (HERE / "model" / "inference.yml").write_text(INFERENCE_YML)
    rng = random.Random(2)
    for number in range(64):
        angle = rng.choice(ANGLES)
        render(rng, angle).save(HERE / "samples" / f"{number:02}_{angle}_degree.png", optimize=True)


def main() -> None:
    paddle.seed(0)
    model = network()
    train(model)
    classifier = nn.Sequential(model, nn.Softmax())
    classifier.eval()
    images, labels = dataset(seed=1, count=400)
    right = classifier(paddle.to_tensor(images)).numpy().argmax(1) == labels
    print(f"right on {right.mean():.1%} of {len(labels)} unseen images")
    export(classifier)


if __name__ == "__main__":
    main()
