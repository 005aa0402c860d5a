/* The request server. A port's main loop passes it every received byte. */
#pragma once

#include <stddef.h>

#include "generated/protocol.h"

void server_receive(const uint8_t *bytes, size_t count);

/* One valid request, and the buffer for its reply. */
typedef struct {
    MessageKind kind;
    const Request *request;
    size_t request_words;
    Reply *reply;
    size_t reply_words;
} Transaction;
