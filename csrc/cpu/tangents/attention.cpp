// Attention's JVP and its backward pass. Compiled once per instruction set.
#include "attention_backward.h"
