// The kernels that are built on the float32 microkernel. Compiled once per instruction set.
#include "adjoint.h"
#include "attention_jvp.h"
#include "dense_jvp.h"
#include "gram.h"
