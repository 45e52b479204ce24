"""How a stage type is declared, and what it is handed when it runs."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from htpforge.errors import BuildWarning, UserError

Options = dict[str, Any]
Progress = Callable[[str, int, int], None]

NOTE = "htpforge-note: "
"""Starts the line of a log that the build's summary shows."""

MEASUREMENT = "measurement"
"""The output of a stage type's `measure`, and the input that brings it to the stage itself."""


class OptionError(UserError):
    """A UserError that is shown at an option's line. `option` is its name, or a path such as `shapes.x`."""

    def __init__(self, option: str, message: str, fix: str = "") -> None:
        super().__init__(message, fix)
        self.args = (option, message, fix)
        self.option = option


@dataclass(frozen=True)
class Input:
    """An input of a stage type.

    type:       filled from the nearest upstream stage that gives this type; None for a path or URL only.
    optional:   may stay unfilled.
    many:       takes one artifact for each gathered variant.
    companions: types that come along with each artifact, from that artifact's own nearest ancestors.
                Where those were gathered there is one for each variant, as `samples.320`.
    when:       given the options, says whether the input is wanted at all.
    related:    given the path of an input that is one file, names the other files that the stage may read
                because of it (ONNX external data, say). They join the key, and so does their absence.
    """

    type: str | None = None
    optional: bool = False
    many: bool = False
    companions: tuple[str, ...] = ()
    when: Callable[[Options], bool] | None = None
    related: Callable[[Path], Iterable[Path]] | None = None


@dataclass(frozen=True)
class Output:
    """A file or folder that a stage writes. Outputs of one type travel together, as one artifact.

    each: a task that gathers writes one for each gathered variant. Output `wrapper`, file `model_ctx.onnx`,
          becomes `wrapper.320`, file `model_ctx.320.onnx`.
    when: given the options, says whether the stage writes it at all.
    refers_to: other outputs that this file names, such as a model's weights. They lie beside it wherever it
          is an input, but are not among that input's `files`.
    minor: `{stage: NAME}` without an `output` never means this one.
    varies: it differs from run to run, as measured times do, so neither the lock nor provenance records it.

    `{name}` in `file` stands for the pipeline's name.
    """

    file: str
    type: str | None = None
    each: bool = False
    when: Callable[[Options], bool] | None = None
    refers_to: tuple[str, ...] = ()
    minor: bool = False
    varies: bool = False


@dataclass(frozen=True)
class Artifact:
    """A filled input. Its files are only to be read.

    files:   by the producer's output names, in declared order. A path or URL gives one entry.
    axes:    the gathered axes that tell it from the others of a `many` input, each with its value's name.
    stage:   the producing stage; set only for a stage type that gathers everything.
    """

    files: Mapping[str, Path]
    axes: Mapping[str, str] = field(default_factory=dict)
    stage: str = ""
    companions: Mapping[str, "Artifact"] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        """The first, and usually only, file."""
        return next(iter(self.files.values()))

    @property
    def variant(self) -> str:
        return "-".join(self.axes.values())


@dataclass(frozen=True)
class Planned:
    """An upstream task as the plan has it, for a stage type's `check`."""

    stage: str
    uses: str
    options: Mapping[str, Any]


def no_progress(label: str, done: int, total: int) -> None:
    pass


@dataclass(frozen=True)
class Context:
    """What a stage is given. All that it says about inputs and options is in the task's key.

    options:    checked, with the schema's defaults. A string of `"format": "path"` arrives as a Path, and
                one of `"format": "function"` (`file.py:name`) as that function; their files are in the key.
    outputs:    scratch paths, moved into place on success.
    provenance: for a stage type that asks for it, `{"name": the pipeline's, "tasks": [...]}` with each
                upstream task's `name`, `stage`, `uses`, `needs`, `options`, `tools`, and the sha256 of its
                `sources` (by path as written, or URL), `inputs` and `outputs`.
    progress:   call with (label, done, total) to drive the progress bar. What a stage prints goes to its log.
    evidence:   for a stage type with `measure`, an empty folder. If the stage then raises UserError, the
                files in it take the place of its outputs in artifacts/.
    """

    artifacts: Mapping[str, Sequence[Artifact]]
    options: Options
    outputs: Mapping[str, Path]
    provenance: Mapping[str, Any] = field(default_factory=dict)
    progress: Progress = no_progress
    evidence: Path | None = None

    def note(self, text: str) -> None:
        """Give the task one short line, such as its main figure, in the build's summary."""
        print(NOTE + " ".join(text.split()))

    def warn(self, text: str) -> None:
        """Tell the user of something that does not stop the build, whenever this result is used."""
        warnings.warn(text, BuildWarning, stacklevel=2)

    @property
    def inputs(self) -> dict[str, Path]:
        """The first file of each filled input."""
        return {name: found[0].path for name, found in self.artifacts.items() if found}


@dataclass(frozen=True)
class StageType:
    """What `stage` makes of a function; see there."""

    run: Callable[[Context], None]
    inputs: Mapping[str, Input]
    outputs: Mapping[str, Output]
    options: Mapping[str, Any]
    packages: tuple[str, ...]
    tools: Callable[[Options], Mapping[str, str | Path]] | None
    check: Callable[[Options, Sequence[Planned]], Options | None] | None
    gathers_all: bool
    provenance: bool
    gate: bool
    deliverable: bool
    freezable: bool
    predictable: bool
    why_varies: str
    measure: Callable[[Context], None] | None = None
    unmeasured: tuple[str, ...] = ()


def stage(
    *,
    inputs: Mapping[str, Input] | None = None,
    outputs: Mapping[str, Output],
    options: Mapping[str, Any] | None = None,
    packages: Sequence[str] = (),
    tools: Callable[[Options], Mapping[str, str | Path]] | None = None,
    check: Callable[[Options, Sequence[Planned]], Options | None] | None = None,
    gathers_all: bool = False,
    provenance: bool = False,
    gate: bool = False,
    deliverable: bool = False,
    freezable: bool = False,
    predictable: bool = False,
    why_varies: str = "",
    measure: Callable[[Context], None] | None = None,
    unmeasured: Sequence[str] = (),
) -> Callable[[Callable[[Context], None]], StageType]:
    """Declare a stage type.

    options:     a JSON Schema for `with`. Without one, the stage takes no options.
    packages:    installed distributions whose versions shape the output; they are in the key.
    tools:       given the options, other things that shape it: a version string, or a Path whose bytes count.
    check:       runs when the plan is made, with the options and all upstream tasks, nearest first. It raises
                 UserError or OptionError to refuse, and may return the options in a canonical spelling.
    gathers_all: one task takes every variant of every stage in `needs`.
    provenance:  fill `Context.provenance`, and put it in the key.
    gate:        it vouches for its inputs. When it fails, its earlier outputs and the release are removed.
    deliverable: its outputs are what a build is for, so they are never left in the shared cache.
    freezable:   `htpforge freeze` may keep its outputs in the repo.
    predictable: its options and sources decide its outputs but for the last bits, which `frozen/` ignores.
    why_varies:  the likely reason if its outputs differ between two machines.
    measure:     the slow first step of a gate. It writes `outputs["measurement"]`, which is kept, and which
                 the stage gets as `inputs["measurement"]`.
    unmeasured:  the options and inputs that `measure` is not given, such as thresholds. Tasks that differ
                 only in these share one measurement.
    """
    schema = options or {"type": "object", "additionalProperties": False}
    traits = gathers_all, provenance, gate or bool(measure), deliverable, freezable, predictable, why_varies
    return lambda run: StageType(
        run, inputs or {}, outputs, schema, tuple(packages), tools, check, *traits, measure, tuple(unmeasured)
    )
