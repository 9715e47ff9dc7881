// The adjoint's kernels. Compiled once per instruction set.
#include "checksum.h"
#include "gradients.h"
#include "gram.h"
