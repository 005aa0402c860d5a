/* Framing: a header word, a body and a CRC-32, COBS-encoded between zero bytes. */
#include "core/frame.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are sent in memory order");

#define COBS_FULL_BLOCK 0xFF
#define CRC_RESIDUE 0x2144DF1Cu /* the CRC of any bytes followed by their own CRC */

/* zlib's CRC-32, continued from `crc`, four bits at a time. */
static uint32_t update_crc32(uint32_t crc, const void *data, size_t count) {
    static const uint32_t nibble_table[16] = {
        0x00000000, 0x1DB71064, 0x3B6E20C8, 0x26D930AC, 0x76DC4190, 0x6B6B51F4,
        0x4DB26158, 0x5005713C, 0xEDB88320, 0xF00F9344, 0xD6D6A3E8, 0xCB61B38C,
        0x9B64C2B0, 0x86D3D2D4, 0xA00AE278, 0xBDBDF21C,
    };
    const uint8_t *bytes = data;
    crc = ~crc;
    for (size_t i = 0; i < count; i++) {
        crc ^= bytes[i];
        crc = (crc >> 4) ^ nibble_table[crc & 15];
        crc = (crc >> 4) ^ nibble_table[crc & 15];
    }
    return ~crc;
}

static void append_byte(FrameDecoder *decoder, uint8_t byte) {
    if (decoder->length < MAX_FRAME_BYTES) {
        decoder->bytes[decoder->length++] = byte;
    } else {
        decoder->overflowed = true;
    }
}

static FrameStatus finish_frame(FrameDecoder *decoder, size_t *body_words) {
    size_t length = decoder->length;
    bool is_complete =
        !decoder->overflowed && !decoder->block_remaining && length >= 8 && length % 4 == 0;
    decoder->length = decoder->block_remaining = 0;
    decoder->started = decoder->overflowed = decoder->zero_pending = false;
    if (!is_complete || update_crc32(0, decoder->bytes, length) != CRC_RESIDUE) {
        return FRAME_CORRUPT;
    }
    *body_words = length / 4 - 2;
    return FRAME_VALID;
}

FrameStatus frame_decode_byte(FrameDecoder *decoder, uint8_t byte, size_t *body_words) {
    if (byte == 0) return decoder->started ? finish_frame(decoder, body_words) : FRAME_INCOMPLETE;
    decoder->started = true;
    if (decoder->block_remaining) {
        append_byte(decoder, byte);
        decoder->block_remaining--;
    } else {
        if (decoder->zero_pending) append_byte(decoder, 0);
        decoder->zero_pending = byte != COBS_FULL_BLOCK;
        decoder->block_remaining = byte - 1;
    }
    return FRAME_INCOMPLETE;
}

typedef struct {
    uint8_t *code, *next;
} CobsEncoder;

static void end_block(CobsEncoder *encoder) {
    *encoder->code = (uint8_t)(encoder->next - encoder->code);
    encoder->code = encoder->next++;
}

static void encode_bytes(CobsEncoder *encoder, const void *data, size_t count) {
    const uint8_t *bytes = data;
    for (size_t i = 0; i < count; i++) {
        if (bytes[i]) *encoder->next++ = bytes[i];
        if (!bytes[i] || encoder->next - encoder->code == COBS_FULL_BLOCK) end_block(encoder);
    }
}

size_t frame_encode(uint32_t header, const uint32_t *body, size_t body_words, uint8_t *encoded) {
    uint32_t crc = update_crc32(update_crc32(0, &header, 4), body, 4 * body_words);
    CobsEncoder encoder = {encoded + 1, encoded + 2};
    encode_bytes(&encoder, &header, 4);
    encode_bytes(&encoder, body, 4 * body_words);
    encode_bytes(&encoder, &crc, 4);
    end_block(&encoder);
    /* The leading zero terminates any noise. The trailing zero is doubled in case one is lost. */
    encoded[0] = encoder.code[0] = encoder.code[1] = 0;
    return (size_t)(encoder.code + 2 - encoded);
}
