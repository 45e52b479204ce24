"""What htp_compile is asked for, checked against the chip and the libraries before anything slow runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from htpforge.api import OptionError, Options, Planned
from htpforge.errors import UserError
from htpforge.qnn.sdk import library
from htpforge.qnn.socs import FIRST_ARCH_WITH_16_BIT_WEIGHTS, Soc, Target, check_sharing, check_vtcm, find_soc

_TUNED_LEVELS = 3, 2  # Level 1 only saves compile time.


def check_target(options: Options, upstream: Sequence[Planned]) -> Options:
    """Gives the options in one spelling, so that two names of a chip share their results."""
    checked = dict(options)
    if not checked.get("tune"):
        checked = {"optimization": _TUNED_LEVELS[0]} | {k: v for k, v in checked.items() if k != "tune"}
    with _about("soc"):
        soc = find_soc(options["soc"])
        for task in upstream:
            if task.uses == "calibrate":
                _check_precision(soc, task)
    if options.get("backend") == "ort" and any(task.uses == "hf_to_onnx" for task in upstream):
        raise OptionError("backend", "backend: ort cannot compile a language model.", "Use backend: native.")
    if options.get("backend") == "ort" and any(task.options.get("cpu_fallback") is True for task in upstream):
        raise OptionError(
            "backend",
            "backend: ort compiles a model as one graph, but simplify has cpu_fallback: true.",
            "Use backend: native, or remove cpu_fallback.",
        )
    arch = str(checked.pop("arch", soc.arch)).lower().removeprefix("v")
    if arch != str(soc.arch):
        raise OptionError(
            "arch",
            f"{soc.name} has HTP architecture v{soc.arch}, but arch says v{arch}.",
            f"Drop arch, as the SoC decides it, or name a v{arch} chip (see `htpforge socs`).",
        )
    checked |= {"soc": soc.name, "vtcm_mb": int(options.get("vtcm_mb", soc.vtcm_mb))}
    with _about("vtcm_mb"):
        check_vtcm(soc, checked["vtcm_mb"])
    with _about("share_weights"):
        graphs = sum(1 + ("parts" in task.options) for task in upstream if task.uses == "qnn_codegen")
        check_sharing(soc, graphs * bool(options.get("share_weights")))
    if "sdk" in options or ("qnn_version" in options and library.is_installed()):
        from htpforge.qnn.sdk.process import Worker  # Not at the top: every doit run imports this module.

        with _about("sdk" if "sdk" in options else "qnn_version"), Worker(options.get("sdk")) as worker:
            release = worker.release()
        check_release(checked, release)
    return checked


def targets_of(options: Options) -> list[Target]:
    """What htp_compile may choose from. The first is its choice without `tune`, and wins a tie."""
    levels = [int(options["optimization"])] if "optimization" in options else _TUNED_LEVELS
    most = Target.of(options["soc"], options.get("vtcm_mb")).vtcm_mb
    sizes = [most, *(size for size in (8, 4, 2, 1) if size < most)]
    targets = [Target.of(options["soc"], size, level) for size in sizes for level in levels]
    return targets if options.get("tune") else targets[:1]


def check_release(options: Options, release: str) -> None:
    """A pin of `2.49` takes any 2.49.x."""
    pinned = options.get("qnn_version")
    if pinned and library.numbers(release)[: len(library.numbers(pinned))] != library.numbers(pinned):
        holder = f"the SDK in {options['sdk']}" if "sdk" in options else f"the installed {library.WHEEL}"
        raise OptionError(
            "qnn_version",
            f"qnn_version asks for QNN {pinned}, but {holder} has {release}.",
            library.how_to_get(pinned),
        )


def weights_beside(net: Path) -> Path:
    """Qualcomm's converter, like qnn_codegen, writes NAME.bin beside NAME_net.json."""
    return net.with_name(net.stem.removesuffix("_net") + ".bin")


def _check_precision(soc: Soc, task: Planned) -> None:
    precision = task.options.get("precision")
    asked = {f"precision: {precision}": precision}
    for name, override in (task.options.get("overrides") or {}).items():
        asked[f"precision: {override.get('precision')} for {name}"] = override.get("precision")
    if precision == "auto" and task.options.get("max_weight_bits") == 16:
        asked["max_weight_bits: 16"] = "w16a16"
    for words, value in asked.items():
        if value == "fp16" and not soc.fp16:
            lack = "has no fp16 support"
        elif value == "w16a16" and not soc.wide_weights:
            lack = f"is v{soc.arch} and has no 16-bit weights (they need v{FIRST_ARCH_WITH_16_BIT_WEIGHTS})"
        else:
            continue
        instead = "max_weight_bits: 8" if words.startswith("max") else "w8a16"
        raise UserError(
            f"{soc.name} {lack}, but {task.stage} asks for {words}.",
            f"Use {instead}, or drop {soc.name} from soc (in a matrix, `exclude` drops just this pair).",
        )


@contextmanager
def _about(option: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise OptionError(option, error.message, error.fix) from None
