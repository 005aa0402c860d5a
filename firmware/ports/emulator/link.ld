/* Everything in the board's RAM, which QEMU loads and clears. */
ENTRY(_start)

PHDRS {
  code PT_LOAD FLAGS(5);
  data PT_LOAD FLAGS(6);
}

SECTIONS {
  . = 0x60003000;
  .text : {
    *(.text.start)
    *(.literal .text .literal.* .text.* .iram1 .iram1.*)
  } :code
  .data ALIGN(0x1000) : { *(.rodata* .data* .dram1*) } :data
  .bss : { *(.bss* COMMON) } :data
  _stack_top = ALIGN(16) + 0x10000;
}
