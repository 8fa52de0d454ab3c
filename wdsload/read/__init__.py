"""Feeds give the steps of a pass, with their bytes. They run no operation and import no torch."""

from wdsload.read.feed import Feed, RankShare
from wdsload.read.indexed import IndexedFeed
from wdsload.read.stream.feed import StreamedFeed
from wdsload.spec.definition import Definition


def feed_for(definition: Definition, share: RankShare) -> Feed:
    if definition.streams:
        return StreamedFeed(definition, share, definition.streams)
    return IndexedFeed(definition, share)
