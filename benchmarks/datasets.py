"""Seeded images of rendered text with their labels, and sentences. The same arguments give the same data."""

import json
import math
import random
import re
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter, ImageFont

WORDS = (  # noqa: SIM905
    "account address airport amount avenue balance battery bridge cable cafe central change city coffee "
    "company date delivery department east energy entrance exit express family floor fresh garden gate "
    "hotel invoice island kitchen label library market medical menu model museum north number office open "
    "order paper parking payment phone platform price product quality receipt river road sale school "
    "service shop south station street table ticket total travel valid water weight west window yellow"
).split()
SEED_STRIDE = 1_000_000
_REVIEW = (
    "the plot|her acting|this sequel|the ending|every scene|the music|its humour|the dialogue|the first hour",
    "is|feels|was|seems|turns out|is never|is rarely|remains",
    "quite|utterly|a little|oddly|too|wonderfully|painfully|mostly|almost",
    "dull|moving|clever|predictable|fresh|slow|charming|loud|honest|forgettable|strange|simple|brave|cheap",
)


def phrase(rng: random.Random, words: int) -> str:
    def word() -> str:
        if rng.random() < 0.2:
            return rng.choice([f"{rng.randrange(10_000)}", f"{rng.uniform(1, 99):.2f}"])
        return rng.choice([str.lower, str.title, str.upper])(rng.choice(WORDS))

    return " ".join(word() for _ in range(words))


def _colours(rng: random.Random) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Paper and ink."""
    light = tuple(rng.randrange(185, 256) for _ in range(3))
    dark = tuple(rng.randrange(0, 90) for _ in range(3))
    return (light, dark) if rng.random() < 0.75 else (dark, light)


def render_line(rng: random.Random) -> tuple[Image.Image, str]:
    font = ImageFont.load_default(rng.randrange(22, 44))
    text = phrase(rng, rng.randint(1, 2))
    left, top, right, bottom = (int(edge) for edge in font.getbbox(text))
    margin = rng.randrange(4, 10)
    paper, ink = _colours(rng)
    image = Image.new("RGB", (right - left + 2 * margin, bottom - top + 2 * margin), paper)
    bold = int(rng.random() < 0.3)
    ImageDraw.Draw(image).text((margin - left, margin - top), text, ink, font, stroke_width=bold)
    image = image.rotate(rng.uniform(-1.5, 1.5), Image.Resampling.BICUBIC, fillcolor=paper)
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 0.9))), text


def render_page(rng: random.Random) -> tuple[Image.Image, str]:
    """The label is in PaddleOCR's form. A box leaves a quarter of the font's size round its line."""
    paper, ink = _colours(rng)
    image = Image.new("RGB", (rng.randrange(480, 720), rng.randrange(480, 720)), paper)
    draw = ImageDraw.Draw(image)
    top, lines = rng.randrange(10, 60), []
    while top < image.height - 60:
        size = rng.randrange(18, 44)
        position = (rng.randrange(10, image.width // 3), top)
        text, font = phrase(rng, rng.randint(1, 4)), ImageFont.load_default(size)
        draw.text(position, text, ink, font)
        (x0, y0, x1, y1), room = draw.textbbox(position, text, font), size / 4
        x0, y0, x1, y1 = x0 - room, y0 - room, min(x1 + room, image.width), y1 + room
        lines.append((text, [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]))
        top += size + rng.randrange(14, 60)
        if rng.random() < 0.15:
            draw.line((0, top - 6, image.width, top - 6), ink)
    image = image.rotate(angle := rng.uniform(-4, 4), Image.Resampling.BICUBIC, fillcolor=paper)
    centre, turn = complex(*image.size) / 2, math.e ** (-1j * math.radians(angle))
    turned = [(text, [(complex(*p) - centre) * turn + centre for p in corners]) for text, corners in lines]
    boxes = [{"transcription": t, "points": [[round(p.real), round(p.imag)] for p in ps]} for t, ps in turned]
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 0.8))), json.dumps(boxes)


def make_images(folder: Path, kind: str, count: int, seed: int = 0, first: int = 0) -> str:
    """Add `count` "lines" or "pages" to the folder, and give the text of their label file."""
    folder.mkdir(parents=True, exist_ok=True)
    render, labels = render_line if kind == "lines" else render_page, ""
    for number in range(first, first + count):
        image, label = render(random.Random(seed * SEED_STRIDE + number))
        image.save(folder / f"rendered_{number:04}.png")
        labels += f"rendered_{number:04}.png\t{label}\n"
    return labels


def _review(rng: random.Random) -> str:
    def clause() -> str:
        return " ".join(rng.choice(choices.split("|")) for choices in _REVIEW)

    return rng.choice(["{0}.", "{0}, but {1}.", "Although {0}, {1}.", "{0} and {1}!"]).format(
        clause(), clause()
    )


def sentences(count: int, seed: int = 0) -> list[str]:
    """No two alike. Half are made-up remarks on films, and half are from Python's own manual."""
    from pydoc_data.topics import topics

    prose = re.findall(r"(?<=\. )[A-Z][a-z ,'-]{30,140}\.", " ".join(" ".join(topics.values()).split()))
    rng = random.Random(seed)
    reviews = list(dict.fromkeys(_review(rng) for _ in range(count)))[: count // 2]
    found = reviews + rng.sample(sorted(set(prose)), count - len(reviews))
    return rng.sample(found, count)
