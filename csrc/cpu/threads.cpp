// Runs tasks on torch's own OpenMP threads.
//
// The extension links no OpenMP runtime. It enters the one that torch has loaded, through the entry point
// that GNU's, LLVM's and Intel's all export. So with any compiler there is a single pool, and never two
// that spin against each other.
#include <dlfcn.h>

#include <atomic>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "operands.h"

namespace uq {
namespace {

// The tails of a Gaussian underflow as a matter of course, and x86 can take a hundred cycles over a denormal.
class FlushDenormals {
#if defined(__x86_64__)
 public:
  FlushDenormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

// A thread starts on the consecutive tasks that torch's own loops would give it, whose memory is likely in
// its cache. When those are done, it helps the others.
struct alignas(64) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

struct Job {
  void (*run)(const void*, int64_t);
  const void* context;
  int (*thread_number)();
  std::vector<Share> shares;
};

void work(void* shared) {
  Job& job = *static_cast<Job*>(shared);
  [[maybe_unused]] const FlushDenormals flush;
  const size_t own = job.thread_number(), count = job.shares.size();
  for (size_t i = 0; i < count; ++i) {
    Share& share = job.shares[(own + i) % count];
    // Reading before the increment keeps a finished share's cache line from passing between all the threads.
    for (int64_t task; share.next < share.end && (task = share.next++) < share.end;)
      job.run(job.context, task);
  }
}

}  // namespace

void run_tasks(int64_t tasks, int threads, void (*run)(const void*, int64_t), const void* context) {
  using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  static const auto thread_number = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_thread_num"));
  if (tasks <= 1 || threads <= 1 || !parallel) {
    [[maybe_unused]] const FlushDenormals flush;
    for (int64_t task = 0; task < tasks; ++task) run(context, task);
    return;
  }
  Job job{run, context, thread_number, std::vector<Share>(threads)};
  for (int i = 0; i < threads; ++i) {
    job.shares[i].next = tasks * i / threads, job.shares[i].end = tasks * (i + 1) / threads;
  }
  // Always the whole team: the runtime ends the threads that a smaller team leaves out.
  parallel(work, &job, threads, 0);
}

}  // namespace uq
