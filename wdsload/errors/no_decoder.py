"""The error for a file that is intact, but of a kind that we cannot decode."""

from wdsload.errors import DataError

# A bad sample's cause travels as text. One that says this is not told to be mended.
INTACT = "the data is intact"


class NoDecoderError(DataError):
    """A bad sample when loading. `pack`, `verify` and `preview` take the file as intact."""

    def __init__(self, what: str, example: str, size: tuple[int, int] = (0, 0)) -> None:
        super().__init__(
            f"{INTACT}, but it is {what}. Give decode a function of its bytes, as in {example}"
        )
        self.what, self.example, self.size = what, example, size

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return NoDecoderError, (self.what, self.example, self.size)
