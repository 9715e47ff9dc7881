// An Array arrives from Python as (address, dtype code), and a struct of operands as a tuple of its fields.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <type_traits>
#include <utility>

#include "array.h"

template <>
struct pybind11::detail::type_caster<uq::Array> {
  PYBIND11_TYPE_CASTER(uq::Array, const_name("tuple[int, int]"));

  bool load(handle source, bool) {
    const auto [address, type] = source.cast<std::pair<uintptr_t, int>>();
    value = {reinterpret_cast<void*>(address), static_cast<uq::DType>(type)};
    return true;
  }
};

template <class Operands>
struct pybind11::detail::type_caster<Operands, typename Operands::IsOperands> {
  PYBIND11_TYPE_CASTER(Operands, const_name("tuple"));

  bool load(handle source, bool) {
    return value.fields([&](auto&... fields) {
      if (!PyTuple_Check(source.ptr()) || PyTuple_GET_SIZE(source.ptr()) != sizeof...(fields)) return false;
      Py_ssize_t next = 0;
      ((fields = handle(PyTuple_GET_ITEM(source.ptr(), next++)).cast<std::decay_t<decltype(fields)>>()), ...);
      return true;
    });
  }
};
