"""The child process that holds libGenie. It reads one request as JSON, and writes the answer as it comes."""

import ctypes
import json
import os
import sys
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_uint32, c_void_p
from typing import Any

CONTEXT_FULL = 4


def answer(folder: str) -> None:
    """Text is answered with text, and a list of tokens with one token a line."""
    request, replies = json.load(sys.stdin), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # The libraries print.
    genie, config, dialog = ctypes.CDLL(os.path.join(folder, "libGenie.so")), c_void_p(), c_void_p()

    def call(function: str, *arguments: Any) -> None:
        if status := getattr(genie, function)(*arguments):
            print(f"{function} gave status {status}.", file=sys.stderr, flush=True)
            os._exit(CONTEXT_FULL if status == CONTEXT_FULL else 1)

    def write(data: bytes) -> None:
        try:
            replies.write(data)
        except OSError:  # Nobody listens any more.
            os._exit(0)

    def on_text(text: bytes | None, code: int, user: int) -> None:
        write(text or b"")

    def on_tokens(tokens: Any, count: int, code: int, user: int) -> None:
        write(b"".join(b"%d\n" % token for token in tokens[:count]))

    call("GenieDialogConfig_createFromJson", json.dumps(request["config"]).encode(), byref(config))
    call("GenieDialog_create", config, byref(dialog))
    if isinstance(prompt := request["prompt"], str):
        callback = CFUNCTYPE(None, c_char_p, c_int, c_void_p)(on_text)
        call("GenieDialog_query", dialog, prompt.encode(), 0, callback, None)
    else:
        callback = CFUNCTYPE(None, POINTER(c_uint32), c_uint32, c_int, c_void_p)(on_tokens)
        call(
            "GenieDialog_tokenQuery",
            dialog,
            (c_uint32 * len(prompt))(*prompt),
            len(prompt),
            0,
            callback,
            None,
        )
    os._exit(0)
