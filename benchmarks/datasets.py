"""Seeded images of rendered text, to add to the few real ones. The same arguments give the same files."""

import random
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


def render_line(rng: random.Random) -> Image.Image:
    font = ImageFont.load_default(rng.randrange(22, 44))
    text = phrase(rng, rng.randint(1, 2))
    left, top, right, bottom = (int(edge) for edge in font.getbbox(text))
    margin = rng.randrange(4, 10)
    paper, ink = _colours(rng)
    image = Image.new("RGB", (right - left + 2 * margin, bottom - top + 2 * margin), paper)
    bold = int(rng.random() < 0.3)
    ImageDraw.Draw(image).text((margin - left, margin - top), text, ink, font, stroke_width=bold)
    image = image.rotate(rng.uniform(-1.5, 1.5), Image.Resampling.BICUBIC, fillcolor=paper)
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 0.9)))


def render_page(rng: random.Random) -> Image.Image:
    paper, ink = _colours(rng)
    image = Image.new("RGB", (rng.randrange(480, 720), rng.randrange(480, 720)), paper)
    draw = ImageDraw.Draw(image)
    top = rng.randrange(10, 60)
    while top < image.height - 60:
        size = rng.randrange(18, 44)
        position = (rng.randrange(10, image.width // 3), top)
        draw.text(position, phrase(rng, rng.randint(1, 4)), ink, ImageFont.load_default(size))
        top += size + rng.randrange(14, 60)
        if rng.random() < 0.15:
            draw.line((0, top - 6, image.width, top - 6), ink)
    image = image.rotate(rng.uniform(-4, 4), Image.Resampling.BICUBIC, fillcolor=paper)
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 0.8)))


def make_lines(folder: Path, count: int, seed: int = 0) -> None:
    """Add `count` cropped lines of text to the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        render_line(random.Random(seed * SEED_STRIDE + number)).save(folder / f"rendered_{number:04}.png")


def make_pages(folder: Path, count: int, seed: int = 0) -> None:
    """Add `count` pages of text to the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        render_page(random.Random(seed * SEED_STRIDE + number)).save(folder / f"rendered_{number:04}.png")
