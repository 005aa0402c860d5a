/* The generated controller, under names that do not depend on its prefix. */
#pragma once

#include <stdint.h>

#include "generated/state.h"

typedef int PolicyFunction(const int32_t *inputs, int32_t *outputs);
typedef int StepFunction(PolicyState *state, const int32_t *inputs, int32_t *outputs);

typedef struct {
    PolicyFunction *evaluate;
    int (*intact)(void);
    const char *description; /* JSON, padded with zeros to whole words */
    uint32_t description_words;
    /* Null if the controller has no state: `evaluate` is then its whole step. */
    int (*init)(PolicyState *state, const int32_t *inputs);
    StepFunction *step;
} Controller;

extern const Controller controller;
