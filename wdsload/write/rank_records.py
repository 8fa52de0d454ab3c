"""How far each rank has come with its part of a write. Only that rank writes its record."""

import dataclasses
import logging
from dataclasses import dataclass, field
from typing import Any

from wdsload.errors import DataError
from wdsload.format.checked_json import read_if_whole, seal, unseal
from wdsload.storage import urls
from wdsload.write import lease
from wdsload.write.folder import Folder
from wdsload.write.journal import OpenWrite

log = logging.getLogger("wdsload")


@dataclass
class RankRecord:
    """The record's format has the version of the journal that names it."""

    holder: str  # the rank's presence
    process: str
    state: str = "writing"  # or "failed", or "closed"
    entries: list[dict[str, Any]] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)

    def is_lost(self) -> bool:
        """Whether its rank is known to have ended without a part."""
        is_dead = self.state == "writing" and lease.is_alive(self.holder.encode()) is False
        return is_dead or self.state == "failed"


def is_closed(part: RankRecord | None) -> bool:
    return part is not None and part.state == "closed"


class RankRecords:
    def __init__(self, folder: Folder, write: OpenWrite) -> None:
        self._folder = folder
        ranks = range(write.world_size if write.world_size > 1 else 0)
        self._names = [f".wdsload-{write.id}.rank{rank}" for rank in ranks]
        self._awaited = f".wdsload-{write.id}.awaited"
        self.files = [*self._names, self._awaited] if ranks else []

    def read(self, rank: int) -> RankRecord | None:
        return self._read(self._names[rank])

    def _read(self, name: str) -> RankRecord | None:
        data = self._folder.read(name)
        try:
            return None if data is None else RankRecord(**unseal(data))
        except (ValueError, TypeError):
            url = urls.redact(self._folder.url_of(name))
            raise DataError(f"{url} is damaged. Delete it, and start the job again.") from None

    def store(self, rank: int, part: RankRecord) -> None:
        self._folder.write(self._names[rank], seal(dataclasses.asdict(part)))

    def each(self) -> list[RankRecord | None]:
        return list(self._folder.each(self._read, self._names).values())

    def present(self) -> list[RankRecord]:
        return list(filter(None, self.each()))

    def awaited(self) -> int:
        """A rank that had not closed when all parts were last read. Until it has, none need be."""
        note = read_if_whole(self._folder.store, self._folder.url_of(self._awaited))
        return note["rank"] if note else len(self._names) - 1

    def wait_for(self, rank: int) -> None:
        self._folder.write(self._awaited, seal({"rank": rank}))


def superseded_with(folder: Folder, dead: OpenWrite) -> list[dict[str, str]]:
    """The runs whose late ranks must learn that their other parts are gone."""
    closed = sum(part.state == "closed" for part in RankRecords(folder, dead).present())
    if closed:
        log.warning(
            "An earlier run left %d of its %d parts of %s, which are dropped. If they are of "
            "this run, start it again and give all its ranks the same job=.",
            *(closed, dead.world_size, dead.place(folder)),
        )
    return dead.superseded + [dead.run] * ("job" in dead.run and closed > 0)


def holders_at_work(folder: Folder, write: OpenWrite) -> list[str]:
    """The presences that have not said that they are done with this write."""
    if write.holder is None:
        return []
    states = {write.holder: "writing"}
    states |= {part.holder: part.state for part in RankRecords(folder, write).present()}
    return [holder for holder, state in states.items() if state == "writing"]
