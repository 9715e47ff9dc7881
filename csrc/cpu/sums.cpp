// The kernels that reduce a long input to a few sums. Compiled once per instruction set.
#include "checksum.h"
#include "softmax_sums.h"
