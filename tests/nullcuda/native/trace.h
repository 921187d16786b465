// The trace: a log of the calls into the runtime, with the CPU time that the host spent between them.
// runtime.py repeats these numbers and this layout, and recorded traces hold them, so they must not change.
#pragma once

namespace null {

enum Kind {
  // a is the bytes that it touches and b its FLOPs, if costs.cpp is on. Otherwise both are 0.
  KERNEL,
  BLAS,
  // a is its bytes, and b is 1 if it crosses between the host and the device.
  COPY,
  // a is the number of an event's record. A POLL is a query that the host would repeat until the event has passed.
  RECORD,
  WAIT,
  POLL,
  SYNC_EVENT,
  // These have neither a nor b.
  SYNC_STREAM,
  SYNC_DEVICE,
  // a is what Python passed to null_mark.
  MARK,
  // a is its bytes, and b is 1 for pinned memory.
  MALLOC,
  // a is the bytes of the whole buffer, over all ranks' shares, and b is the number of ranks.
  ALL_GATHER = 20,
  REDUCE_SCATTER,
  ALL_REDUCE,
  BROADCAST,
  ALL_TO_ALL,
};

// Every field is a double, so that numpy can read the trace as one array.
struct Row {
  double kind;
  double stream;
  double a;
  double b;
  double host_seconds;  // the calling thread's CPU time since its previous row
};

constexpr int DEFAULT_STREAM = 0;

// Add a row to the trace, if tracing is on. Any thread may call this.
void note(int kind, int stream, double a = 0, double b = 0);

}  // namespace null

extern "C" {
// Start a new trace, or stop tracing and keep the rows.
void null_trace(int on);
long null_count();
// The pointer is valid until the trace grows or starts anew.
null::Row* null_rows();
void null_mark(double what);
}
