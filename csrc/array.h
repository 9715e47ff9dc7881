// A tensor as every kernel sees it.
#pragma once

namespace uq {

enum class DType : int { kFloat32, kBFloat16, kFloat16 };

// Dense memory. An optional argument that is absent has no data.
struct Array {
  void* data;
  DType type;
};

}  // namespace uq

// Lists the fields of a struct of operands, in the order in which a tuple from Python gives them.
#define UQ_FIELDS(...)         \
  template <class Visit>       \
  auto fields(Visit visit) {   \
    return visit(__VA_ARGS__); \
  }                            \
  using IsOperands = void;
