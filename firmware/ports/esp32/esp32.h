/* The ESP32 port, written against ESP-IDF 4.4. Both functions run in Arduino's task, on core 1. */
#pragma once

void esp32_start(void);

/* Waits briefly for bytes from the host, and handles its requests. */
void esp32_serve(void);
