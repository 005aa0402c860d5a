/* Reset, semihosting, and the bridge from this target's call0 C to the ESP32's windowed kernel. */

#define PS_RUNNING 0x4000f /* windows on, interrupts masked, EXCM clear (loops need that) */

    .section .text.start, "ax"
    .align 4
.Lstack:   .long _stack_top
.Lrunning: .long PS_RUNNING
.Lmain:    .long main

    .global _start
_start:
    l32r   a1, .Lstack
    l32r   a2, .Lrunning
    wsr    a2, ps
    rsync
    l32r   a2, .Lmain
    callx0 a2

/* SIMCALL takes its arguments, and gives its two results, where a C function does. */
    .align 4
    .global semihost
semihost:
    .byte  0x00, 0x51, 0x00 /* SIMCALL, which LLVM 22 does not know */
    ret

/* int call_and_count_ticks(first, second, third, function, uint32_t *ticks) */
    .align 4
    .global call_and_count_ticks
call_and_count_ticks:
    addi   a1, a1, -16
    s32i   a0, a1, 0
    s32i   a6, a1, 4
    s32i   a12, a1, 8
    rsr    a12, ccount
    callx0 a5
    rsr    a7, ccount
    sub    a7, a7, a12
    l32i   a6, a1, 4
    s32i   a7, a6, 0
    l32i   a0, a1, 0
    l32i   a12, a1, 8
    addi   a1, a1, 16
    ret

#ifdef WINDOWED_KERNEL
#define CONCATENATE(prefix, name) prefix##name
#define ADD_PREFIX(prefix, name) CONCATENATE(prefix, name)
#define BRIDGE_LENGTH 21 /* instructions, from the label to the RET */

    .align 4
.Lkernel: .long ADD_PREFIX(__real_, WINDOWED_KERNEL)
.Lcount:  .long bridge_instructions

/* The linker's --wrap sends every call of the kernel here. */
    .global ADD_PREFIX(__wrap_, WINDOWED_KERNEL)
ADD_PREFIX(__wrap_, WINDOWED_KERNEL):
    mov    a10, a2
    mov    a11, a3
    mov    a4, a12 /* call0 must keep a12 to a15, which the kernel sees as its a4 to a7 */
    mov    a5, a13
    mov    a6, a14
    mov    a7, a15
    movi   a2, 1 /* mark this window live, or the kernel's RETW would take an underflow */
    wsr    a2, windowstart
    rsync
    l32r   a2, .Lkernel
    callx8 a2
    mov    a2, a10
    mov    a12, a4
    mov    a13, a5
    mov    a14, a6
    mov    a15, a7
    l32r   a3, .Lcount
    l32i   a4, a3, 0
    addi   a4, a4, BRIDGE_LENGTH
    s32i   a4, a3, 0
    ret
#endif

    .bss
    .balign 4
    .global bridge_instructions
bridge_instructions:
    .skip 4
