/* Division routines: the compiler targets the LX106, but the LX6 has divide instructions. */

.macro function name, instruction
    .align 4
    .global \name
\name:
    \instruction a2, a2, a3
    ret
.endm

    .text
    function __udivsi3, quou
    function __divsi3, quos
    function __umodsi3, remu
    function __modsi3, rems
