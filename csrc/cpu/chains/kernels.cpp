// The tangents of chains. Compiled once per instruction set.
#include "dense_jvp.h"
