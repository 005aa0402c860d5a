/* Handlers for the requests that require a rig. */
#pragma once

#include <stdbool.h>

#include "core/server.h"

/* A new session addresses the live control loop. */
void rig_begin_session(void);

bool rig_is_driving(void);

ErrorCode rig_handle_request(Transaction *transaction);
