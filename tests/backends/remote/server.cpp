// Serves one instruction set's kernels without Python.
#include <cstdio>
#include <cstring>
#include <tuple>
#include <type_traits>
#include <vector>

#include "cpu/kernels.h"

namespace uq::UQ_ISA {
extern const Kernels kernels;
}

struct Argument {
  int64_t integer;
  double real;
  int64_t size, dtype;
  std::vector<char> memory;
};

template <class T>
T next(Argument*& cursor) {
  Argument& a = *cursor++;
  if constexpr (std::is_same_v<T, uq::Array>) {
    return {a.memory.data(), uq::DType(a.dtype)};
  } else if constexpr (std::is_class_v<T>) {
    T operands;
    operands.fields([&](auto&... fields) { ((fields = next<std::decay_t<decltype(fields)>>(cursor)), ...); });
    return operands;
  } else if constexpr (std::is_floating_point_v<T>) {
    return a.real;
  } else {
    return T(a.size ? reinterpret_cast<int64_t>(a.memory.data()) : a.integer);
  }
}

template <class Result, class... Types>
int64_t call(Result (*kernel)(Types...), std::vector<Argument>& arguments) {
  Argument* cursor = arguments.data();
  const std::tuple<Types...> operands{next<Types>(cursor)...};  // Braces fix the order.
  if constexpr (std::is_void_v<Result>) {
    std::apply(kernel, operands);
    return 0;
  } else {
    return std::apply(kernel, operands);
  }
}

bool receive(void* data, size_t size) { return fread(data, 1, size, stdin) == size; }

int main() {
  char name[32] = UQ_NAME;
  fwrite(name, 1, sizeof name, stdout), fflush(stdout);
  for (int64_t count; receive(name, sizeof name) && receive(&count, sizeof count); fflush(stdout)) {
    std::vector<Argument> arguments(count);
    for (Argument& a : arguments) {
      receive(&a.integer, 8), receive(&a.real, 8), receive(&a.size, 8), receive(&a.dtype, 8);
      a.memory.resize(a.size), receive(a.memory.data(), a.size);
    }
    int64_t result = 0;
#define UQ_BIND(kernel) \
  if (!strcmp(name, #kernel)) result = call(uq::UQ_ISA::kernels.kernel, arguments);
    UQ_KERNELS(UQ_BIND)
    for (const Argument& a : arguments) fwrite(a.memory.data(), 1, a.size, stdout);
    fwrite(&result, 1, sizeof result, stdout);
  }
}
