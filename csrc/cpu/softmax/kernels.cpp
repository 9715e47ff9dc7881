// The softmax's kernels. Compiled once per instruction set.
#include "gaussian.h"
#include "margin.h"
#include "quadrature.h"
#include "sums.h"
