// The chains. Compiled once per instruction set.
#include "dense_jvp.h"
