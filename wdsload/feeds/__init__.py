"""Feeds give the steps of a pass, with their bytes. They run no operation and import no torch."""

from wdsload.feeds.blended import BlendedFeed
from wdsload.feeds.feed import Feed, RankShare
from wdsload.feeds.indexed import IndexedFeed
from wdsload.feeds.streamed import StreamedFeed
from wdsload.spec.definition import Definition


def feed_for(definition: Definition, share: RankShare) -> Feed:
    if definition.streams:
        return StreamedFeed(definition, share, definition.streams)
    return (BlendedFeed if definition.blend else IndexedFeed)(definition, share)
