/* QEMU's MPS2 boards. It loads each section where it runs, so nothing is copied at start-up. */
ENTRY(start_up)
SECTIONS {
    . = 0;
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) }
    .ARM.exidx : { *(.ARM.exidx*) }
    . = 0x20000000;
    /* Lowest, so that an overflow faults instead of changing data. */
    .stack (NOLOAD) : { stack_bottom = .; . += 64K; stack_top = .; }
    .data : { *(.data*) }
    .bss : { *(.bss*) *(COMMON) }
}
