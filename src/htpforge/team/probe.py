"""A stage type that a worker runs first, to ask another's `tools` hook in a process of its own."""

import json
from pathlib import Path

from htpforge import Context, Output, stage
from htpforge.engine.store.content import Hasher, sha256_of
from htpforge.pipeline.stage_types import load_stage_type


@stage(outputs={"tools": Output("tools.json")})
def probe(ctx: Context) -> None:
    hook = load_stage_type(Path.cwd(), ctx.options["uses"]).tools
    hasher = Hasher(Path(ctx.options["hashes"]))

    def told(tool: str | Path) -> str:
        if not isinstance(tool, Path):
            return str(tool)
        return f"sha256:{sha256_of(hasher.snapshot(str(tool.absolute()), source=True).ref)}"

    found = {name: told(tool) for name, tool in (hook(ctx.options["options"]) if hook else {}).items()}
    hasher.save()
    ctx.outputs["tools"].write_text(json.dumps(found), encoding="utf-8")
