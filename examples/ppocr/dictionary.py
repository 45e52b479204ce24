"""A stage type of this repo's own: the recognition model's characters, one a line."""

import yaml

from htpforge import Context, Input, Output, UserError, stage


@stage(inputs={"model": Input()}, outputs={"dictionary": Output("dictionary.txt")})
def dictionary(ctx: Context) -> None:
    folder = ctx.inputs["model"]
    for config in folder.rglob("inference.yml"):  # PP-OCRv5 lists them here.
        decoding = yaml.load(config.read_bytes(), yaml.BaseLoader).get("PostProcess", {})
        if characters := decoding.get("character_dict"):
            ctx.outputs["dictionary"].write_bytes("".join(f"{c}\n" for c in characters).encode())
            return
    files = [*folder.rglob("*dict*.txt"), *folder.rglob("*keys*.txt")]  # Older models have a file.
    if len(files) != 1:
        raise UserError(
            f"{folder}: it is no folder with a character_dict in inference.yml, or one dictionary file.",
            "Put the model's dictionary, such as ppocr_keys_v1.txt, in its folder.",
        )
    ctx.outputs["dictionary"].write_bytes(files[0].read_bytes())
