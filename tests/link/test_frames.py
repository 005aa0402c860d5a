import zlib

from hypothesis import given
from hypothesis import strategies as st

from mpc2c.link.channel import SEQUENCE_MODULUS, Frame, FrameDecoder, encode_frame
from mpc2c.link.session import FirmwareDescription, JogResponse, SignalInfo

bodies = st.binary(max_size=600).map(lambda body: body[: len(body) // 4 * 4])
frames = st.builds(Frame, st.integers(0, 255), st.integers(0, SEQUENCE_MODULUS - 1), bodies)


def test_frame_encoding_matches_documentation():
    crc = zlib.crc32(bytes([1, 7, 0, 0])).to_bytes(4, "little")
    assert encode_frame(Frame(1, 7)) == bytes([0, 3, 1, 7, 1, 5, *crc, 0, 0])


@given(st.lists(st.tuples(st.binary(max_size=30), frames), max_size=4), st.integers(1, 50))
def test_decoder_finds_frames_in_noise_for_any_chunk_size(chunks, size):
    stream = b"".join(noise + encode_frame(frame) for noise, frame in chunks)
    decoder = FrameDecoder()
    decoded = [
        f
        for start in range(0, len(stream), size)
        for f in decoder.feed(stream[start : start + size])
    ]
    assert [frame for frame in decoded if frame] == [frame for _, frame in chunks]


@given(frames, st.data())
def test_corrupted_frame_never_decodes_as_another(frame, data):
    encoded = encode_frame(frame)
    index = data.draw(st.integers(0, len(encoded) - 1))
    corrupted = encoded[:index] + data.draw(st.binary(max_size=2)) + encoded[index + 1 :]
    assert set(FrameDecoder().feed(corrupted)) <= {None, frame}


def test_description_round_trips_through_json():
    inputs = (SignalInfo('θ "1"', "rad", 1e-9, None), SignalInfo("b", "", 0.5, (-3, 4)))
    description = FirmwareDescription(
        7, inputs, inputs[1:], 1, 2, 2, 1000, (5,), (JogResponse(0, 1, -2.5),)
    )
    assert FirmwareDescription.from_json(description.to_json()) == description
