/* All that is taken from Arduino: its two entry points, which it links by their C++ names. */
extern "C" {
#include "ports/esp32/esp32.h"
}

void setup() { esp32_start(); }

void loop() { esp32_serve(); }
