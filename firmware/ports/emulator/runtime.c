/* The compiler's runtime support. Debian's libgcc leaves these to the ESP8266's ROM. */
#include <stddef.h>
#include <stdint.h>

void *memcpy(void *to, const void *from, size_t count) {
    for (size_t i = 0; i < count; i++) ((char *)to)[i] = ((const char *)from)[i];
    return to;
}

void *memset(void *to, int value, size_t count) {
    for (size_t i = 0; i < count; i++) ((char *)to)[i] = (char)value;
    return to;
}

/* In 16-bit halves, since this core's multiplier returns only the low 32 bits. */
uint64_t __umulsidi3(uint32_t a, uint32_t b) {
    uint32_t a_low = a & 0xFFFF, a_high = a >> 16, b_low = b & 0xFFFF, b_high = b >> 16;
    uint64_t middle = (uint64_t)(a_low * b_high) + a_high * b_low;
    return ((uint64_t)(a_high * b_high) << 32) + (middle << 16) + a_low * b_low;
}

uint64_t __muldi3(uint64_t a, uint64_t b) {
    uint32_t cross_terms = (uint32_t)a * (uint32_t)(b >> 32) + (uint32_t)(a >> 32) * (uint32_t)b;
    return __umulsidi3((uint32_t)a, (uint32_t)b) + ((uint64_t)cross_terms << 32);
}
