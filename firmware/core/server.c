/* The request server. A retransmitted request gets the cached reply, and does not run again. */
#include "core/server.h"

#include "core/board.h"
#include "core/controller.h"
#include "core/frame.h"

#if HAS_RIG
#include "rig/requests.h"
#else
static void rig_begin_session(void) {}
static bool rig_is_driving(void) { return false; }
static ErrorCode rig_handle_request(Transaction *transaction) {
    (void)transaction;
    return ERROR_CODE_NO_RIG;
}
#endif

#define KIND_MASK ((1u << KIND_BITS) - 1)

static FrameDecoder decoder;
static Reply reply;
static bool has_session;
static struct {
    uint32_t header;
    uint8_t encoded[MAX_ENCODED_BYTES];
    size_t encoded_size;
} last_reply;

static ErrorCode handle_hello(Transaction *transaction) {
    has_session = true;
    rig_begin_session();
    transaction->reply->hello[0] = (DeviceInfo){
        .protocol_version = PROTOCOL_VERSION,
        .board = board_kind,
        .counter_mhz = board_get_counter_mhz(),
        .weights_intact = controller.intact() != 0,
        .description_words = controller.description_words,
    };
    transaction->reply_words = WORD_COUNT(DeviceInfo);
    return ERROR_CODE_NONE;
}

static ErrorCode handle_describe(Transaction *transaction) {
    const IndexRange *range = transaction->request->describe;
    if (transaction->request_words != WORD_COUNT(IndexRange)) return ERROR_CODE_MALFORMED;
    if (range->first > controller.description_words) return ERROR_CODE_MALFORMED;
    size_t word_count = controller.description_words - range->first;
    if (word_count > range->count) word_count = range->count;
    if (word_count > MAX_BODY_WORDS) word_count = MAX_BODY_WORDS;
    __builtin_memcpy(transaction->reply->words, controller.description + 4 * range->first,
                     4 * word_count);
    transaction->reply_words = word_count;
    return ERROR_CODE_NONE;
}

static ErrorCode handle_evaluate(Transaction *transaction) {
    size_t count = transaction->request_words / WORD_COUNT(InputVector);
    if (count * WORD_COUNT(InputVector) != transaction->request_words) return ERROR_CODE_MALFORMED;
    if (count > MAX_ITEMS(Evaluation)) return ERROR_CODE_MALFORMED;
    if (rig_is_driving()) return ERROR_CODE_MOTOR_RUNNING;
    for (size_t i = 0; i < count; i++) {
        const int32_t *inputs = transaction->request->evaluate[i].inputs;
        board_evaluate(NULL, inputs, &transaction->reply->evaluate[i]);
    }
    transaction->reply_words = count * WORD_COUNT(Evaluation);
    return ERROR_CODE_NONE;
}

/* Consecutive steps on one state, which the rig does not use. */
static ErrorCode handle_advance(Transaction *transaction) {
    static PolicyState state;
    size_t count = transaction->request_words / WORD_COUNT(StepRequest);
    if (count * WORD_COUNT(StepRequest) != transaction->request_words) return ERROR_CODE_MALFORMED;
    if (count > MAX_ITEMS(StepResult)) return ERROR_CODE_MALFORMED;
    if (rig_is_driving()) return ERROR_CODE_MOTOR_RUNNING;
    for (size_t i = 0; i < count; i++) {
        const StepRequest *request = &transaction->request->advance[i];
        StepResult *result = &transaction->reply->advance[i];
        if (STATE_WORDS && request->reset) controller.init(&state, request->inputs);
        Evaluation evaluation;
        board_evaluate(STATE_WORDS ? &state : NULL, request->inputs, &evaluation);
        __builtin_memcpy(result, &evaluation, sizeof evaluation); /* the same first fields */
        __builtin_memcpy(result->state, &state, sizeof result->state);
    }
    transaction->reply_words = count * WORD_COUNT(StepResult);
    return ERROR_CODE_NONE;
}

static ErrorCode dispatch_request(Transaction *transaction) {
    if (transaction->kind == MESSAGE_KIND_HELLO) return handle_hello(transaction);
    /* This error tells the host that the board has rebooted. */
    if (!has_session) return ERROR_CODE_NO_SESSION;
    if (transaction->kind == MESSAGE_KIND_DESCRIBE) return handle_describe(transaction);
    if (transaction->kind == MESSAGE_KIND_EVALUATE) return handle_evaluate(transaction);
    if (transaction->kind == MESSAGE_KIND_ADVANCE) return handle_advance(transaction);
    return rig_handle_request(transaction);
}

static void handle_frame(uint32_t header, size_t body_words) {
    if (header & REPLY_BIT) return; /* an echo of our own reply */
    Transaction transaction = {(MessageKind)(header & KIND_MASK), &decoder.frame.body, body_words,
                               &reply, 0};
    if (has_session && transaction.kind != MESSAGE_KIND_HELLO) {
        int32_t sequence_delta =
            (int32_t)((header & ~KIND_MASK) - (last_reply.header & ~KIND_MASK));
        if (header == last_reply.header) board_send(last_reply.encoded, last_reply.encoded_size);
        if (sequence_delta <= 0) return;
    }
    last_reply.header = header;
    ErrorCode error = dispatch_request(&transaction);
    if (error) {
        header = (header & ~KIND_MASK) | MESSAGE_KIND_REFUSED;
        reply.words[0] = error;
        transaction.reply_words = 1;
    }
    header |= REPLY_BIT;
    last_reply.encoded_size =
        frame_encode(header, reply.words, transaction.reply_words, last_reply.encoded);
    board_send(last_reply.encoded, last_reply.encoded_size);
}

/* Lets the host retransmit without waiting for its timeout. */
static void report_corrupt_frame(void) {
    uint8_t encoded[16];
    board_send(encoded, frame_encode(MESSAGE_KIND_DAMAGED | REPLY_BIT, reply.words, 0, encoded));
}

void server_receive(const uint8_t *bytes, size_t count) {
    for (size_t i = 0; i < count; i++) {
        size_t body_words = 0;
        FrameStatus status = frame_decode_byte(&decoder, bytes[i], &body_words);
        if (status == FRAME_VALID) handle_frame(decoder.frame.header, body_words);
        if (status == FRAME_CORRUPT) report_corrupt_frame();
    }
}
