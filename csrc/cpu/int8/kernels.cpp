// Products in 8 bits. Compiled once per dot instruction, with UQ_ISA set to its name.
//
// Two strips make a tile of kStrip x kStrip floats, whose epilogue runs in the first cache. Each byte of
// them serves kStrip multiplications, so the operands need only stay in the second.
#include "kernels.h"

#include "covariance.h"
#include "product.h"

namespace uq::UQ_ISA {

extern const Int8Kernels kernels = {8 * kStep,       packed_bytes,     pack_weight,
                                    multiply_packed, multiply_exactly, square_sums,
                                    pack_variances,  covariance,       sum_pieces};

}  // namespace uq::UQ_ISA
