// Compiled once per instruction set, with UQ_ISA set to its name.
#include "kernels.h"

namespace uq::UQ_ISA {

#define UQ_DECLARE(kernel) decltype(signatures::kernel) kernel;
UQ_KERNELS(UQ_DECLARE)

#define UQ_ENTRY(kernel) kernel,
extern const Kernels kernels = {UQ_KERNELS(UQ_ENTRY)};

}  // namespace uq::UQ_ISA
