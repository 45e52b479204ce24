"""Pack every verified binary into one bundle, with its manifest and a report."""

from htpforge import Context, Input, Output, UserError, stage
from htpforge.release.app.examples import EXAMPLES
from htpforge.schemas import load


@stage(
    inputs={
        "accuracy": Input("accuracy", many=True, companions=("context", "app", "tokenizer")),
        "profile": Input("profile", many=True, optional=True),
        "files": Input(optional=True, many=True),
    },
    outputs={
        "bundle": Output("{name}.tar.gz", "bundle"),
        "manifest": Output("manifest.json", "manifest"),
        "report": Output("report.html", "report"),
    },
    options=load("stages/release"),
    packages=["jinja2"],
    tools=lambda options: {f"example {file.name}": file for file in EXAMPLES},
    gathers_all=True,
    provenance=True,
    deliverable=True,
    why_varies="The pipeline's name or a stage's needs may have changed. `htpforge diff` compares bundles.",
)
def release(ctx: Context) -> None:
    import json

    from htpforge.release.bundle import Verified, json_bytes, write_bundle
    from htpforge.release.report import render_report

    tasks = ctx.provenance["tasks"]
    needed = {name for task in tasks if task["uses"] != "profile" for name in task["needs"]}
    by_way_of = {name for task in tasks if task["name"] in needed for name in task["needs"]}
    for task in tasks:
        if task["uses"] == "htp_compile" and task["name"] not in needed | by_way_of:
            raise UserError(
                f"{task['name']} is not verified, so it cannot be released.",
                f"Add a stage with `uses: verify` and `needs: [{task['stage']}]`, and need that instead.",
            )
    profiles = [json.loads(found.path.read_bytes()) for found in ctx.artifacts["profile"]]
    binaries = []
    for found in ctx.artifacts["accuracy"]:
        given = {name: each.path for name, each in found.companions.items()}
        parts = [each.files for name, each in found.companions.items() if name.split(".")[0] == "context"]
        beside = given.get("app"), given.get("tokenizer")
        own = [Verified(found.stage, found.axes, files, found.path, profiles, *beside) for files in parts]
        binaries += sorted(own, key=lambda binary: binary.part)
    extras = [(found.variant, file) for found in ctx.artifacts["files"] for file in found.files.values()]
    extras += [("", file) for file in ctx.options["files"]]
    manifest = write_bundle(
        ctx.outputs["bundle"],
        binaries,
        name=ctx.provenance["name"],
        version=ctx.options.get("version"),
        extras=extras,
        tasks=tasks,
    )
    ctx.outputs["manifest"].write_bytes(json_bytes(manifest))
    ctx.outputs["report"].write_bytes(render_report(manifest, [b.accuracy for b in binaries]).encode())
