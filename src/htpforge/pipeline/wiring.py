"""Fills a task's inputs from the tasks upstream of it."""

from collections.abc import Iterable, Iterator, Mapping

from htpforge.api import Input, Output
from htpforge.errors import UserError
from htpforge.pipeline.model import Link, Task
from htpforge.pipeline.validation import choices


class Wiring:
    def __init__(self, tasks: Mapping[str, Task]) -> None:
        self.tasks = tasks
        self.types: dict[str, dict[str, str | None]] = {}  # Task -> output -> its type.
        self.declared: dict[tuple[str, str], Output] = {}  # By task and output; not for a command's.

    def levels(self, names: Iterable[str]) -> Iterator[list[Task]]:
        """These tasks, then those that they need, and so on."""
        level = list(dict.fromkeys(names))
        seen = set(level)
        while level:
            yield [self.tasks[name] for name in level]
            needs = dict.fromkeys(need for name in level for need in self.tasks[name].needs)
            level = [need for need in needs if need not in seen]
            seen.update(level)

    def _nearest(self, names: Iterable[str], type_: str) -> list[Task]:
        for level in self.levels(names):
            found = [task for task in level if type_ in self.types[task.name].values()]
            stages = list(dict.fromkeys(task.stage for task in found))
            if len(stages) > 1:
                raise _TieError(stages, type_)
            if found:
                return found
        return []

    def _of_type(self, producer: Task, type_: str) -> list[str]:
        return [name for name, given in self.types[producer.name].items() if given == type_]

    def _output(self, producer: Task, name: str) -> Output:
        return self.declared.get((producer.name, name)) or Output(name)

    def _beside(self, producer: Task, outputs: Iterable[str]) -> list[str]:
        referred = {other for name in outputs for other in self._output(producer, name).refers_to}
        return [name for name in producer.outputs if name in referred]

    def _link(self, task: Task, producer: Task, outputs: list[str], spec: Input, named: bool) -> Link:
        companions = {}
        for type_ in spec.companions:
            found = self._nearest([producer.name], type_)
            for other in found:
                apart = "-".join(value for axis, value in other.axes.items() if axis not in producer.axes)
                link = self._link(task, other, self._of_type(other, type_), Input(), named)
                companions[f"{type_}.{apart}" if len(found) > 1 else type_] = link
        return {
            "task": producer.name,
            "outputs": outputs,
            "beside": [name for name in self._beside(producer, outputs) if name not in outputs],
            "axes": {axis: value for axis, value in producer.axes.items() if axis not in task.axes},
            "stage": producer.stage if named else "",
            "companions": companions,
        }

    def by_type(self, task: Task, name: str, spec: Input, gathers_all: bool) -> list[Link]:
        """An input that the pipeline leaves to the nearest stage with its type."""
        if spec.type is None:
            return []
        starts = [[need] for need in task.needs] if gathers_all and spec.many else [task.needs]
        try:
            found = {p.name: p for start in starts for p in self._nearest(start, spec.type)}.values()
            return [self._link(task, p, self._of_type(p, spec.type), spec, gathers_all) for p in found]
        except _TieError as tie:
            stages, type_ = tie.args
            message = f"input {name} is ambiguous: {' and '.join(stages)} both give {type_}."
            raise UserError(
                message, f"Choose one, as in inputs: {{{name}: {{stage: {stages[0]}}}}}."
            ) from None

    def by_name(
        self, task: Task, producers: list[str], output: str | None, spec: Input, named: bool
    ) -> list[Link]:
        """An input given as `{stage, output}`."""
        links = []
        for producer in (self.tasks[name] for name in producers):
            types = self.types[producer.name]
            if output is not None:
                chosen = [name for name in types if output in (name, name.partition(".")[0])]
                if not chosen:
                    raise UserError(
                        f"{producer.stage} has no output {output}.", choices(output, types, "It has")
                    )
                if spec.type and types[chosen[0]] == spec.type:
                    chosen = self._of_type(producer, spec.type)
            else:
                chosen = self._of_type(producer, spec.type) if spec.type else []
                types = {n: t for n, t in types.items() if not self._output(producer, n).minor}
                if not chosen and len(types) != 1:
                    fix = f"Add output: with one of {', '.join(types)}." if types else "List it under needs."
                    raise UserError(f"{producer.stage} has {len(types)} outputs.", fix)
            try:
                links.append(self._link(task, producer, chosen or list(types), spec, named))
            except _TieError as tie:
                stages, type_ = tie.args
                raise UserError(f"{' and '.join(stages)} both give {producer.stage} its {type_}.") from None
        return links


class _TieError(Exception):
    """Several stages, equally near, give a type. Its arguments are those stages and the type."""
