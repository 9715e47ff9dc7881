// The softmax's kernels. Compiled once per instruction set.
#include "sums.h"
