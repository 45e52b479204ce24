"""`doit dumpdb` asks no loader, so it is wrapped. In other projects it is doit's own."""

from typing import Any

from doit import cmd_dumpdb
from doit.exceptions import InvalidCommand


class DumpDB(cmd_dumpdb.DumpDB):
    def execute(self, opt_values: dict[str, Any], pos_args: list[str]) -> Any:
        if self.config.get("GLOBAL", {}).get("loader") == "htpforge":
            raise InvalidCommand(
                "htpforge keeps no doit database. See `htpforge status` and `htpforge cache`."
            )
        return super().execute(opt_values, pos_args)
