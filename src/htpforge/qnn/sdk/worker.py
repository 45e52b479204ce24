"""The child process that holds the QNN libraries: it answers `process.Worker`'s calls, one at a time."""

import os
import pickle
import select
import signal
import threading

from htpforge.allocator import keep_freed_memory, reserve_heap
from htpforge.qnn.sdk import capi, native


def serve(folder: str, is_early: bool) -> None:
    import resource  # Not on Windows, where this module is imported but never run.

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what an interrupt means.
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # The libraries print; that must not reach the replies.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    keep_freed_memory()
    reserve_heap(fault_in=is_early)
    library = native.Library(folder)
    while requests.peek(1):
        method, arguments = pickle.load(requests)
        try:
            reply = "done", getattr(library, method)(*arguments)
        except native.CallError as error:
            reply = "refused", (*error.args, library.subject, library.messages)
        except capi.UnknownLayoutError as error:
            reply = "layout", str(error)
        except OSError as error:
            reply = "load", str(error)
        except ValueError as error:
            reply = "value", str(error)
        pickle.dump(reply, replies)
        replies.flush()
    os._exit(0)


def _exit_with_parent() -> None:
    """A long compile must not outlive a parent that was killed."""
    poller = select.poll()
    poller.register(0, select.POLLHUP)
    poller.poll()
    os._exit(0)
