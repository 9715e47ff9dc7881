// The backward passes of the JVPs that take one row at a time. Compiled once per instruction set.
#include "jvp_backward.h"
