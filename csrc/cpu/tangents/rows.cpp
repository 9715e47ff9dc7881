// The JVPs that take one row at a time. Compiled once per instruction set.

// Interleaves the independent chains of a formula, which the processor cannot see far enough ahead to do.
#if !defined(__clang__)
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif

#include "jvp.h"
