// Keeps the trace. See trace.h.
#include "trace.h"

#include <time.h>

#include <atomic>
#include <mutex>
#include <vector>

using namespace null;

namespace {

// Never destroyed, because torch's threads go on calling the runtime while the process exits.
auto& mutex = *new std::mutex;
auto& rows = *new std::vector<Row>;
std::atomic<bool> tracing{false};
thread_local double last_cpu_seconds;

// CPU time leaves out the time in which other processes had the core, so a busy machine changes a trace little.
double thread_cpu_seconds() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

}  // namespace

void null::note(int kind, int stream, double a, double b) {
  if (!tracing) return;
  double now = thread_cpu_seconds();
  std::lock_guard<std::mutex> lock(mutex);
  rows.push_back({double(kind), double(stream), a, b, last_cpu_seconds ? now - last_cpu_seconds : 0});
  last_cpu_seconds = now;
}

extern "C" {

void null_trace(int on) {
  std::lock_guard<std::mutex> lock(mutex);
  tracing = on;
  if (on) {
    rows.clear();
    rows.reserve(1 << 18);  // growing would count as the host's time, and move the rows under costs.cpp
  }
}

long null_count() { return rows.size(); }

Row* null_rows() { return rows.data(); }

void null_mark(double what) { note(MARK, DEFAULT_STREAM, what); }

}  // extern "C"
