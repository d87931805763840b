/*
 * Start-up and measuring on QEMU's MPS2 boards. The program that includes this defines
 * MOST_TICKS and run(), and reports lines of a name and a hexadecimal number on the serial port.
 */
#include <stdint.h>
#include <string.h>

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define TIMER_CONTROL REGISTER(0x40000000)
#define TIMER_VALUE REGISTER(0x40000004)
#define UART_DATA REGISTER(0x40004000)
#define UART_STATE REGISTER(0x40004004)
#define UART_CONTROL REGISTER(0x40004008)
#define UART_DIVIDER REGISTER(0x40004010)
#define INTERRUPTS_ENABLED REGISTER(0xE000E100)
#define RESET_CONTROL REGISTER(0xE000ED0C)
#define COPROCESSOR_ACCESS REGISTER(0xE000ED88)
#define INLINE static inline __attribute__((always_inline))

enum { TIMER_INTERRUPT = 8, TIMER_ON_WITH_INTERRUPT = 9, UNUSED_STACK = 0x5AA51DE5 };

extern uint32_t stack_bottom[], stack_top[];
static uint32_t most_ticks, most_stack;
static void run(void);

static void send(char letter) {
    while (UART_STATE & 1) {}
    UART_DATA = letter;
}

static void report(const char *name, uint32_t value) {
    while (*name) send(*name++);
    send(' ');
    for (int shift = 28; shift >= 0; shift -= 4) send("0123456789abcdef"[value >> shift & 15]);
    send('\n');
}

/* With -no-reboot, a reset ends QEMU. */
static void stop(void) {
    RESET_CONTROL = 0x05FA0004;
    for (;;) {}
}

INLINE uint32_t *stack_pointer(void) {
    uint32_t *pointer;
    __asm__ volatile("mov %0, sp" : "=r"(pointer));
    return pointer;
}

/* Inline, so that they use no stack themselves. */
INLINE uint32_t start_measuring(void) {
    uint32_t *const top = stack_pointer();
    for (volatile uint32_t *word = stack_bottom; word < top; ++word) *word = UNUSED_STACK;
    TIMER_VALUE = MOST_TICKS;
    TIMER_CONTROL = TIMER_ON_WITH_INTERRUPT;
    return TIMER_VALUE;
}

INLINE void stop_measuring(uint32_t start) {
    const uint32_t ticks = start - TIMER_VALUE;
    TIMER_CONTROL = 0;
    volatile uint32_t *word = stack_bottom;
    while (*word == UNUSED_STACK) ++word;
    const uint32_t stack = (char *)stack_pointer() - (char *)word;
    if (ticks > most_ticks) most_ticks = ticks;
    if (word < stack_pointer() && stack > most_stack) most_stack = stack;
}

void start_up(void) {
    COPROCESSOR_ACCESS |= 0xFu << 20;
    __asm__ volatile("dsb; isb" ::: "memory");
    UART_DIVIDER = 16;
    UART_CONTROL = 1;
    INTERRUPTS_ENABLED = 1u << TIMER_INTERRUPT;
    /* Through a pointer, so that none of its floating-point code moves before the FPU is on. */
    void (*volatile const start)(void) = run;
    start();
    report("ticks", most_ticks);
    report("stack", most_stack);
    stop();
}

static void on_fault(void) {
    report("fault", 1);
    stop();
}

static void on_timer(void) {
    report("overran", 1);
    stop();
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[16 + TIMER_INTERRUPT])(void);
} vectors = {
    stack_top,
    {start_up, on_fault, on_fault, on_fault, on_fault, on_fault, [15 + TIMER_INTERRUPT] = on_timer},
};
