// Attention's JVP. Compiled once per instruction set.
#include "attention_jvp.h"
