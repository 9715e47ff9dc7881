// Shows whether a weight has changed, at the speed at which memory is read.
//
// Every step is a bijection of the state, so a change of one word always shows. Any other change is missed
// about once in 2^32 times.
#pragma once

#include "../loops.h"
#include "kernels.h"

namespace uq::UQ_ISA {

void checksum(uintptr_t address, uintptr_t sums, int64_t bytes, int threads) {
  for_each_range(bytes, kChecksumBytes, threads, [=](int64_t task, int64_t begin, int64_t end) {
    constexpr int kChains = 8;
    Words states[kChains] = {}, last[kChains] = {};
    const auto mix = [&](const void* from) UQ_BODY {
      UQ_UNROLLED(int i = 0; i < kChains; ++i) {
        const Words x = (states[i] ^ read<Words>(from, 0, i)) * 0x9e3779b1;
        states[i] = x ^ x >> 15;
      }
    };
    const char* data = reinterpret_cast<const char*>(address);
    for (; begin + int64_t(sizeof last) <= end; begin += sizeof last) mix(data + begin);
    __builtin_memcpy(last, data + begin, end - begin);
    mix(last);
    uint64_t total = 0;
    for (const Words& state : states) {
      for (int lane = 0; lane < kNativeWidth; ++lane) total = (total ^ state[lane]) * 0x9e3779b97f4a7c15;
    }
    reinterpret_cast<uint64_t*>(sums)[task] = total;
  });
}

}  // namespace uq::UQ_ISA
