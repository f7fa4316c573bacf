import io
import struct
import subprocess
import sys
import tracemalloc

import av
import numpy as np
import pytest
import soundfile

import mechinterp as mi
from mechinterp.store import audio as clips
from mechinterp.store.audio import SUFFIXES, clip_seconds, read_clip

RATE = 16_000
CODECS = {
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "flac": ("flac", "flac"),
    "m4a": ("ipod", "aac"),
    "aac": ("adts", "aac"),
    "aiff": ("aiff", "pcm_s16be"),
    "wav": ("wav", "pcm_s16le"),
}
# What an encoder may add to a clip, in seconds, without saying so.
PADDING_S = {"mp3": 0.034, "ogg": 0.016, "aac": 0.13, "m4a": 0.13}
ID3 = b"ID3\4\0\0\0\0\1\0" + b"\xff\xfb\x90\0" * 32  # its contents look like frames
ID3V1 = b"TAG" + b"x" * 125
PICTURE = np.random.default_rng(0).bytes(1 << 17)
APIC = b"APIC" + (len(PICTURE) + 14).to_bytes(4) + b"\0\0\0image/jpeg\0\3\0" + PICTURE
COVER = b"ID3\3\0\0\0\x08\0\x18" + APIC
APE_ITEM = struct.pack("<II", len(PICTURE), 2) + b"Cover Art (Front)\0" + PICTURE
APE = APE_ITEM.join(
    b"APETAGEX" + struct.pack("<4I8x", 2000, len(APE_ITEM) + 32, 1, flags << 28) for flags in (10, 8)
)


def tone(seconds=3.0, rate=RATE, pitch=440):
    time = np.arange(round(seconds * rate)) / rate
    hiss = 0.01 * np.random.default_rng(0).standard_normal(len(time))
    return (0.3 * np.sin(2 * np.pi * pitch * time) + hiss).astype("f")


def written(audio, format="WAV", subtype=None, rate=RATE, **options):
    soundfile.write(file := io.BytesIO(), audio, rate, subtype, format=format, **options)
    return file.getvalue()


class Pipe:
    def __init__(self, file):
        self.write = file.write


def encoded(kind, seconds=3.0, rate=RATE, pitch=440, channels=1, piped=False, **options):
    audio = np.tile(tone(seconds, rate, pitch), (channels, 1))
    if kind == "ogg":
        return written(audio.T, "OGG", rate=rate)
    file, (format, codec), layout = io.BytesIO(), CODECS[kind], ("mono", "stereo")[channels - 1]
    with av.open(Pipe(file) if piped else file, "w", format=format, container_options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(audio, "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def pitch_of(audio, rate):
    return round(np.abs(np.fft.rfft(audio)).argmax() * rate / len(audio), -1)


@pytest.fixture
def read(tmp_path):
    """Read these bytes as a clip, checking that `clip_seconds` agrees."""

    def clip(data, name="clip.wav"):
        (path := tmp_path / name).write_bytes(data)
        audio, rate = read_clip(path)
        assert (audio.dtype, clip_seconds(path)) == (np.float32, pytest.approx(len(audio) / rate, abs=1e-3))
        return audio, rate

    return clip


@pytest.mark.parametrize("channels", [1, 2, 6, 9])
@pytest.mark.parametrize(
    "kind",
    [
        *("WAV PCM_16", "WAV PCM_24", "WAV PCM_32", "WAV PCM_U8", "WAV FLOAT", "WAV DOUBLE", "WAV ULAW"),
        *("WAVEX PCM_24", "RF64 PCM_16", "W64 PCM_16", "NIST PCM_16", "CAF PCM_16", "AU PCM_16"),
        *("FLAC PCM_16", "FLAC PCM_24", "FLAC PCM_S8", "AIFF PCM_16", "AIFF PCM_S8", "AIFF FLOAT"),
    ],
)
def test_lossless_samples_equal_libsndfiles(read, kind, channels):
    channels = min(channels, 8) if "FLAC" in kind else channels
    data = written(np.random.default_rng(0).uniform(-1, 1, (70_002, channels)), *kind.split())
    audio, rate = read(data)
    assert rate == RATE
    assert (
        audio.tobytes() == soundfile.read(io.BytesIO(data), -1, 0, None, "float32", True)[0].mean(1).tobytes()
    )


@pytest.mark.parametrize("format", ["WAV", "FLAC"])
@pytest.mark.parametrize("samples", [1, 2, 15, 101, 4097])
def test_the_shortest_clips(read, format, samples):
    assert read(written(np.full(samples, 0.25), format))[0].tolist() == [0.25] * samples


def test_an_empty_wav_is_an_empty_clip(read):
    assert len(read(written(np.zeros(0)))[0]) == 0


@pytest.mark.parametrize("seconds", [0.3, 3.0])
@pytest.mark.parametrize("kind", [*CODECS, "ogg"])
def test_each_format_whatever_its_suffix(read, kind, seconds):
    audio, rate = read(encoded(kind, seconds))
    assert f".{kind}" in SUFFIXES
    assert 0 <= len(audio) / rate - seconds <= PADDING_S.get(kind, 0) + 1e-9
    assert (pitch_of(audio, rate), audio.std()) == (440, pytest.approx(0.2, abs=0.03))


@pytest.mark.parametrize("kind", ["mp3", "opus", "flac", "wav", "aiff", "m4a"])
def test_a_file_written_to_a_pipe_is_read_whole(read, kind):
    options = {"movflags": "empty_moov", "frag_duration": "500000"} if kind == "m4a" else {}
    audio, rate = read(encoded(kind, piped=True, **options))
    assert 3 <= len(audio) / rate <= (3.13 if kind in ("mp3", "m4a") else 3)


def test_a_variable_rate_mp3_with_no_length_is_read_whole(read):
    loud_then_silent = np.pad(tone(1), (0, 5 * RATE))
    data = written(loud_then_silent, "MP3", bitrate_mode="VARIABLE", compression_level=0.1)
    audio, rate = read(data.replace(b"Xing", bytes(4)))
    assert 6 <= len(audio) / rate < 6.2


@pytest.mark.parametrize("length", [0, 2_000_000_000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_wavs_placeholder_length_is_ignored(read, length):
    whole, size = written(np.pad(tone(), 9)), length.to_bytes(4, "little")
    assert np.array_equal(read(whole[:4] + size + whole[8:40] + size + whole[44:])[0], read(whole)[0])


@pytest.mark.parametrize("samples", [0, 1_000_000_000, 2**36 - 1])
def test_a_flacs_placeholder_length_is_ignored(read, samples):
    whole = written(tone(), "FLAC")
    fields = int.from_bytes(whole[18:26]) >> 36 << 36 | samples
    assert np.array_equal(read(whole[:18] + fields.to_bytes(8) + whole[26:])[0], read(whole)[0])


@pytest.mark.parametrize("kind", ["mp3", "ogg", "opus", "aac"])
def test_joined_files_are_read_in_order(read, kind):
    audio, rate = read(b"".join(encoded(kind, 1, pitch=pitch) for pitch in (300, 500, 700)))
    assert 3 <= len(audio) / rate <= 3 + 3 * PADDING_S.get(kind, 0)
    assert [pitch_of(third, rate) for third in np.array_split(audio, 3)] == [300, 500, 700]


def test_joined_vorbis_files_may_differ_in_quality(read):
    chunks = [written(tone(1), "OGG", compression_level=level) for level in (0.1, 0.9, 0.5)]
    audio, rate = read(b"".join(chunks))
    assert 3 <= len(audio) / rate <= 3 + 3 * PADDING_S["ogg"]
    assert [pitch_of(third, rate) for third in np.array_split(audio, 3)] == [440] * 3


@pytest.mark.parametrize(
    ("kind", "second"),
    [
        *((kind, {}) for kind in ("wav", "aiff", "flac", "m4a")),
        *((kind, {"rate": 48_000}) for kind in ("mp3", "ogg", "aac")),
        *((kind, {"channels": 2}) for kind in ("mp3", "ogg", "opus", "aac")),
    ],
)
def test_other_joins_are_refused(read, kind, second):
    with pytest.raises(mi.UserError, match="damaged"):
        read(encoded(kind, 1) + encoded(kind, 1, **second))


@pytest.mark.parametrize("seconds", [0.05, 20])
@pytest.mark.parametrize("rate", [8000, 22_050, 44_100, 48_000])
@pytest.mark.parametrize("mode", ["CONSTANT", "VARIABLE"])
def test_a_good_mp3_is_not_refused(read, mode, rate, seconds):
    data = written(tone(seconds, rate), "MP3", rate=rate, bitrate_mode=mode, compression_level=0.5)
    audio, _ = read(data)
    assert 0 <= len(audio) - round(seconds * rate) < 0.25 * rate
    for tagged in data + ID3V1, data + APE, COVER + data + APE + ID3V1:
        assert np.array_equal(read(tagged)[0], audio)


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("tag", [b"", ID3, ID3V1, ID3V1 + ID3], ids=["none", "ID3", "ID3v1", "both"])
def test_tags_between_mp3_chunks(read, tag, piped):
    chunk = encoded("mp3", 1, piped=piped, id3v2_version="0")
    assert len(read((chunk + tag) * 3)[0]) == 3 * len(read(chunk)[0])


@pytest.mark.parametrize("kind", ["mp3", "ogg", "flac", "wav", "m4a"])
@pytest.mark.parametrize("tail", [ID3V1, APE, bytes(300)], ids=["ID3v1", "APE", "zeros"])
def test_what_trails_a_file_is_not_audio(read, kind, tail):
    assert np.array_equal(read(encoded(kind) + tail)[0], read(encoded(kind))[0])


def test_metadata_need_not_be_utf8(read):
    whole, info = written(tone()), b"LIST\x12\0\0\0INFOINAM\6\0\0\0caf\xe9\0\0"
    assert len(read(whole[:36] + info + whole[36:])[0]) == len(read(whole + info)[0]) == 3 * RATE


@pytest.mark.parametrize("share", [0.51, 0.77, 0.995])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in (*CODECS, "ogg")),
        *((kind, {"piped": True}) for kind in ("mp3", "opus", "flac")),
        ("m4a", {"movflags": "empty_moov", "frag_duration": "500000"}),
    ],
)
def test_a_cut_off_file_is_refused(read, kind, options, share):
    whole = encoded(kind, **options)
    with pytest.raises(mi.UserError, match=r"clip\.wav.* cut off"):
        read(whole[: int(share * len(whole))])


@pytest.mark.parametrize("kind", ["wav", "aiff", "flac", "m4a", "ogg", "opus", "mp3"])
def test_a_cut_is_refused_wherever_it_falls(read, kind):
    size = len(whole := encoded(kind, 0.6))
    for cut in {*range(0, 120, 7), *range(0, size, size // 40), *range(size - 12, size)}:
        with pytest.raises(mi.UserError, match="cut off"):
            read(whole[:cut])


def test_a_cut_between_frames_or_pages_is_refused(read):
    mp3, ogg, flac = encoded("mp3"), encoded("opus"), encoded("flac")
    with av.open(io.BytesIO(mp3)) as container:
        half = mp3[: [packet.pos for packet in container.demux()][40]]
    for data in (
        half,
        half + mp3,
        ogg[: ogg.rindex(b"OggS")],
        ogg[: ogg.rindex(b"OggS")] + ogg,
        flac[: flac.rindex(flac[flac.index(b"\xff\xf8") :][:4])],
    ):
        with pytest.raises(mi.UserError, match="cut off"):
            read(data)


@pytest.mark.parametrize("filling", [b"", bytes(1001)], ids=["removed", "zeroed"])
@pytest.mark.parametrize(
    ("kind", "piped"),
    [(kind, False) for kind in ("mp3", "ogg", "opus", "flac", "m4a", "aac")]
    + [("mp3", True), ("flac", True)],
)
def test_a_hole_is_refused(read, kind, piped, filling):
    whole = encoded(kind, piped=piped)
    at = 2 * len(whole) // 3
    with pytest.raises(mi.UserError, match=r"damaged|cut off"):
        read(whole[:at] + filling + whole[at + 1001 :])


def test_audio_past_a_declared_length_is_not_dropped(read):
    whole = written(tone())
    for data in whole[:40] + (8000).to_bytes(4, "little") + whole[44:], encoded("flac") * 2:
        with pytest.raises(mi.UserError, match="damaged"):
            read(data)


@pytest.mark.parametrize("gains", [(1, -1), (1, -0.5), (1, 0), (0, 1), (1, 1, -1, -1, 0, 0)])
def test_channels_never_cancel(read, gains):
    audio, _ = read(written(tone()[:, None] * gains + 0.1, subtype="FLOAT"))
    np.testing.assert_allclose(audio - audio.mean(), np.abs(gains).mean() * tone(), atol=1e-3)


def test_samples_must_be_finite(read):
    with pytest.raises(mi.UserError, match="NaN or infinite"):
        read(written(np.array([0, np.nan, 0]), subtype="FLOAT"))


@pytest.mark.parametrize(
    "name", ["a:b.mp3", "-i.mp3", "take%d.png", "concat:a.mp3|a.mp3", "pipe:0", "é 声.mp3"]
)
def test_a_name_is_only_a_name(read, name, tmp_path, monkeypatch):
    read(encoded("flac", 2), "a.mp3")
    read(encoded("flac", 1), name)
    monkeypatch.chdir(tmp_path)
    assert len(read_clip((tmp_path / name).relative_to(tmp_path))[0]) == RATE


@pytest.mark.parametrize("name", ["list.wav", "list.m3u8"])
@pytest.mark.parametrize(
    "script",
    [
        "ffconcat version 1.0\nfile other.mp3\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{folder}/other.mp3\n#EXT-X-ENDLIST\n",
        "",
    ],
)
def test_a_playlist_is_not_followed(read, script, name, tmp_path, monkeypatch):
    read(encoded("mp3"), "other.mp3")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mi.UserError, match="Cannot read the clip"):
        read(script.format(folder=tmp_path).encode(), name)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    for path in tmp_path / "absent.wav", tmp_path:
        with pytest.raises(mi.UserError, match=f"Cannot read the clip .*{path.name}"):
            clip_seconds(path)


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("kind", ["mp3", "opus", "flac", "wav", "aac"])
def test_a_long_clip_is_refused_before_it_is_decoded(read, kind, piped, monkeypatch):
    monkeypatch.setattr(clips, "MAX_CLIP_S", 1)
    monkeypatch.setattr(np, "isfinite", None)  # which every decoded frame goes through
    with pytest.raises(mi.UserError, match="limit of 1 seconds"):
        read(encoded(kind, piped=piped))


def test_memory_does_not_grow_with_the_channels(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(120)[:, None] * np.array([1, -1] * 3, "f"), RATE)
    tracemalloc.start()
    audio, _ = read_clip(tmp_path / "a.wav")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * audio.nbytes


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_the_length_of_an_ordinary_clip_comes_from_its_header(tmp_path, name, monkeypatch):
    soundfile.write(tmp_path / name, tone(), RATE)
    monkeypatch.setattr(clips, "_frames", None)
    assert clip_seconds(tmp_path / name) == 3


def test_importing_and_help_need_no_ffmpeg():
    script = """
import sys
import mechinterp.store.audio
from mechinterp.cli.app import main
try:
    main()
finally:
    assert "av" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, "--help"], check=True, capture_output=True)
