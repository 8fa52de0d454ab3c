"""Make small videos and sounds, and decode them with PyAV alone."""

import io
from fractions import Fraction

import av
import numpy as np

OPEN_GOP = {"x264-params": "keyint=10:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
CLOSED_GOP = {"x264-params": "keyint=10:bframes=3:b-adapt=0:scenecut=0"}


def pattern(number, size):
    rows, columns = np.mgrid[: size[1], : size[0]]
    waves = [
        np.sin((columns + 2 * number) / 7),
        np.cos((rows - number) / 9),
        0 * rows + number / 99,
    ]
    return (128 + 90 * np.stack(waves, -1).clip(-1, 1)).astype(np.uint8)


def tone(samples, channels):
    noise = np.random.default_rng(0).normal(0, 0.03, (channels, samples))
    return (0.3 * np.sin(np.arange(samples) ** 1.3 / 300) + noise).astype(np.float32)


def _add_sound(out, stream, values, start=0):
    context = stream.codec_context
    frame = av.AudioFrame.from_ndarray(values, "fltp", context.layout.name)
    frame.rate, frame.pts, frame.time_base = context.rate, start, Fraction(1, context.rate)
    return stream.encode(frame) + stream.encode()


def film(path, codec="libx264", options=CLOSED_GOP, *, times=range(0, 5000, 100), **more):
    """`times` are in milliseconds. Other arguments set the stream's size, sound or attributes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    size, sound, turn = more.pop("size", (64, 48)), more.pop("sound", None), more.pop("turn", 0)
    with av.open(path, "w") as out:
        rate = 25 if codec == "mpeg2video" else 10
        tick = Fraction(1, 1000 if path.suffix in (".mp4", ".mkv", ".webm") else rate)
        video = out.add_stream(codec, rate, dict(options), time_base=tick)
        for name, value in {"width": size[0], "height": size[1], "thread_count": 1, **more}.items():
            setattr(video.codec_context, name, value)
        if turn:
            video.set_display_rotation(turn)
        packets = []
        if sound:
            track = out.add_stream(sound, 48000, layout="mono")
            packets += _add_sound(out, track, tone(48 * (times[-1] + 100), 1))
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(pattern(number, size))
            frame.pts, frame.time_base = round(time / tick / 1000), tick
            packets += video.encode(frame)
        out.mux(packets + video.encode())
    return path


def recording(path, codec, rate=44100, channels=2, seconds=4.3, bit_rate=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", container_options=options) as out:
        layout = "stereo" if channels == 2 else "mono"
        stream = out.add_stream(codec, rate, layout=layout, bit_rate=bit_rate)
        out.mux(_add_sound(out, stream, tone(round(rate * seconds), channels)))
    return path


def frames_of(data):
    """Each frame's seconds from the first, and its RGB pixels."""
    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        frames = list(container.decode(video=0))
    times = np.array([frame.time or 0 for frame in frames])
    return times - times[0], np.stack([f.to_ndarray(format="rgb24", threads=1) for f in frames])


def samples_of(data):
    """float32 [channels, time]."""
    with av.open(io.BytesIO(data)) as container:
        container.streams.audio[0].codec_context.thread_count = 1
        floats = av.AudioResampler("fltp")
        parts = [each for frame in container.decode(audio=0) for each in floats.resample(frame)]
    return np.concatenate([part.to_ndarray() for part in parts], axis=1)


def decibels(ours, theirs):
    return 10 * np.log10(255**2 / (1e-9 + np.mean(np.square(ours - theirs.astype(np.float32)))))
