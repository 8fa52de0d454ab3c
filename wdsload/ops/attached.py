"""The operation of `attach`. The feed has already looked the values up."""

from collections.abc import Sequence

from wdsload.ops.chunk_values import Values
from wdsload.ops.operation import Chunk, Operation
from wdsload.read.feed import Explanation
from wdsload.spec.stages import Attach, Stage


class AddAttached(Operation):
    def __init__(self, stage: Attach, earlier: Sequence[Stage]) -> None:
        self._stage = stage
        self._first = sum(len(each.names) for each in earlier if isinstance(each, Attach))
        # A value that it replaces must not be written straight into the batch.
        self.inputs = self.outputs = frozenset(stage.names)

    def run(self, chunk: Chunk, values: Values) -> Values:
        assert chunk.samples.attached is not None
        found = chunk.samples.attached[:, self._first :].T.tolist()
        return values | dict(zip(self._stage.names, found, strict=False))

    def explain(self) -> Explanation:
        pairs = zip(self._stage.names, self._stage.columns, strict=True)
        return [("attach", f"{name!r} from the column {column}") for name, column in pairs]
