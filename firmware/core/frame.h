/* Framing: a header word, a body and a CRC-32, COBS-encoded between zero bytes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "generated/protocol.h"

#define MAX_FRAME_BYTES (4 * (MAX_BODY_WORDS + 2))
#define MAX_ENCODED_BYTES (MAX_FRAME_BYTES + MAX_FRAME_BYTES / 254 + 4)

typedef struct {
    union {
        uint8_t bytes[MAX_FRAME_BYTES];
        struct {
            uint32_t header;
            Request body;
        } frame;
    };
    size_t length;
    uint8_t block_remaining; /* bytes until the next COBS code */
    bool zero_pending;       /* the current block ends in a zero, unless the frame ends there */
    bool started, overflowed;
} FrameDecoder;

typedef enum { FRAME_INCOMPLETE, FRAME_CORRUPT, FRAME_VALID } FrameStatus;

/* After FRAME_VALID, `frame` and `*body_words` are valid until the next call. */
FrameStatus frame_decode_byte(FrameDecoder *decoder, uint8_t byte, size_t *body_words);

/* Returns the number of bytes written to `encoded`. */
size_t frame_encode(uint32_t header, const uint32_t *body, size_t body_words, uint8_t *encoded);
